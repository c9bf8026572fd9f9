"""Serves PyTorch's CPU tensors from the host heap.

PyTorch takes a CPU allocator only as a C++ subclass, whose layout differs between its builds. So
`cpu_allocator.cpp` is compiled on first use, and cached. `torch.utils.cpp_extension` is not used
for that: it needs ninja, and importing it starts the CUDA driver.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from devheap import _native

_SOURCE = Path(__file__).with_name("cpu_allocator.cpp")
_TORCH = Path(torch.__file__).parent
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-shared",
    "-fPIC",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)

_lock = threading.Lock()
_installed = False


def install(learn: bool) -> None:
    """Serves every CPU tensor made from now on. Raises RuntimeError, changing nothing, if not."""
    global _installed
    with _lock:
        if _installed:
            # This refuses to learn if the heap does not.
            _native.torch_cpu_hooks(learn)
            return
        hook = _load().devheap_install
        hook.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        hook.restype = ctypes.c_bool
        if not hook(*_native.torch_cpu_hooks(learn)):
            raise _refusal(
                "another library has set PyTorch's CPU allocator with a higher priority"
            )
        _installed = True


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"devheap cannot serve CPU tensors: {reason}")


def _load() -> ctypes.CDLL:
    library = _cache() / f"devheap-cpu-{_build_key()}" / "cpu_allocator.so"
    try:
        if not library.exists():
            _build(library)
    except OSError as error:
        raise _refusal(
            f"its allocator cannot be cached ({error}). "
            "Set TORCH_EXTENSIONS_DIR to a folder that you can write to."
        ) from error
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise _refusal(
            f"its allocator does not load ({error}). Delete {library.parent} to compile it again."
        ) from error


def _cache() -> Path:
    """The folder in which PyTorch caches its own extensions."""
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "torch_extensions")


def _build_key() -> str:
    """Names what the library must match. Not the compiler: a cached library needs none."""
    build = (torch.__version__, torch.version.git_version)
    system = (platform.machine(), platform.libc_ver())
    inputs = repr((build, system, _FLAGS, _SOURCE.read_bytes()))
    return hashlib.sha256(inputs.encode()).hexdigest()[:16]


def _build(library: Path) -> None:
    """Ranks that race each compile, and the first one's folder stays.

    So nobody loads half a file, a loaded file is never replaced, and a killed rank leaves no lock.
    """
    cache = library.parent.parent
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="devheap-build-", dir=cache) as scratch:
        folder = Path(scratch, "result")
        folder.mkdir()
        _compile(folder / library.name)
        try:
            folder.rename(library.parent)
        except OSError:
            if not library.exists():
                raise


def _compile(output: Path) -> None:
    compiler = os.environ.get("CXX", "").strip() or "c++"
    inputs = (f"-I{_TORCH}/include", str(_SOURCE), f"-L{_TORCH}/lib", "-lc10")
    try:
        command = [*shlex.split(compiler), *_FLAGS, *inputs, f"-o{output}"]
        result = subprocess.run(
            command, capture_output=True, errors="replace", check=False
        )
    except (OSError, ValueError) as error:
        raise _refusal(
            f"it needs a C++20 compiler once, and {compiler!r} does not run ({error}). "
            "Install g++ or clang++, or name one in CXX."
        ) from error
    if result.returncode != 0:
        raise _refusal(
            f"its allocator does not compile against torch {torch.__version__}.\n"
            f"$ {shlex.join(command)}\n{result.stderr}"
        )
