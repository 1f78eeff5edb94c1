"""Version 1 of the context store, written here from its description. If these fail, users' stores would be lost."""

import hashlib
import struct
import zlib

import numpy as np
import pytest
from support import auditor
from support.auditor import open_loop, prefix_hashes, reply_to

from ninfer.engine.request import Request
from ninfer.messages import Job, Media, Tokens

IDENTITY = "eb8e23244e6fba8b8c2053f891fda9aae01f25eb"
CHECKSUMS = {
    "9dd278a978b0dee55c1f055e7dc64bfcaa450e7d.page": "878f7138924fa6e3",
    "18e2617dbb7e70cd7542705afdbd833c3b10d319.page": "55a6e33b38b441dd",
    "1a2ea48c4067d3653b71dadd34238186b35d2b3a.state": "7029ac15378c1de7",
}
PROMPT = tuple(index * index % 127 for index in range(150))
PICTURE = Media(70, 6, b"a picture")
WIDTHS = 1, 3  # of the model's paged tensors, in 8-byte words a token
STATE_WORDS, STATE_PAGES = 405, 3


def record(name, index, rows):
    data = b"".join(row.astype("<u8").tobytes() for row in rows)
    return data + struct.pack("<I", zlib.crc32(name + struct.pack("<I", index) + data))


def version_1_files():
    """Of the checkpoint that has consumed all of PROMPT but its last token."""
    keys = [struct.pack("<q", token) for token in PROMPT]
    digest = hashlib.sha256(PICTURE.digest).digest()
    for index in range(PICTURE.tokens):
        piece = digest[index % 4 * 8 :][:8]
        keys[PICTURE.start + index] = piece[:7] + bytes([piece[7] | 0x80])
    hashes, files, name = prefix_hashes(PROMPT[:-1]), {}, bytes.fromhex(IDENTITY)
    for start in (0, 64, 128):
        name = hashlib.blake2b(name + b"".join(keys[start : start + 65]), digest_size=20).digest()
        rows = [np.repeat(np.resize(hashes[start:], 64), width) for width in WIDTHS]
        if start + 64 <= len(hashes):
            files[f"{name.hex()}.page"] = record(name, 0, rows)
    state = np.resize(np.concatenate([np.full(STATE_WORDS, hashes[-1]), *rows]), STATE_PAGES * 64 * sum(WIDTHS))
    by_tensor = [part.reshape(STATE_PAGES, -1) for part in np.split(state, [STATE_PAGES * 64 * WIDTHS[0]])]
    records = [record(name, index, [part[index] for part in by_tensor]) for index in range(STATE_PAGES)]
    return files | {f"{name.hex()}.state": b"".join([b"NINFERCS", struct.pack("<II", 1, len(keys)), *keys, *records])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return auditor.write_checkpoint(tmp_path_factory.mktemp("models") / "auditor")


def reuse_from(model, store):
    """The model checks every byte that it is given."""
    job, updates = Job(prompt=PROMPT, media=(PICTURE,), max_new=2), []
    with open_loop(model, max_context=1024, context_store=store, host_context_mib=1) as loop:
        loop.add(request := Request.of(job, 1024, [], updates.append))
        while not request.ended:
            loop.step()
    assert [token for each in updates if isinstance(each, Tokens) for token in each.ids] == reply_to(PROMPT, 2)
    return request.cache.reuse.tokens, request.cache.reuse.tier


def test_a_version_1_store_is_read(model, tmp_path):
    files = version_1_files()
    assert {name: hashlib.sha256(data).hexdigest()[:16] for name, data in files.items()} == CHECKSUMS
    (folder := tmp_path / f"v1-{IDENTITY}").mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    assert reuse_from(model, tmp_path) == (149, "disk")


def test_a_version_1_store_is_written(model, tmp_path):
    """Past a state's end, its last records hold whatever was in RAM."""
    assert reuse_from(model, tmp_path) == (0, None)
    written = {path.name: path.read_bytes() for path in (tmp_path / f"v1-{IDENTITY}").iterdir()}
    assert written.keys() == CHECKSUMS.keys()
    for name, data in version_1_files().items():
        settled = len(data) if name.endswith(".page") else 16 + 8 * len(PROMPT) + 2052
        assert (len(written[name]), written[name][:settled]) == (len(data), data[:settled])
