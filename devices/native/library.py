"""Compiling the native kernels, once for each machine, and registering them with XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jaxlib
from filelock import FileLock

from ropeway.conf.folders import cache_folder

ONEDNN = "3.2"
_FOLDER = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -mavx2 -mfma -fno-trapping-math -fopenmp -shared -fPIC -w"
_HANDLERS = (
    *(f"convolution_{x}" for x in ("forward", "input_gradient", "kernel_gradient")),
    *(f"pooling_{x}" for x in ("forward", "gradient")),
    *(f"batch_norm_{x}" for x in ("moments", "apply", "gradient_sums", "input_gradient")),
)


class Unavailable(Exception):
    """The error for a machine that cannot use the native kernels. It says why, and the fix."""


@functools.cache  # once for each process, like XLA's table of handlers
def loaded() -> ctypes.CDLL:
    """Returns the library with its handlers registered, or raises `Unavailable`."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("they are written for Linux on x86")
    if not {"avx2", "fma"} <= {*Path("/proc/cpuinfo").read_text().split()}:
        raise Unavailable("this processor lacks AVX2")
    onednn = _installed("onednn-cpu-gomp", f"libdnnl.so.{ONEDNN}")
    try:
        file = _compiled(onednn)
        ctypes.CDLL(str(onednn))  # loaded first, so that our library needs no path to oneDNN
        library = ctypes.CDLL(str(file))
    except (OSError, ValueError) as error:  # ValueError is for an unclosed quote in CXX
        raise Unavailable(str(error)) from error
    for name in _HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"ropeway_{name}", capsule, platform="cpu")
    library.is_usable_convolution.restype = ctypes.c_bool
    return library


def kernel(name: str, results: Any) -> Callable[..., Any]:
    """Returns a handler as a JAX function. `results` gives the shapes of its float32 results."""
    return jax.ffi.ffi_call(f"ropeway_{name}", results)


def _installed(package: str, name: str) -> Path:
    try:
        files = metadata.files(package) or ()
    except metadata.PackageNotFoundError:
        files = ()
    if found := [Path(file.locate()).resolve() for file in files if file.name == name]:
        return min(found, key=lambda path: len(path.parts))
    raise Unavailable(f"{package} is not installed. Install Ropeway again, with its dependencies")


def _compiled(onednn: Path) -> Path:
    sources = [x.read_bytes() for x in sorted(_FOLDER.iterdir()) if x.suffix in (".cc", ".h")]
    key = repr((sources, _FLAGS, ONEDNN, jaxlib.__version__, platform.libc_ver()))
    file = cache_folder("native") / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if _is_intact(file):
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=file.parent) as own:
        if not _is_intact(file):
            _compile(draft := Path(own, file.name), onednn)
            draft.replace(file)
            file.with_suffix(".sha256").write_bytes(hashlib.sha256(file.read_bytes()).digest())
    return file


def _is_intact(file: Path) -> bool:
    """Checks the file's hash, since loading a truncated library would crash the process."""
    try:
        expected = file.with_suffix(".sha256").read_bytes()
        return hashlib.sha256(file.read_bytes()).digest() == expected
    except FileNotFoundError:
        return False


def _compile(file: Path, onednn: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    headers = jax.ffi.include_dir(), _installed("onednn-devel-cpu-gomp", "dnnl.hpp").parent
    command = [*compiler, *_FLAGS.split(), *(f"-I{x}" for x in headers), f"{_FOLDER}/kernels.cc"]
    try:
        done = subprocess.run([*command, onednn, "-o", file], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise Unavailable(f"there is no compiler {compiler[0]}. Install g++, or set CXX") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{compiler[0]} fails on them ({cause}). Set CXX to a C++17 compiler")
