"""`ninfer perplexity`: measures how well a model, as these flags load it, predicts a text."""

import contextlib
import functools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import attrs

from ninfer.chat.tokenizer import Tokenizer
from ninfer.cli.flags import Arguments, Command, engine_flags
from ninfer.cli.installed import installed_plugins
from ninfer.cli.terminal import Progress, format_table, log
from ninfer.errors import NinferError, OptionError
from ninfer.options import FormatSwitch, Option, Options
from ninfer.perplexity.corpus import Corpus, Stream
from ninfer.perplexity.scoring import score_streams
from ninfer.plan import ResidencyPlan, find_card, launch, resolve
from ninfer.plan.advice import require_fit
from ninfer.registry import Registry

_REPORTS = Path("profiles/perplexity")
_KV_DTYPE = "fp8"  # as in the C++ NInfer, so that the same command gives figures that compare

_FLAGS = (
    Option("text", str, None, "a file of plain text to score", metavar="FILE"),
    Option("corpus", str, None, "a JSON manifest of texts to score", metavar="MANIFEST"),
    Option("quick", bool, False, "score only the manifest's quick list"),
    Option("context", int, 4096, "tokens in a window", minimum=2),
    Option("stride", int, 2048, "tokens that each window after the first scores", minimum=1),
    Option("output", str, None, f"new or empty folder for report.json (default: one in {_REPORTS})", metavar="DIR"),
)
_ENGINE_FLAGS = (
    "device",
    "threads",
    "weights",
    "kv_dtype",
    "max_gpu_mib",
    "embedding_on_host",
    "prefill_chunk",
    "prefill_activations",
    "architecture",
    "portable_kernels",
)


def command(registry: Registry) -> Command:
    return Command(
        "ninfer perplexity MODEL (--text FILE | --corpus MANIFEST) [flags]",
        "Scores every token of the texts but their first, in overlapping windows. Prints the perplexity of each "
        "domain, and writes that of each stream and window to report.json.",
        {"perplexity": _FLAGS, "engine": _engine_flags(registry)},
    )


def _engine_flags(registry: Registry) -> list[Option]:
    """Returns the engine's flags that affect prefill, which is all that scoring runs."""
    flags = [each for each in engine_flags(registry) if each.name in _ENGINE_FLAGS or isinstance(each, FormatSwitch)]
    return [attrs.evolve(each, default=_KV_DTYPE) if each.name == "kv_dtype" else each for each in flags]


def main(argv: list[str]) -> int:
    registry = installed_plugins()
    arguments = command(registry).parse(argv)
    context, stride = arguments["context"], arguments["stride"]
    if stride >= context:
        raise OptionError(f"--stride {stride} must be below --context {context}; try --stride {context // 2}")
    corpus = _corpus(arguments)
    given = {"kv_dtype": _KV_DTYPE} | arguments.among(_engine_flags(registry))
    options = Options.from_keywords(arguments.model, given | {"max_context": context}, registry.options)
    plan = _plan(options, registry)
    streams = _tokenize(corpus, plan)
    folder = _report_folder(arguments["output"])

    with Progress() as progress:
        device = launch.open_device(plan)
        runner, started = launch.load(plan, device, None, progress), time.perf_counter()
        with contextlib.closing(device):
            figures = score_streams(runner, streams, context, stride, functools.partial(progress, "scoring"))
            seconds = time.perf_counter() - started
    report = {
        "model": arguments.model,
        "device": plan.card.name if plan.card else "cpu" if plan.c_compiler else "numpy",
        "options": given,
        "corpus_id": corpus.id,
        "mode": corpus.mode,
        "context": context,
        "stride": stride,
        "seconds": seconds,
        **figures,
    }
    print(_table(figures), flush=True)
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    log.info("scored in %.1f s on %s; wrote %s", seconds, report["device"], folder / "report.json")
    return 0


def _corpus(arguments: Arguments) -> Corpus:
    text, manifest = arguments["text"], arguments["corpus"]
    if (text is None) == (manifest is None):
        raise OptionError("give exactly one of --text FILE and --corpus MANIFEST")
    if manifest is not None:
        return Corpus.of_manifest(manifest, "quick" if arguments["quick"] else "full")
    if arguments["quick"]:
        raise OptionError("--quick needs --corpus; drop it to score a --text")
    return Corpus.of_text(text)


def _plan(options: Options, registry: Registry) -> ResidencyPlan:
    """The engine's --max-context goes by another name here, so its refusals are reworded."""
    try:
        plan = resolve(options, find_card(options), registry, scoring=True)
        require_fit(plan)
    except NinferError as error:
        error.args = (str(error).replace("--max-context", "--context"),)
        raise
    return plan


def _tokenize(corpus: Corpus, plan: ResidencyPlan) -> dict[Stream, list[int]]:
    tokenizer = Tokenizer(plan.checkpoint)
    streams = {stream: tokenizer.encode(stream.text) for stream in corpus.streams}
    for stream, tokens in streams.items():
        if len(tokens) < 2:
            raise OptionError(f"{stream.id} has fewer than two tokens, and the first is not scored; give a longer text")
    return streams


def _report_folder(output: str | None) -> Path:
    """Makes the report's folder before scoring starts, so that a bad path cannot lose a result."""
    try:
        if output is None:
            _REPORTS.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=_REPORTS))
        folder = Path(output).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OptionError(f"--output {output} is not empty; give a new or empty folder")
        return folder
    except OSError as error:
        raise OptionError(f"cannot make {output or _REPORTS}: {error.strerror}; give another --output") from None


def _table(figures: dict[str, Any]) -> str:
    rows = [
        (each["domain"], f"{each['scored_tokens']:,}", f"{each['mean_nll']:.6f}", f"{each['perplexity']:.4f}")
        for each in [*figures["domains"], {"domain": "overall", **figures["overall"]}]
    ]
    return format_table([("domain", "scored tokens", "mean NLL", "perplexity"), *rows])
