"""`make quick` runs what quick.txt lists. CI runs the whole suite instead, so this keeps the list from going stale."""

from pathlib import Path

TESTS = Path(__file__).parent
LISTED = [TESTS.parent / line for line in (TESTS / "quick.txt").read_text().splitlines()]


def test_everything_listed_exists():
    assert [path for path in LISTED if not path.exists()] == []


def test_every_folder_of_tests_is_represented():
    folders = {path.parent for path in TESTS.glob("*/test_*.py")}
    folders.remove(TESTS / "testing")  # tests/plugins runs the same suites, without the planted faults
    assert [folder for folder in folders if not any(path.is_relative_to(folder) for path in LISTED)] == []
