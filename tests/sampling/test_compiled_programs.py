"""The kernel selection, copies and collectives of sampling programs compiled for GPUs."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxsoftmax import sample_tokens

CALL = 'custom_call_target="jaxsoftmax_sampling"'


def compile_sampling(devices, shape, spec, axis_type=AxisType.Auto, top_p=0.9, **options):
    mesh = jax.sharding.Mesh(devices, "x", axis_types=(axis_type,))
    key = jax.ShapeDtypeStruct((2,), np.uint32, sharding=NamedSharding(mesh, P()))
    logits = jax.ShapeDtypeStruct(shape, jax.numpy.bfloat16, sharding=NamedSharding(mesh, spec))
    sample = functools.partial(sample_tokens, temperature=0.8, top_p=top_p, **options)
    return jax.jit(sample).lower(key, logits).compile()


def test_logits_are_read_in_place(create_target_gpus):
    compiled = compile_sampling(create_target_gpus(), (64, 151936), P())
    assert compiled.as_text().count(CALL) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 151936 / 8


@pytest.mark.parametrize("row_count", [1, 4096])
def test_path_does_not_depend_on_the_row_count(create_target_gpus, row_count):
    compile_rows = functools.partial(compile_sampling, create_target_gpus(), (row_count, 100), P())
    assert CALL in compile_rows().as_text()
    assert CALL not in compile_rows(top_p=None).as_text()
    assert CALL in compile_rows(top_p=None, implementation="cuda").as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_need_no_gather(create_target_gpus, axis_type):
    text = compile_sampling(create_target_gpus(4), (64, 32000), P("x"), axis_type).as_text()
    assert CALL in text and "all-gather" not in text and "bf16[64,32000]" not in text


def test_too_many_classes(create_target_gpus):
    with pytest.raises(ValueError, match="class_count=2097153"):
        compile_sampling(create_target_gpus(), (1, 2**21 + 1), P(), implementation="cuda")
