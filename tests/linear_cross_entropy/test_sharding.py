"""`linear_cross_entropy` on a mesh of virtual CPU devices: values and collectives."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxsoftmax import linear_cross_entropy
from tests.helpers.assertions import assert_derivatives_close
from tests.helpers.inputs import make_labels, make_normal
from tests.helpers.operators import compute_materialized_loss

HIDDEN, KERNEL = make_normal((4, 24, 8)), make_normal((8, 2002), seed=1)
BIAS, LABELS = make_normal(2002, seed=2), make_labels((4, 24), 2002)
# The specs of the tokens and of the kernel.
LAYOUTS = {
    "data": (P("a", "b"), P(None, None)),
    "tensor": (P("a", None), P(None, "b")),
    "fully sharded": (P(("a", "b"), None), P(("a", "b"), None)),
    "fully sharded classes": (P("a", None), P(None, "a")),
    "fully sharded and tensor": (P("a", None), P("a", "b")),
}


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def compute_step(loss, hidden, kernel, bias, labels, **options):
    def compute_total(*arrays):
        options_with_bias = options | {
            "bias": arrays[2],
            "scale": arrays[3],
            "label_smoothing": 0.1,
        }
        result, statistics = loss(*arrays[:2], labels, return_statistics=True, **options_with_bias)
        return result.sum(), statistics

    return jax.value_and_grad(compute_total, range(4), has_aux=True)(hidden, kernel, bias, 0.5)


def assert_results_close(actual, expected):
    jax.tree.map(assert_derivatives_close, actual, expected)


def find_collectives(text):
    """Returns the name and largest size of each collective, and whether it is in a loop body."""
    pattern = r"= (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    entry_start = text.index("\nENTRY")
    return [
        (
            match[2],
            max(
                math.prod(map(int, re.findall(r"\d+", each)))
                for each in re.findall(r"\[[\d,]*\]", match[1])
            ),
            match.start() < entry_start,
        )
        for match in re.finditer(pattern, text)
    ]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("layout", "reduction"), [*((name, "mean") for name in LAYOUTS), ("tensor", "none")]
)
def test_layouts(limit_chunk_size, axis_type, layout, reduction):
    limit_chunk_size(8)
    token_spec, kernel_spec = LAYOUTS[layout]
    specs, arrays = (
        (token_spec, kernel_spec, P(kernel_spec[1]), token_spec),
        (HIDDEN, KERNEL, BIAS, LABELS),
    )
    expected = compute_step(
        compute_materialized_loss, *arrays, reduction=reduction, precision="highest"
    )
    with jax.set_mesh(make_mesh(axis_type)):
        arrays = [*map(jax.device_put, arrays, specs)]
        step = functools.partial(compute_step, linear_cross_entropy, reduction=reduction)
        compiled = jax.jit(step).lower(*arrays).compile()
        actual = compiled(*arrays)
    assert_results_close(actual, expected)
    assert actual[1][1].sharding.is_equivalent_to(arrays[1].sharding, 2)
    collectives = find_collectives(compiled.as_text())
    # A loop exchanges only a few values for each token of a chunk.
    assert all(size <= 8 for _, size, is_in_loop in collectives if is_in_loop)
    large = [name for name, size, _ in collectives if size >= KERNEL.size // 4]
    assert sorted(large) == ["all-gather"] * ("fully" in layout) + ["all-reduce"]


def test_mesh_that_divides_neither_tokens_nor_classes(limit_chunk_size):
    limit_chunk_size(8)
    arrays = HIDDEN[:3], KERNEL[:, :1001], BIAS[:1001], LABELS[:3] // 2

    def compute_constrained(hidden, kernel, *others, **options):
        constrain = jax.lax.with_sharding_constraint
        arrays = constrain(hidden * 1.0, P("a")), constrain(kernel * 1.0, P(None, "b"))
        return linear_cross_entropy(*arrays, *others, **options)

    options = {"reduction": "mean", "ignore_index": -50, "precision": "highest"}
    expected = compute_step(compute_materialized_loss, *arrays, **options)
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        actual = jax.jit(functools.partial(compute_step, compute_constrained, **options))(*arrays)
    assert_results_close(actual, expected)


@pytest.mark.parametrize("axis_name", ["b", None])
def test_shard_map(limit_chunk_size, axis_name):
    """With the name, each of two shards has 1001 classes, and half the labels are on the other."""
    limit_chunk_size(8)

    def compute_sharded(hidden, kernel, labels, bias, scale, **options):
        @jax.shard_map(
            in_specs=(P("a"), P(None, axis_name), P("a"), P(axis_name), P()),
            out_specs=(P(), P("a")),
        )
        def run_on_shard(hidden, kernel, labels, bias, scale):
            total, statistics = linear_cross_entropy(
                hidden, kernel, labels, bias=bias, scale=scale, axis_name=axis_name, **options
            )
            return jax.lax.psum(total, "a"), statistics

        return run_on_shard(hidden, kernel, labels, bias, scale)

    arrays, options = (HIDDEN, KERNEL, BIAS, LABELS), {"reduction": "sum", "precision": "highest"}
    expected = compute_step(compute_materialized_loss, *arrays, **options)
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        actual = jax.jit(functools.partial(compute_step, compute_sharded, **options))(*arrays)
    assert_results_close(actual, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_forward_over_reverse(limit_chunk_size, axis_type, reduction):
    limit_chunk_size(32)

    def compute_product(loss, hidden, kernel):
        gradient = jax.grad(
            lambda *arrays: (
                loss(*arrays, LABELS, reduction=reduction, precision="highest") ** 2
            ).sum(),
            1,
        )
        return jax.jvp(gradient, (hidden, kernel), (hidden, kernel))[1]

    expected = compute_product(compute_materialized_loss, HIDDEN, KERNEL)
    with jax.set_mesh(make_mesh(axis_type)):
        arrays = jax.device_put(HIDDEN, P("a")), jax.device_put(KERNEL, P(None, "b"))
        actual = jax.jit(functools.partial(compute_product, linear_cross_entropy))(*arrays)
    assert_derivatives_close(np.asarray(actual), expected)
