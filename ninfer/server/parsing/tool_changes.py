"""Renders the tools that a conversation adds or removes midway, for the Messages and Responses APIs."""

import json
import logging
import re
from collections.abc import Iterable

from ninfer.chat.conversation import Tool

log = logging.getLogger(__name__)


def render_tools(tools: Iterable[Tool]) -> str:
    """Renders tools in the middle of a history. Listing them in the system prompt would defeat prefix caching."""
    return "".join(f"{json.dumps(tool.definition, ensure_ascii=False)}\n" for tool in tools)


def render_unavailable(name: str) -> str:
    return f"The tool {name} is not available.\n"


def log_left_out(kinds: Iterable[str]) -> None:
    """Logs the types of hosted tools, which only the vendor can run or describe. Agents offer some by default."""
    if names := sorted({re.sub(r"\W", "?", kind[:40]) for kind in kinds}):
        log.info("left out of the prompt, as this server has no such tools: %s", ", ".join(names[:8]))
