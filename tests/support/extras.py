"""Tests whose dependencies are too heavy for `make test`."""

import importlib
import importlib.util
import os

import pytest


def require_extra(module, also=True):
    """Imports the module. Without it or `also`, the test is skipped, or fails if NINFER_TEST_EXTRAS is set."""
    if not (also and importlib.util.find_spec(module.partition(".")[0])):
        (pytest.fail if os.environ.get("NINFER_TEST_EXTRAS") else pytest.skip)(f"needs {module} and what that drives")
    return importlib.import_module(module)
