"""The interface of the plugins that write model files for `ninfer convert`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

import attrs

from ninfer.checkpoint import Checkpoint
from ninfer.errors import OptionError
from ninfer.modeling.integrity import file_checks
from ninfer.modeling.unused import unused_refusal, unused_tensors
from ninfer.weights.format import Placement, WeightFormat, WeightScheme


@attrs.frozen(kw_only=True)
class Conversion:
    checkpoint: Checkpoint
    drafter: Checkpoint | None  # from --draft-model
    model_name: str
    architecture: str
    has_experts: bool = False  # for `Placement`
    scheme: WeightScheme | None
    find_format: Callable[[str], WeightFormat]
    verify: Callable[[Callable[[int, int], None]], None]  # finds damage in the sources, and reports its progress

    def format_for(self, tensor: str, role: str, in_drafter: bool) -> str | None:
        """Returns the format that loading with the same --weights would give a matrix. None keeps it as stored."""
        placement = Placement.of(tensor, self.architecture, role, in_drafter, self.has_experts)
        return self.scheme.format_for(placement) if self.scheme else None

    def require_all_used(self, checkpoint: Checkpoint, prefix: str, taken: Collection[str]) -> None:
        """Refuses a tensor under `prefix` that the new file would lack. Those of the text model have been checked."""
        if unused := unused_tensors([name for name in checkpoint.tensors if name.startswith(prefix)], taken, ()):
            raise unused_refusal(checkpoint.location, unused, "the new file", "it cannot be converted")

    def require_not_source(self, path: Path) -> None:
        """Refuses to write where a file of the model or its drafter is, under whatever name or link."""
        if not path.exists():
            return
        for checkpoint in filter(None, (self.checkpoint, self.drafter)):
            files = (each for check in file_checks(checkpoint) for each in check.files)
            if _is_same_file(path, checkpoint.location) or any(_is_same_file(path, each) for each in files):
                raise OptionError(
                    f"writing {path} would replace a file of {checkpoint.location}, which is being converted; "
                    "give the new file another name"
                )


def _is_same_file(path: Path, location: str | Path) -> bool:
    try:
        return path.samefile(Path(location).expanduser())
    except (OSError, ValueError, RuntimeError):  # such as a hub name
        return False


class WeightWriter(Protocol):
    """Writes one kind of container."""

    @property
    def name(self) -> str: ...

    @property
    def suffix(self) -> str:
        """How the names of its files end, such as ".ninfer"."""

    def write(self, conversion: Conversion, path: Path, progress: Callable[[int, int], None]) -> None:
        """Writes atomically: what is at `path` stays until the new file is whole, and a failure leaves nothing."""
