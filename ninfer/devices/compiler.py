"""JIT-compiles CUDA programs with NVRTC, which needs no GPU, and caches the results on disk."""

import atexit
import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ninfer import system
from ninfer.devices.program import Program
from ninfer.errors import DeviceError

# Without --fmad=false the compiler may fuse a multiply and an add in one specialisation of a kernel and not in
# another, which would break batch invariance. Kernels call fmaf where they want one.
FLAGS = ("-std=c++17", "-default-device", "--fmad=false")

log = logging.getLogger("ninfer")

_spare_folders: dict[Path, Path] = {}  # temporary ones, for caches that cannot be written
_spare_lock = threading.Lock()


def cached_file(recipe: str, suffix: str, build: Callable[[], bytes], is_whole: Callable[[bytes], bool] = bool) -> Path:
    """Returns the file that `build` makes, which must follow from `recipe` alone. Processes may race for it.

    It is kept under NINFER_CACHE_DIR or the user's cache folder or, where that cannot be written, until the process
    ends. One that cannot be read, or is not whole, is made again.
    """
    name, folder = hashlib.sha256(recipe.encode()).hexdigest()[:32] + suffix, _cache_folder()
    for each in (folder, _spare_folders.get(folder)):
        with contextlib.suppress(OSError):
            if each and is_whole((each / name).read_bytes()):
                return each / name
    content = build()
    try:
        return _write(folder / name, content)
    except OSError as error:
        with _spare_lock:
            if folder not in _spare_folders:
                log.warning(
                    "kernels cannot be kept in %s (%s), so each start compiles them; set NINFER_CACHE_DIR",
                    *(folder, error.strerror),
                )
                _spare_folders[folder] = Path(tempfile.mkdtemp(prefix="ninfer-kernels-"))
                atexit.register(shutil.rmtree, _spare_folders[folder], ignore_errors=True)
        return _write(_spare_folders[folder] / name, content)


def _cache_folder() -> Path:
    if named := os.environ.get("NINFER_CACHE_DIR"):
        return Path(named, "kernels")
    return system.user_cache_folder() / "ninfer" / "kernels"


def _write(path: Path, content: bytes) -> Path:
    """Writes atomically. Unlike tempfile's files, it is as readable as the umask allows, so users can share a cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{os.urandom(16).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def in_parallel(
    build: Callable[[Program], object], programs: Iterable[Program], progress: Callable[[int, int], None] | None = None
) -> None:
    """Runs a compiler on every core. Both NVRTC and a subprocess leave the interpreter free."""
    programs = list(programs)
    with ThreadPoolExecutor(system.logical_cores()) as pool:
        for done, _ in enumerate(pool.map(build, programs), start=1):
            if progress:
                progress(done, len(programs))


def compile_cubin(program: Program, capability: int) -> Path:
    from cupy_backends.cuda.libs import nvrtc

    source = program.source()
    flags = [*FLAGS, f"-arch=sm_{capability}{'a' if capability == 90 else ''}"]

    def build() -> bytes:
        unit = nvrtc.createProgram(source, program.path.name, [], [])
        try:
            nvrtc.compileProgram(unit, flags)
            return nvrtc.getCUBIN(unit) + b"\0"  # CuPy drops the last byte
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(unit)
            raise DeviceError(f"{program.path.name} does not compile for sm_{capability}:\n{log}") from None
        finally:
            nvrtc.destroyProgram(unit)

    return cached_file(f"{nvrtc.getVersion()} {flags} {source}", ".cubin", build)
