"""`ninfer convert`: writes a checkpoint as one file that starts quickly, quantised if asked. Needs no GPU."""

import contextlib
import functools
import logging
import signal
from collections.abc import Iterator
from pathlib import Path

import attrs

from ninfer import system
from ninfer.chat.tokenizer import Tokenizer
from ninfer.cli.flags import Command, engine_flags
from ninfer.cli.installed import installed_plugins
from ninfer.cli.terminal import Progress
from ninfer.errors import OptionError
from ninfer.plan.choice import conversion_of
from ninfer.registry import Registry

log = logging.getLogger("ninfer")

_HELP = {
    "weights": "quantise with this scheme (default: as stored)",
    "draft_model": "a drafter to include",
    "architecture": "the generation to record, if the chat template misleads",
}


def command(registry: Registry) -> Command:
    flags = [attrs.evolve(each, help=_HELP[each.name]) for each in engine_flags(registry) if each.name in _HELP]
    return Command(
        f"ninfer convert MODEL {'|'.join('OUT' + each.suffix for each in registry.writers)} [flags]",
        "Writes the model with its tokenizer, template, vision tower and drafters as one file. "
        "A file at OUT is replaced only when the new one is whole.",
        {"conversion": flags},
        takes_output=True,
    )


def main(argv: list[str]) -> int:
    registry = installed_plugins()
    arguments = command(registry).parse(argv)
    path = Path(arguments.output).expanduser()
    writer = next((each for each in registry.writers if path.name.endswith(each.suffix)), None)
    if writer is None:
        suffixes = " or ".join(each.suffix for each in registry.writers)
        raise OptionError(f"give the file to write after the model, with a name that ends in {suffixes}")
    if not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"cannot write {path}; give a file's name in a folder that exists")
    conversion = conversion_of(registry, arguments.model, **arguments.among(engine_flags(registry)))
    Tokenizer(conversion.checkpoint)  # without one, the file could not be run
    try:
        with _signals_as_ctrl_c(), Progress() as progress:
            conversion.require_not_source(path)
            conversion.verify(functools.partial(progress, "checking files"))
            writer.write(conversion, path, functools.partial(progress, "converting"))
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
    log.info("wrote %s", path)
    return 0


@contextlib.contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """Makes `kill` or a closed terminal remove the unfinished file too. Under nohup, SIGHUP stays ignored."""
    with contextlib.ExitStack() as stack:
        for number in system.termination_signals():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
