"""What Messages and Responses share in showing tools that a history adds or removes."""

import json
import logging
import re
from collections.abc import Iterable

from ninfer.chat.conversation import Tool

log = logging.getLogger(__name__)


def introduce(tools: Iterable[Tool]) -> str:
    """Shows tools in the middle of a history. Listing them in the header would change the prompt's start."""
    return "".join(f"{json.dumps(tool.definition, ensure_ascii=False)}\n" for tool in tools)


def unavailable(name: str) -> str:
    return f"The tool {name} is not available.\n"


def log_left_out(kinds: Iterable[str]) -> None:
    """`kinds` are the types of tools that only the API's maker can run or describe. Agents offer some by default."""
    if names := sorted({re.sub(r"\W", "?", kind[:40]) for kind in kinds}):
        log.info("left out of the prompt, as this server has no such tools: %s", ", ".join(names[:8]))
