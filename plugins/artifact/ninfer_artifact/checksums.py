"""Writes and verifies CRC-32 checksums of a file's directory and of each block of its payload.

They lie in `provenance`, which the C++ NInfer leaves free. Another tool that rewrites a file may carry that along, so
each comes with the length that it is for. Damage changes no length.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from ninfer_artifact.container import Container
from ninfer_artifact.records import damaged

_BLOCK_BYTES = 16 << 20
_BLANK = "00000000"
_BLANK_DIRECTORY = f"{_BLANK}:{_BLANK}"  # its length and its checksum, which is taken with this in place


def blocks(payload_bytes: int) -> list[range]:
    return [range(start, min(start + _BLOCK_BYTES, payload_bytes)) for start in range(0, payload_bytes, _BLOCK_BYTES)]


def provenance(payload_bytes: int, sums: Sequence[int]) -> dict[str, Any]:
    """Builds the `provenance` member. Its length does not depend on the sums, so a directory can be sized first."""
    payload = {"payload_bytes": payload_bytes, "block_bytes": _BLOCK_BYTES, "blocks": [f"{each:08x}" for each in sums]}
    return {"crc32": {"directory": _BLANK_DIRECTORY, **payload}}


def sealed(text: bytes) -> bytes:
    """Fills in the directory's own checksum. The directory must end with `provenance`."""
    before, _, after = text.rpartition(_BLANK_DIRECTORY.encode())
    return before + _seal(text).encode() + after


def checks(container: Container) -> list[Callable[[], None]]:
    """Returns the steps that verify a file, or none if it has no checksums. Blocks in an absent part are skipped."""
    match container.root:
        case {"provenance": {"crc32": {"directory": str(seal), "blocks": list(sums)} as stored}}:
            sizes = stored.get("payload_bytes"), stored.get("block_bytes"), len(sums)
            wanted = blocks(container.payload_bytes)
            if sizes == (container.payload_bytes, _BLOCK_BYTES, len(wanted)):
                steps = (functools.partial(_check_block, container, *each) for each in zip(wanted, sums, strict=True))
                return [functools.partial(_check_directory, container, seal), *steps]
    return []


def _seal(text: bytes) -> str:
    return f"{len(text):08x}:{zlib.crc32(text):08x}"


def _check_directory(container: Container, seal: str) -> None:
    before, _, after = container.text.tobytes().rstrip(b" ").rpartition(seal.encode(errors="replace") or b":")
    found = _seal(before + _BLANK_DIRECTORY.encode() + after)
    if found[:8] == seal[:8] and found != seal:
        raise damaged(container.path, "its directory does not match its checksum")


def _check_block(container: Container, block: range, stored: object) -> None:
    files = container.holding(block.start, len(block))
    if any(file.payload is None for file in files):
        return
    if f"{zlib.crc32(container.read(block.start, len(block)).data):08x}" != stored:
        where = files[0].path if len(files) == 1 else container.path
        raise damaged(where, f"bytes {block.start:,} to {block.stop:,} of the payload do not match their checksum")
