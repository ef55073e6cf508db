"""The self-check, and the fallback when the extension is missing, corrupt or incompatible."""

import importlib.machinery
import pathlib
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import jax
import jaxlib.version
import pytest

import jaxsoftmax
from jaxsoftmax import __main__ as self_check
from jaxsoftmax._core import extension as loader
from jaxsoftmax._core.device import Device, get_device
from tests.helpers.devices import has_gpu

CLIENT_SCRIPT = """
import jax, jaxsoftmax
x = jax.numpy.zeros((2, 4))
print(jaxsoftmax.softmax(x)[0, 0])
for implementation in (None, "cuda"):
    for op in (jaxsoftmax.softmax, jaxsoftmax.log_softmax, jaxsoftmax.logsumexp):
        traced = jax.jit(lambda x: op(x, implementation=implementation)).trace(x)
        traced.lower(lowering_platforms=("cuda",))
"""

UNSUPPORTED_GPU_EXTENSION = """
import types, jax
client = type(jax.devices()[0].client)
client.platform = "gpu"
jaxlib_version, handlers = "0.10.2", {}
def query_device(ordinal):
    raise RuntimeError("no kernel image")
"""

FAULTS = {
    "missing": ({}, "it has no CUDA kernels"),
    "broken": (
        {f"_cuda{sysconfig.get_config_var('EXT_SUFFIX')}": "not a library"},
        "its CUDA kernels failed to load",
    ),
    "newer-jaxlib": (
        {"_cuda.py": "jaxlib_version = '99.0.0'"},
        "its CUDA kernels were built for jaxlib 99.0.0",
    ),
    "unsupported-gpu": (
        {"_cuda.py": UNSUPPORTED_GPU_EXTENSION},
        "its CUDA kernels cannot run here (no kernel image)",
    ),
}


@pytest.mark.parametrize(("files", "reason"), FAULTS.values(), ids=FAULTS)
def test_unusable_kernels_warn_once_and_fall_back(tmp_path, files, reason):
    source = pathlib.Path(jaxsoftmax.__file__).parent
    copy = shutil.copytree(source, tmp_path / "jaxsoftmax", ignore=shutil.ignore_patterns("*.so"))
    for name, text in files.items():
        (copy / name).write_text(text)
    # -S disables the import hook of an editable install.
    environment = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path]), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-S", "-W", "always", "-c", CLIENT_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert process.stdout == "0.25\n"
    warnings, *_, error = process.stderr.split("ValueError: implementation='cuda'")
    assert f"Warning: jaxsoftmax is using pure JAX on this GPU: {reason}" in warnings
    assert warnings.count("Warning: jaxsoftmax") == 1
    assert reason in error


@pytest.mark.parametrize(
    ("built", "running", "is_registered"),
    [
        ("0.10.2", "0.10.2", True),
        ("0.9.2", "0.10.2", True),
        ("0.10.2", "0.12.0.dev20261101+1a2b3c", True),
        ("0.10.2", "0.10.1", False),
        ("0.11.0", "0.10.2", False),
    ],
)
def test_older_jaxlib_gets_no_handlers(monkeypatch, built, running, is_registered):
    spec = importlib.machinery.ModuleSpec("jaxsoftmax._cuda", None)
    fake = SimpleNamespace(__spec__=spec, jaxlib_version=built, handlers={"target": None})
    monkeypatch.setitem(sys.modules, spec.name, fake)
    monkeypatch.setattr(jaxlib.version, "__version__", running)
    with mock.patch("jax.ffi.register_ffi_target") as register:
        assert (loader._load_extension() is fake) == is_registered
    assert register.called == is_registered


def test_device_limits_are_the_minimum_over_all_gpus(monkeypatch):
    limits = [Device(78, 2, 16, 90), Device(108, 1, 1, 80)]
    monkeypatch.setattr(loader, "_extension", SimpleNamespace(query_device=limits.__getitem__))
    backend = mock.Mock(platform="gpu")
    backend.local_devices.return_value = [SimpleNamespace(local_hardware_id=i) for i in (0, 1)]
    assert get_device(backend) == Device(78, 1, 1, 80)


def test_extension_raises_for_an_invalid_device_ordinal(extension):
    with pytest.raises(RuntimeError):
        importlib.import_module("jaxsoftmax._cuda").query_device(-1)


def test_self_check_passes_and_prints_the_implementation(capsys):
    assert self_check.main() == 0
    assert ("cuda" if has_gpu() else "xla") in capsys.readouterr().out.split()


def test_self_check_detects_a_wrong_result(monkeypatch):
    monkeypatch.setattr(jaxsoftmax, "softmax", lambda x: jax.nn.softmax(1.01 * x))
    assert not self_check.check_and_time((8, 100), "float32")
