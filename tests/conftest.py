"""Fixtures for kernel variants and optional dependencies, x64 mode, and the `gpu` marker."""

import importlib.util
import os

import jax
import pytest
from jax.experimental import topologies

from jaxsoftmax._core.extension import get_load_error
from tests.helpers import kernel_variants
from tests.helpers.devices import has_gpu

# Parallel test workers share the GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Autotuning matrix multiplications would take longer than the tests that use them.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# Lets JAX's CUDA plugin load without a GPU, for compiling only.
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
jax.config.update("jax_num_cpu_devices", 4)

# An xla.GpuTargetConfigProto.
GPU_DESCRIPTION = """
platform_name: "CUDA" device_description_str: "GPU"
gpu_device_info {{
  cuda_compute_capability {{ major: {} minor: {} }}
  core_count: {} shared_memory_per_core: {} shared_memory_per_block_optin: {}
  shared_memory_per_block: 49152 threads_per_warp: 32 fpus_per_core: 128 clock_rate_ghz: 2
  threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3000000000000 l2_cache_size: 50000000 device_memory_size: 80000000000
}}"""


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_itemcollected(item):
    parameters = get_parameters(item)
    if any(name.endswith("variant") and "xla" not in value for name, value in parameters.items()):
        item.add_marker(pytest.mark.gpu)
    if item.get_closest_marker("gpu") and not has_gpu():
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def get_parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def contains_float64(value):
    if isinstance(value, tuple):
        return any(map(contains_float64, value))
    return isinstance(value, str) and value == "float64"


@pytest.fixture(autouse=True)
def enable_x64_for_float64_parameters(request):
    with jax.enable_x64(contains_float64(tuple(get_parameters(request.node).values()))):
        yield


@pytest.fixture(params=["xla", "cuda"])
def variant(request):
    """Each implementation, for tests that do not depend on the selected kernel."""
    return kernel_variants.KernelVariant(request.param)


@pytest.fixture(params=kernel_variants.SOFTMAX_VARIANTS)
def softmax_variant(request, monkeypatch):
    with kernel_variants.force_softmax_variant(request.param, monkeypatch) as forced:
        yield forced


@pytest.fixture(params=kernel_variants.STATISTICS_VARIANTS)
def statistics_variant(request, monkeypatch):
    with kernel_variants.force_statistics_variant(request.param, monkeypatch) as forced:
        yield forced


@pytest.fixture(params=kernel_variants.STREAMING_VARIANTS)
def streaming_variant(request, monkeypatch):
    """For the row statistics that have no register kernel."""
    with kernel_variants.force_statistics_variant(request.param, monkeypatch) as forced:
        yield forced


@pytest.fixture(params=kernel_variants.SAMPLING_VARIANTS)
def sampling_variant(request, monkeypatch):
    with kernel_variants.force_sampling_variant(request.param, monkeypatch) as forced:
        yield forced


@pytest.fixture(params=[False, True], ids=["softmax", "log_softmax"])
def log(request):
    return request.param


@pytest.fixture
def extension():
    """Skips if the extension did not load. On a GPU machine the test runs, and fails."""
    if get_load_error() and not has_gpu():
        skip_unless_required("kernels", "needs the CUDA extension")


@pytest.fixture
def create_target_gpus(extension):
    """Returns a function that creates compile-only devices, which need no hardware."""
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        skip_unless_required("plugin", "needs JAX's CUDA plugin")

    def create_devices(count=1, capability=(9, 0), sm_count=132, shared_kilobytes=228):
        shared_bytes = shared_kilobytes * 1024
        config = GPU_DESCRIPTION.format(*capability, sm_count, shared_bytes, shared_bytes - 1024)
        options = {"target_config": config, "topology": f"1x1x{count}"}
        return topologies.get_topology_desc("gpus", "cuda", **options).devices

    return create_devices


def skip_unless_required(name, reason):
    """CI lists in JAXSOFTMAX_REQUIRE the dependencies whose tests must not skip."""
    (pytest.fail if name in os.environ.get("JAXSOFTMAX_REQUIRE", "") else pytest.skip)(reason)
