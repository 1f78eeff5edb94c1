"""What the clients ask. The texts are fixed, so that figures from different servers can be compared.

Each conversation opens with a random tag, so that it finds nothing of an earlier run in the server's cache.
"""

import itertools
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ninfer.bench.load.client import Client, Exchange, Json, RequestError
from ninfer.bench.load.rates import summarise

SHARING = 0.6  # the fraction of the crowd's clients that have the same system prompt

_MODULE = Path(__file__).with_name("module.txt").read_text(encoding="utf-8")
_PROGRAMS = (
    "a Python class for a least-recently-used cache whose entries expire, with type hints and unit tests",
    "a Rust function that parses ISO 8601 durations, with its error type and unit tests",
    "a TypeScript rate limiter that uses a token bucket for each user, with an example of its use",
)
_SUBJECTS = (
    "why a year is not a whole number of days, and how calendars have dealt with that",
    "how a refrigerator moves heat, to someone who has studied no physics",
    "what happens between typing a web address and seeing the page",
)
_EDITS = (
    "rename `quantity` to `units` everywhere",
    "add a one-line docstring to each method that has none",
    "raise a new exception, StockError, wherever it raises ValueError",
)
_AGENT_STEPS = (
    "Orders for exactly the stock that is left are refused. Find out why. Which file do you want to read?",
    f"Output of `cat stock.py`:\n```python\n{_MODULE}```\nWhat is wrong, and what do you run next?",
    "Output of `pytest -q`:\nFAILED test_stock.py::test_last_unit - ValueError: only 3 of BOLT-M6 are free\n"
    "1 failed, 11 passed\nShow the corrected method.",
    "The edit is applied, and all 12 tests pass. Write a test for releasing a reservation twice.",
    "Output of `pytest -q`:\nFAILED test_stock.py::test_release_twice - KeyError: 'order-7'\n"
    "1 failed, 12 passed\nShow the corrected method.",
    "The edit is applied, and all 13 tests pass. Write the commit message.",
)
_TEAMS = ("billing", "search", "storage", "mobile", "identity", "shipping", "analytics", "messaging")
_DUTIES = (
    "changes a database schema, ask for a migration that can be undone, and for the size of the table",
    "adds a dependency, ask about its licence, who maintains it, and what it replaces",
    "touches a public interface, ask which callers must change, and how long the old form will keep working",
    "reports a slow request, ask for a trace first, and propose no fix before you have seen one",
    "handles personal data, ask how long it is kept, who can read it, and whether it reaches a log",
    "asks for a release, check that the tests pass and that someone is on call for the next four hours",
    "retries a failed call, ask whether the call is safe to repeat, and what bounds the retries",
    "removes a feature, ask how many people used it last month, and how they will be told",
    "adds a background job, ask what happens if it runs twice, or not at all",
    "changes a default, ask which installations rely on the old one",
    "reports an outage, ask when it began and what changed in the hour before",
    "adds a cache, ask what makes an entry stale, and what the first request after a restart costs",
    "stores a time, ask for its zone, and what happens when the clocks change",
    "writes an error message, check that it names the cause and what the reader can do",
    "asks for a new alert, ask who will be woken by it, and what they should do then",
    "proposes a rewrite, ask for the smallest step that could be shipped by itself",
)
_HANDBOOK = "You are the assistant of a company's engineers. Follow its handbook.\n" + "\n".join(
    f"Rule {number}. When the {team} team {duty}."
    for number, (team, duty) in enumerate(itertools.product(_TEAMS, _DUTIES), start=1)
)


class Script(NamedTuple):
    """One conversation. Each of the user's turns is a request, which holds the replies before it."""

    system: str
    turns: Sequence[str]


def _tagged(text: str = "You are a helpful assistant.") -> str:
    return f"[{secrets.token_hex(4)}] {text}"


def _in_turn(form: str, fillings: Sequence[str]) -> Callable[[int, int], list[list[Script]]]:
    def scripts(repeats: int, clients: int) -> list[list[Script]]:
        return [[Script(_tagged(), [form.replace("{}", fillings[i % len(fillings)], 1)]) for i in range(repeats)]]

    return scripts


def _agent(repeats: int, clients: int) -> list[list[Script]]:
    return [[Script(_tagged(_HANDBOOK), _AGENT_STEPS) for _ in range(repeats)]]


def _crowd(repeats: int, clients: int) -> list[list[Script]]:
    """Some clients share a system prompt. The others have one of the same length that is new each time."""
    shared, sharers = _tagged(_HANDBOOK), round(SHARING * clients)
    questions = [*(f"Write {each}." for each in _PROGRAMS), *(f"Explain {each}." for each in _SUBJECTS)]

    def script(client: int, repeat: int) -> Script:
        shares = client * sharers % clients < sharers  # spread evenly over the order in which they start
        question = _tagged(questions[(client + repeat) % len(questions)])
        return Script(shared if shares else _tagged(_HANDBOOK), [question])

    return [[script(client, repeat) for repeat in range(repeats)] for client in range(clients)]


# Each function takes the conversations per client and the crowd's size, and returns every client's conversations.
WORKLOADS: Mapping[str, Callable[[int, int], list[list[Script]]]] = {
    "new-code": _in_turn("Write {}.", _PROGRAMS),
    "file-rewrite": _in_turn(f"In this file, {{}}. Reply with the whole file.\n```python\n{_MODULE}```", _EDITS),
    "explanation": _in_turn("Explain {}.", _SUBJECTS),
    "agent-loop": _agent,
    "shared-prompt": _crowd,
}


def run(client: Client, scripts: Sequence[Sequence[Script]], fields: Mapping[str, Any]) -> Json:
    """Each client sends its next request when the last has ended. A failed request ends only its conversation."""
    done: list[list[Exchange]] = [[] for _ in scripts]
    errors: list[str] = []

    def converse(conversations: Sequence[Script], exchanges: list[Exchange]) -> None:
        for script in conversations:
            messages = [{"role": "system", "content": script.system}]
            try:
                for turn in script.turns:
                    messages.append({"role": "user", "content": turn})
                    exchanges.append(client.chat(messages, fields))
                    messages.append({"role": "assistant", "content": exchanges[-1].content or "(no answer)"})
            except RequestError as error:
                errors.append(str(error))

    # The threads are daemons, so that Ctrl-C does not wait for the replies.
    threads = [threading.Thread(target=converse, args=pair, daemon=True) for pair in zip(scripts, done, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    outcome = {"clients": len(scripts), "failed": len(errors), "first_error": errors[0] if errors else None}
    return outcome | (summarise(done) if any(done) else {"requests": 0})
