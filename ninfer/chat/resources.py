"""Reads text files, a checkpoint's and the user's own. Only `decode_text` turns their bytes into text."""

import json
from pathlib import Path
from typing import Any

from ninfer.checkpoint import Checkpoint
from ninfer.errors import CheckpointError, NinferError, OptionError


def decode_text(data: bytes, name: str, fault: type[NinferError] = OptionError) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Other bytes raise `fault`, naming `name`."""
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise fault(f"{name} is not UTF-8 or UTF-16 text, at line {line}; save it as UTF-8") from None


def read_text_file(path: str, flag: str) -> str:
    """Returns the text of the file that `flag` names."""
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise OptionError(f"cannot read {path} ({flag}): {getattr(error, 'strerror', error)}") from None
    return decode_text(data, f"{path} ({flag})")


def text_resource(checkpoint: Checkpoint, name: str) -> str | None:
    """Returns the text of one of the checkpoint's files, or None if there is no such file."""
    data = checkpoint.resource(name)
    if data is None:
        return None
    text = decode_text(data, f"{name} of {checkpoint.location}", CheckpointError)
    if "\0" in text:
        raise damaged(checkpoint, name, "it holds zero bytes, as an interrupted download leaves them")
    return text


def json_resource(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """Parses one of the checkpoint's files as a JSON object. The result is empty if there is no such file."""
    text = text_resource(checkpoint, name)
    if text is None:
        return {}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(checkpoint, name, error) from None
    if not isinstance(value, dict):
        raise damaged(checkpoint, name, "it is not a JSON object")
    return value


def damaged(checkpoint: Checkpoint, name: str, cause: object) -> CheckpointError:
    return CheckpointError(f"{name} of {checkpoint.location} is damaged ({cause}); download it again")
