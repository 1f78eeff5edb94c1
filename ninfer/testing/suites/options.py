"""The suite for a plugin's own options."""

import re

from ninfer.options import FormatSwitch, Option, Options, declared_options
from ninfer.registry import Registry
from ninfer.testing.suites.base import Suite


class OptionSuite(Suite):
    hook = "ninfer_options"

    def test_it_can_be_a_flag_and_a_keyword(self, subject: Option) -> None:
        assert re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", subject.name)
        assert subject.kind in (bool, int, float, str)
        assert subject.help

    def test_its_default_is_a_value_that_it_takes(self, subject: Option) -> None:
        """The registry leaves out a plugin whose default is invalid."""
        options = Options.from_keywords(self.model, {}, [subject])
        assert options.plugin_options == {subject.name: subject.default}

    def test_what_it_names_exists(self, subject: Option) -> None:
        registry = Registry(self.plugins)
        assert subject.needs in (None, *registry.options.offers, *(each.name for each in declared_options(Options)))
        if isinstance(subject, FormatSwitch):
            assert subject.format in registry.weight_formats.offers
