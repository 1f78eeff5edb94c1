"""The progress bar, on a terminal and in a file."""

import io
import logging
import sys
import time

import pytest

from ninfer.cli.terminal import Progress, configure_logging, log


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What is left on the screen, where a carriage return starts the line again."""
        shown = []
        for line in self.getvalue().split("\n"):
            text = ""
            for piece in line.split("\r"):
                text = piece + text[len(piece) :]
            shown.append(text.rstrip())
        return shown


@pytest.fixture
def stderr_to(monkeypatch):
    def redirect(file, level="info"):
        monkeypatch.setattr(sys, "stderr", file)
        configure_logging(level)
        return file

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)
    yield redirect
    log.setLevel(logging.NOTSET)


def test_a_terminal_shows_one_bar_below_the_log_and_keeps_none(stderr_to):
    terminal = stderr_to(Terminal())
    with Progress() as progress:
        progress("compiling kernels", 1, 4)
        assert terminal.lines() == ["compiling kernels [#####               ] 25%"]
        progress("loading", 0, 10)
        time.sleep(0.11)
        progress("loading", 5, 10)
        assert terminal.lines() == ["loading [##########          ] 50%"]
        log.warning("slow")
        assert terminal.lines() == ["warning: slow", "loading [##########          ] 50%"]
        progress("nothing to do", 0, 0)
        assert terminal.lines()[1:] == ["nothing to do [####################] 100%"]
    assert terminal.lines() == ["warning: slow", ""]


@pytest.mark.parametrize(("kind", "level", "expected"), [(io.StringIO, "info", "a\nb\n"), (Terminal, "warning", "")])
def test_a_file_gets_each_stage_once_and_a_quiet_terminal_nothing(stderr_to, kind, level, expected):
    file = stderr_to(kind(), level)
    with Progress() as progress:
        for stage, done in [("a", 0), ("a", 1), ("b", 1)]:
            progress(stage, done, 2)
    assert file.getvalue() == expected
