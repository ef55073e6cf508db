"""The matrix products and the memory of `linear_cross_entropy`, in programs compiled for a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax import linear_cross_entropy


@pytest.fixture
def compile_step(create_target_gpus):
    sharding = jax.sharding.SingleDeviceSharding(create_target_gpus()[0])

    def compile_for_shapes(step, token_shape, feature_count, class_count):
        shapes = (*token_shape, feature_count), (feature_count, class_count), token_shape
        types = zip(shapes, (jnp.bfloat16, jnp.bfloat16, np.int32), strict=True)
        return (
            jax.jit(step)
            .lower(*(jax.ShapeDtypeStruct(*each, sharding=sharding) for each in types))
            .compile()
        )

    return compile_for_shapes


def make_step(reduction, **options):
    def compute_loss(*arrays):
        result = linear_cross_entropy(*arrays, reduction=reduction, **options)
        return jax.tree.leaves(result)[0].sum(), result

    return jax.grad(compute_loss, (0, 1), has_aux=True)


@pytest.mark.parametrize(
    ("step", "product_count"),
    [
        (linear_cross_entropy, 1),
        (make_step("mean"), 3),
        (make_step("sum", return_statistics=True), 3),
        (make_step("none"), 4),
    ],
    ids=["forward", "mean", "statistics", "none"],
)
def test_products_and_memory(compile_step, step, product_count):
    compiled = compile_step(step, (81920,), 768, 50257)
    text = compiled.as_text()
    assert len(re.findall(r' dot\(|custom_call_target="__cublas', text)) == product_count
    assert 'custom_call_target="jaxsoftmax_row_statistics"' in text
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 768 * 50257 + 1.25e9


def test_examples_of_a_vmap_share_one_kernel_gradient(compile_step):
    def compute_loss(hidden, kernel, labels):
        loss = jax.vmap(lambda *each: linear_cross_entropy(*each, reduction="mean"), (0, None, 0))
        return loss(hidden, kernel, labels).mean()

    compiled = compile_step(jax.grad(compute_loss, (0, 1)), (32, 1024), 2048, 128256)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2048 * 128256 + 1.25e9
