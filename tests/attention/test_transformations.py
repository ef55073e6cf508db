"""Attention under JAX's transformations."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests.helpers.assertions import assert_derivatives_close
from tests.helpers.attention import check_attention, make_sequences
from tests.helpers.inputs import make_mask, make_normal
from tests.helpers.lowering import get_ffi_targets
from tests.helpers.transformations import TRANSFORMATIONS, X

MASK = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1]], bool)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(attention, name):
    def apply(attend, x):
        heads = x.reshape(3, 2, 3)
        options = {"bias": x[:, :3], "mask": MASK, "precision": "highest"}
        return attend(heads, jnp.sin(heads), heads / 2, **options).reshape(3, 6)

    actual, expected = (
        jax.jit(TRANSFORMATIONS[name](functools.partial(apply, each)))(X / 2)
        for each in (attention, nn.dot_product_attention)
    )
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize(
    "mapped", ["query", "key value", "bias", "mask", "scale", "sink", "query_offset"]
)
def test_vmap_of_grad_gives_each_example_its_gradients(attention, mapped):
    def make_arguments(seed):
        return make_sequences((2,), (5, 7), (4, 2), (8, 8), seed=seed) | {
            "bias": make_normal((2, 1, 5, 7), seed=seed),
            "scale": np.float32(0.3 + seed / 10),
            "sink": make_normal((4,), seed=seed),
            "mask": make_mask((5, 7), seed),
            "query_offset": np.int32(seed),
        }

    def compute_gradients(changes):
        arguments = make_arguments(0) | changes
        constants = {name: arguments.pop(name) for name in ("mask", "query_offset")}
        attend = functools.partial(attention, **constants, is_causal=True, precision="highest")
        return jax.grad(lambda each: jnp.sin(attend(**each)).sum())(arguments)

    examples = [{name: make_arguments(i)[name] for name in mapped.split()} for i in range(3)]
    stack = functools.partial(jax.tree.map, lambda *leaves: np.stack(leaves))
    actual = jax.jit(jax.vmap(compute_gradients))(stack(*examples))
    expected = stack(*map(jax.jit(compute_gradients), examples))
    jax.tree.map(assert_derivatives_close, actual, expected)


@pytest.mark.parametrize("bias_axis", [None, 0])
def test_grad_of_vmap_sums_the_gradient_of_shared_inputs(attention, bias_axis):
    arrays = make_sequences((3,), (5, 7), (2, 2), (8, 8)).values()
    bias = make_normal((2, 5, 7) if bias_axis is None else (3, 2, 5, 7))

    def compute_gradients(transform):
        def compute_loss(bias, sink):
            attend = functools.partial(attention, sink=sink, precision="highest")
            return jnp.sin(transform(attend)(*arrays, bias)).sum()

        return jax.jit(jax.grad(compute_loss, (0, 1)))(bias, make_normal((2,)))

    actual = compute_gradients(lambda attend: jax.vmap(attend, (0, 0, 0, bias_axis)))
    jax.tree.map(assert_derivatives_close, actual, compute_gradients(lambda attend: attend))


def test_vmap_in_16_bits_equals_a_batch_axis(attention):
    arguments = make_sequences((3, 2), (70, 70), (2, 1), (8, 8), "bfloat16")
    arguments["mask"] = make_mask((3, 1, 1, 70, 70))

    def attend_mapped(return_residual, **arrays):
        return jax.vmap(functools.partial(attention, return_residual=return_residual))(**arrays)

    check_attention(attend_mapped, **arguments)


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(("is_saved", "forward_count"), [(False, 2), (True, 1)])
def test_checkpoint_policy_can_save_the_results(is_saved, forward_count):
    names = ["jaxsoftmax_attention_output", "jaxsoftmax_attention_logsumexp"] * is_saved
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    attend = jax.checkpoint(lambda x: jaxsoftmax.dot_product_attention(x, x, x), policy=policy)
    x = jax.ShapeDtypeStruct((4, 256, 4, 64), jnp.bfloat16)
    targets = get_ffi_targets(jax.value_and_grad(lambda x: attend(x).sum()), x)
    assert sorted(targets) == ["attention"] * forward_count + ["attention_grad"]


def test_export_with_symbolic_shapes():
    attend = jax.jit(lambda x: jaxsoftmax.dot_product_attention(x, x, x, is_causal=True))
    shape = jax.export.symbolic_shape("batch, length, 2, 8")
    exported = jax.export.export(attend)(jax.ShapeDtypeStruct(shape, np.float32))
    x = make_normal((2, 5, 2, 8))
    np.testing.assert_allclose(exported.call(x), attend(x), atol=5e-3)
