"""Compiling the native kernels, once for each machine, and registering them with XLA."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jaxlib

from ropeway.disk_cache import Entry

ONEDNN = "3.2"
FLOATS = "float32", "bfloat16", "float16"  # the types for which the kernels stand in
_FOLDER = Path(__file__).parent
_LIBRARY = "kernels.so"
_FLAGS = "-std=c++17 -O2 -mavx2 -mfma -fno-trapping-math -fopenmp -shared -fPIC -w"
_AVX512 = "avx512f", "avx512bw", "avx512dq", "avx512vl"
_PASSES = "forward", "input_gradient", "kernel_gradient"
_HANDLERS = (
    *(f"convolution_{x}" for x in _PASSES),
    *(f"conv_pool_{x}" for x in _PASSES),
    *(f"dense_{x}" for x in ("product", "half_product")),
    *(f"attention_{x}" for x in ("forward", "gradient")),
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
    features = {*Path("/proc/cpuinfo").read_text().split()}
    if not {"avx2", "fma"} <= features:
        raise Unavailable("this processor lacks AVX2")
    wider = [f"-m{x}" for x in _AVX512 if features.issuperset(_AVX512)]
    onednn = _installed("onednn-cpu-gomp", f"libdnnl.so.{ONEDNN}")
    try:
        ctypes.CDLL(str(onednn))  # loaded first, so that our library needs no path to oneDNN
        library = _compiled(onednn, [*_FLAGS.split(), *wider])
    except (OSError, ValueError) as error:  # ValueError is for an unclosed quote in CXX
        raise Unavailable(str(error)) from error
    for name in _HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"ropeway_{name}", capsule, platform="cpu")
    library.is_usable_convolution.restype = library.computes_in_bfloat16.restype = ctypes.c_bool
    return library


def kernel(name: str, results: Any) -> Callable[..., Any]:
    """Returns a handler as a JAX function. `results` gives the shapes and types of its results."""
    return jax.ffi.ffi_call(f"ropeway_{name}", results, vmap_method="sequential")


def _installed(package: str, name: str) -> Path:
    try:
        files = metadata.files(package) or ()
    except metadata.PackageNotFoundError:
        files = ()
    if found := [Path(file.locate()).resolve() for file in files if file.name == name]:
        return min(found, key=lambda path: len(path.parts))
    raise Unavailable(f"{package} is not installed. Install Ropeway again, with its dependencies")


def _compiled(onednn: Path, flags: list[str]) -> ctypes.CDLL:
    def write(folder: Path) -> None:
        # Compiled elsewhere, or a full cache would look like a fault of the compiler.
        with tempfile.TemporaryDirectory() as scratch:
            _compile(file := Path(scratch, _LIBRARY), onednn, flags)
            shutil.copy(file, folder)

    sources = [x.read_bytes() for x in sorted(_FOLDER.iterdir()) if x.suffix in (".cc", ".h")]
    entry = Entry("native", (sources, flags, ONEDNN, jaxlib.__version__, platform.libc_ver()))
    return entry.fetch(write, lambda folder: ctypes.CDLL(str(folder / _LIBRARY)))


def _compile(file: Path, onednn: Path, flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    headers = jax.ffi.include_dir(), _installed("onednn-devel-cpu-gomp", "dnnl.hpp").parent
    command = [*compiler, *flags, *(f"-I{x}" for x in headers), f"{_FOLDER}/kernels.cc"]
    try:
        done = subprocess.run([*command, onednn, "-o", file], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise Unavailable(f"there is no compiler {compiler[0]}. Install g++, or set CXX") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{compiler[0]} fails on them ({cause}). Set CXX to a C++17 compiler")
