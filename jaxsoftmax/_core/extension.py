"""Loads the compiled extension, and registers its FFI handlers."""

import importlib
import importlib.util
import re
from types import ModuleType
from typing import Any

import jax
import jaxlib.version

_MODULE_NAME = "jaxsoftmax._cuda"


def parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _load_extension() -> ModuleType | str:
    """Returns the extension, or the reason that it cannot be used."""
    if importlib.util.find_spec(_MODULE_NAME) is None:
        return (
            "it has no CUDA kernels. Either it was installed without nvcc, or a source directory "
            "named jaxsoftmax shadows the installed package"
        )
    try:
        extension = importlib.import_module(_MODULE_NAME)
    except ImportError as error:
        return f"its CUDA kernels failed to load: {error}"
    built, running = extension.jaxlib_version, jaxlib.version.__version__
    # XLA rejects handlers from newer headers, and only while JAX initializes its backends.
    if parse_version(built) > parse_version(running):
        return (
            f"its CUDA kernels were built for jaxlib {built} or newer, and this is {running}. "
            "Upgrade JAX, or build jaxsoftmax again"
        )
    for target, handler in extension.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return extension


_extension = _load_extension()


def get_load_error() -> str | None:
    return _extension if isinstance(_extension, str) else None


def get_extension() -> Any:
    """Requires that `get_load_error()` is None, as it is wherever there is a `Device`."""
    assert not isinstance(_extension, str)
    return _extension
