"""The fixture `ninfer`, which runs the command line. conftest.py loads it, so every test file can use it."""

import logging

import attrs
import pytest

from ninfer.cli import main


@attrs.frozen
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def error(self):
        """The message of a run that failed cleanly, with status 1, one error line and no answer."""
        lines = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        assert (self.status, self.stdout, lines) == (1, "", self.stderr.splitlines()[-1:])
        return lines[0].removeprefix("error: ")


@pytest.fixture
def ninfer(capsys, monkeypatch):
    """Runs the command in this process."""
    logger = logging.getLogger("ninfer")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run(*argv):
        try:
            status = main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    yield run
    logger.setLevel(logging.NOTSET)
