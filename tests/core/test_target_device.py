"""Launch configurations depend on the target GPU, not on the GPU of the lowering process."""

import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxsoftmax
from jaxsoftmax._core.device import Device, get_device
from jaxsoftmax._rowwise.launch_config import encode_enum
from tests import reference
from tests.helpers.assertions import assert_values
from tests.helpers.inputs import make_normal

KB = 1024


def run_softmax(x):
    return jaxsoftmax.softmax(x, implementation="cuda")


def get_launch_config(module_text):
    names = "scope", "split_count", "tile_size"
    return tuple(int(re.search(rf"\b{name} = (\d+) : i32", module_text)[1]) for name in names)


def export_softmax(x):
    check = jax.export.DisabledSafetyCheck.custom_call("jaxsoftmax_softmax")
    return jax.export.export(jax.jit(run_softmax), platforms=["cuda"], disabled_checks=[check])(x)


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize("shape", [(1000, 262144), (1, 2**24)])
def test_exported_kernels_fit_the_smallest_gpu(shape):
    exported = export_softmax(jax.ShapeDtypeStruct(shape, np.float32))
    scope, block_count, tile = get_launch_config(exported.mlir_module())
    assert scope != encode_enum("ReductionScope", "cluster")
    assert block_count <= 8 * 4
    assert 4 * tile < 97 * KB


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(20, 262144), (1, 2**22)])
def test_exported_kernels_run(shape):
    x = make_normal(shape)
    assert_values(export_softmax(x).call(x), reference.softmax(x))


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (((8, 0), 108, 164), Device(108, 164 * KB, 1, 80)),
        (((9, 0), 114, 228), Device(114, 228 * KB, 8, 90)),
        (((12, 0), 170, 100), Device(170, 100 * KB, 8, 120)),
    ],
)
def test_aot_compilation_uses_the_target_limits(create_target_gpus, description, expected):
    (gpu,) = create_target_gpus(1, *description)
    assert get_device(gpu.client) == expected
    sharding = jax.sharding.make_single_device_sharding(gpu)
    x = jax.ShapeDtypeStruct((1, 2**24), np.float32, sharding=sharding)
    scope, block_count, _ = get_launch_config(jax.jit(run_softmax).lower(x).as_text())
    assert (scope, block_count) == (encode_enum("ReductionScope", "grid"), 4 * expected.sm_count)


def test_mixed_gpus_get_no_instructions_of_one_architecture(create_target_gpus):
    gpus = [create_target_gpus(1, capability)[0] for capability in ((9, 0), (10, 0))]
    backend = mock.Mock(platform="gpu", local_devices=lambda: gpus)
    assert get_device(backend) == Device(132, 228 * KB, 8, 80)


def test_target_before_ampere_has_no_kernel(create_target_gpus):
    sharding = jax.sharding.make_single_device_sharding(create_target_gpus(1, (7, 0))[0])
    with pytest.raises(ValueError, match=r"compute capability 7\.0"):
        jax.jit(run_softmax).lower(jax.ShapeDtypeStruct((4, 4), np.float32, sharding=sharding))


@pytest.mark.gpu
def test_queried_limits_agree_with_xla():
    gpu = jax.devices()[0]
    device = get_device(gpu.client)
    assert device.compute_capability == round(10 * float(gpu.compute_capability))
    assert device.sm_count == gpu.core_count
    assert device.max_cluster_size in ((1, 8, 16) if device.compute_capability >= 90 else (1,))
