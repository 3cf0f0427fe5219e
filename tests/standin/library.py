"""Compiles the C++ half, once for each version of it and of torch, and loads it."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
OnSync = ctypes.CFUNCTYPE(None)
_NUMBERS = ("allocated", "peak", "limit", "pinned", "kernels", "syncs", "sync_debug_mode", "capturing")


class State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS),
        ("failed_kernel", ctypes.c_char * 64),
        ("on_sync", OnSync),
    )


def load():
    if "torch" in sys.modules:
        raise ImportError("Import the stand-in before torch, which looks for a CUDA device only once.")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if any(torch.glob("lib/*torch_cuda*")):
        raise ImportError("The stand-in needs a CPU-only build of torch. With a GPU, run `make test-gpu`.")
    sources = b"".join(path.read_bytes() for path in (HERE / "kernels.cpp", HERE / "runtime.h", torch / "version.py"))
    built = HERE / "__pycache__" / f"{hashlib.sha256(sources + bytes(torch)).hexdigest()[:12]}.so"
    if not built.exists():
        _compile(torch, built)
    library = ctypes.CDLL(str(built))
    library.standin_start.restype = ctypes.POINTER(State)
    return library


def _compile(torch, target):
    if (compiler := shutil.which(os.environ.get("CXX", "c++"))) is None:
        raise ImportError("The stand-in needs a C++20 compiler. Install g++, or name one in CXX.")
    target.parent.mkdir(exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}")
    links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
    subprocess.run([compiler, *options, HERE / "kernels.cpp", *links, "-o", partial], check=True)
    partial.replace(target)
