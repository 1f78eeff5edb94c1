"""Text files give the same text however an editor or a shell saved them, or an error that names them."""

from types import SimpleNamespace

import pytest

from ninfer.chat.resources import decode_text, json_resource, text_resource
from ninfer.errors import CheckpointError, OptionError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("marks", [0, 1, 2])
@pytest.mark.parametrize("text", ["", "a", "{}", "# 天気 é 🙂\r\nport = 1\n", "a一"])
def test_every_unicode_encoding_gives_the_same_text(text, marks, encoding):
    assert decode_text(("\ufeff" * marks + text).encode(encoding), "notes.txt") == text


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_legacy_encoding_is_refused_with_the_line(mark):
    with pytest.raises(OptionError, match=r"notes\.txt is not UTF-8 .* at line 3; save it as UTF-8"):
        decode_text(mark + "a\nb\né".encode("cp1252"), "notes.txt")


def test_a_checkpoints_files_are_decoded_alike():
    files = {"a.json": '{"é": 1}'.encode("utf-16"), "b.jinja": "{{ é }}".encode("cp1252"), "c.jinja": b"{{ a }}\0\0"}
    checkpoint = SimpleNamespace(location="model", resource=files.get)
    assert json_resource(checkpoint, "a.json") == {"é": 1}
    assert text_resource(checkpoint, "absent") is None
    with pytest.raises(CheckpointError, match=r"b\.jinja of model is not UTF-8"):
        text_resource(checkpoint, "b.jinja")
    with pytest.raises(CheckpointError, match=r"c\.jinja of model is damaged"):
        text_resource(checkpoint, "c.jinja")
