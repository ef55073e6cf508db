"""Sharded arrays on a mesh of virtual CPU devices: values, collectives and custom calls."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import make_labels, make_mask, make_normal, sum_to_shape
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.lowering import find_ffi_lines, get_ffi_targets, lower_for_cuda
from tests.helpers.meshes import enable_cpu_partitioning
from tests.helpers.operators import cross_entropy, get_softmax
from tests.helpers.transformations import run_vjp

SHAPE = (4, 6, 40)
ROW_COUNT = 4 * 6
X, COTANGENT, WHERE = make_normal(SHAPE, scale=3), make_normal(SHAPE, seed=1), make_mask((4, 1, 40))
LABELS = make_labels(SHAPE[:2], 40)
SPECS = [P("a", "b", None), P("a", None, "b"), P(None, "a", "b"), P(None, None, ("b", "a"))]
SMALL_X, SMALL_COTANGENT = make_normal((8, 4, 12)), make_normal((8, 4, 12), seed=1)
SMALL_WHERE = make_mask((8, 1, 12))
SMALL_INPUTS = SMALL_X, SMALL_WHERE, SMALL_COTANGENT
BATCH_SPEC = P("a")


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def shard_array(mesh, array, spec):
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def shard_arrays(mesh, arrays, specs):
    return [shard_array(mesh, *pair) for pair in zip(arrays, specs, strict=True)]


def map_batch_shards(function, mesh, in_specs=BATCH_SPEC, **options):
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=BATCH_SPEC, **options)


def make_mask_positional(softmax):
    return lambda x, where: softmax(x, where=where)


@pytest.fixture(params=["explicit", "auto", "auto with kernels", "auto with kernels, GSPMD"])
def mesh(request, monkeypatch):
    """The "with kernels" cases use the GPU's custom partitioning, with XLA on each shard."""
    if "kernels" in request.param:
        enable_cpu_partitioning(monkeypatch.setattr)
        request.addfinalizer(jax.clear_caches)
        jax.clear_caches()
    if "GSPMD" in request.param:
        jax.config.update("jax_use_shardy_partitioner", False)
        request.addfinalizer(lambda: jax.config.update("jax_use_shardy_partitioner", True))
    mesh = make_mesh(AxisType.Explicit if request.param == "explicit" else AxisType.Auto)
    with jax.set_mesh(mesh):
        yield mesh


def run_sharded(step, *arguments, max_size):
    """Runs `step`. Its only collectives must be all-reduces of at most `max_size` elements."""
    compiled = jax.jit(step).lower(*arguments).compile()
    collectives = re.findall(
        r"= (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", compiled.as_text()
    )
    assert bool(collectives) == bool(max_size)
    for types, name in collectives:
        assert name == "all-reduce"
        for sizes in re.findall(r"\[([\d,]+)\]", types):
            assert math.prod(map(int, sizes.split(","))) <= max_size
    return compiled(*arguments)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_softmax(mesh, log, spec):
    options = {"local_window_size": (3, 25), "lengths": 27}

    def step(x, where, g):
        return run_vjp(lambda x: get_softmax(log)(x, where=where, **options), x, g)

    arguments = shard_arrays(mesh, (X, WHERE, COTANGENT), (spec, P(), spec))
    result, gradient = run_sharded(step, *arguments, max_size=spec[2] and ROW_COUNT)
    assert_values(result, reference.get_softmax(log)(X, where=WHERE, **options), log)
    expected = reference.compute_x_gradient(log, X, COTANGENT, where=WHERE, **options)
    assert_gradient(gradient, expected)


@pytest.mark.parametrize("spec", SPECS[:2], ids=str)
def test_gradients_of_the_options(mesh, spec):
    scale = 1 + make_normal((6, 1), scale=0.1)
    operands = {"scale": scale, "bias": make_normal((40,)), "sink": make_normal((4, 1, 1))}

    def step(x, g):
        return run_vjp(lambda operands: jaxsoftmax.softmax(x, **operands), operands, g)

    _, gradients = jax.jit(step)(shard_array(mesh, X, spec), shard_array(mesh, COTANGENT, spec))
    expected = reference.compute_gradients(False, X, COTANGENT, **operands)
    for name, array in operands.items():
        assert_gradient(gradients[name], sum_to_shape(array.shape, expected[name]))


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_loss_and_logsumexp(mesh, spec):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9, "where": WHERE[0]}

    def step(x, labels):
        ones = jnp.ones_like(labels, np.float32)
        losses = run_vjp(lambda x: cross_entropy(x, labels, **options), x, ones)
        return *losses, jaxsoftmax.logsumexp(x, -1)

    arguments = shard_array(mesh, X, spec), shard_array(mesh, LABELS, P(*spec[:2]))
    losses, gradient, logsumexp = run_sharded(step, *arguments, max_size=spec[2] and ROW_COUNT)
    expected = reference.cross_entropy(X, LABELS, **options)
    assert_values(losses, expected[0])
    assert_gradient(gradient, expected[1])
    assert_values(logsumexp, reference.logsumexp(X, -1))


def test_second_derivative_over_a_sharded_axis(mesh):
    def compute_curvature(x):
        gradient = jax.grad(lambda x: (cross_entropy(jaxsoftmax.softmax(x), LABELS) ** 2).sum())
        return jax.jvp(gradient, (x,), (x,))[1]

    step = jax.jit(compute_curvature)
    actual, expected = (step(shard_array(mesh, X, spec)) for spec in (SPECS[1], P()))
    assert_gradient(actual, np.asarray(expected, np.float64))


def test_forward_mode_over_a_sharded_axis(mesh):
    def step(x):
        softmax = functools.partial(jaxsoftmax.softmax, where=WHERE[0])
        return jax.jvp(lambda x: cross_entropy(softmax(x), LABELS), (x,), (x,))[1]

    actual = run_sharded(step, shard_array(mesh, X, SPECS[1]), max_size=ROW_COUNT)
    assert_gradient(actual, np.asarray(step(shard_array(mesh, X, P())), np.float64))


def test_named_vmap_over_a_sharded_axis(mesh):
    function = jax.vmap(lambda x: jaxsoftmax.softmax(x, lengths=130, axis_name="i"), axis_name="i")
    x, g = (shard_array(mesh, each, SPECS[1]) for each in (X, COTANGENT))
    result, gradient = jax.jit(lambda x, g: run_vjp(function, x, g))(x, g)
    assert_values(result, reference.softmax(X, (0, 2), lengths=130))
    expected = reference.compute_x_gradient(False, X, COTANGENT, (0, 2), lengths=130)
    assert_gradient(gradient, expected)


@pytest.mark.parametrize("mask_shape", [SHAPE, SHAPE[2:]])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_replicated_mask_with_sharded_logits(mask_shape, implementation):
    mesh, where = make_mesh(AxisType.Explicit), make_mask(mask_shape)

    def step(x, labels):
        loss = KernelVariant(implementation).jit_loss(labels=labels, where=where)
        softmax = KernelVariant(implementation).bind(jaxsoftmax.softmax, where=where)
        gradient = jax.grad(lambda x: loss(x).sum() + softmax(x).sum())
        return jax.jvp(gradient, (x,), (x,))[0]

    with jax.set_mesh(mesh):
        gradient = jax.jit(step)(shard_array(mesh, X, SPECS[1]), shard_array(mesh, LABELS, P("a")))
    assert_gradient(gradient, reference.cross_entropy(X, LABELS, where=where)[1])


def test_labels_over_two_sharded_axes():
    mesh, labels = make_mesh(AxisType.Explicit), np.int32([0, 239, 77, 150])
    with jax.set_mesh(mesh):
        for spec in (P(None, "a", "b"), P("a", "b")):
            losses = cross_entropy(shard_array(mesh, X, spec), labels, (1, 2))
            assert_values(losses, reference.cross_entropy(X, labels, (1, 2))[0])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "loss"])
def test_axis_name_in_shard_map(check_vma, name):
    mesh, spec = make_mesh(AxisType.Auto), P("a", None, "b")
    sink = make_normal((1, 6, 1))

    def run_on_shard(x, labels, sink):
        if name == "loss":
            return cross_entropy(x, labels, z_loss=0.1, axis_name="b")
        return getattr(jaxsoftmax, name)(x, sink=sink, lengths=33, axis_name="b")

    out_specs = P("a") if name == "loss" else spec
    specs = {"in_specs": (spec, P("a"), P()), "out_specs": out_specs}
    function = jax.shard_map(run_on_shard, mesh=mesh, check_vma=check_vma, **specs)

    def step(x, g):
        return run_vjp(lambda pair: function(pair[0], LABELS, pair[1]), (x, sink), g)

    g = np.ones(LABELS.shape, np.float32) if name == "loss" else COTANGENT
    arguments = shard_arrays(mesh, (X, g), (spec, out_specs))
    result, gradients = run_sharded(step, *arguments, max_size=ROW_COUNT)
    if name == "loss":
        expected, gradient = reference.cross_entropy(X, LABELS, z_loss=0.1)
    else:
        log, options = name == "log_softmax", {"sink": sink, "lengths": 33}
        expected = reference.get_softmax(log)(X, **options)
        expected_gradients = reference.compute_gradients(log, X, g, **options)
        gradient = expected_gradients["x"]
        assert_gradient(gradients[1], sum_to_shape(sink.shape, expected_gradients["sink"]))
    assert_values(result, expected, log=True)
    assert_gradient(gradients[0], gradient)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_uneven_shards(mesh, spec):
    if mesh.explicit_axes:
        pytest.skip("JAX rejects uneven shards on an Explicit mesh")
    x, g, where = (
        X[:3, :5, :39],
        COTANGENT[:3, :5, :39],
        WHERE[:3, :, :39] & (LABELS[:3, :5, None] > 9),
    )
    labels, options = LABELS[:3, :5], {"fully_masked": "uniform", "local_window_size": (2, 30)}

    @jax.jit
    def step(x, sink):
        def compute_softmax(pair):
            return jaxsoftmax.softmax(pair[0], where=where, sink=pair[1], **options)

        x = jax.lax.with_sharding_constraint(x, spec)
        loss = functools.partial(cross_entropy, labels=labels, label_smoothing=0.1)
        mapped = jax.vmap(functools.partial(jaxsoftmax.softmax, axis_name="i"), axis_name="i")
        return (
            run_vjp(compute_softmax, (x, sink), g),
            run_vjp(loss, x, jnp.ones(labels.shape)),
            mapped(x),
        )

    (result, (gradient, sink_gradient)), (losses, loss_gradient), mapped = step(x, 0.5)
    assert_values(result, reference.softmax(x, where=where, sink=0.5, **options))
    expected = reference.compute_gradients(False, x, g, where=where, sink=0.5, **options)
    assert_gradient(gradient, expected["x"])
    assert_gradient(sink_gradient, expected["sink"].sum())
    expected = reference.cross_entropy(x, labels, label_smoothing=0.1)
    assert_values(losses, expected[0])
    assert_gradient(loss_gradient, expected[1])
    assert_values(mapped, reference.softmax(x, (0, 2)))


def make_abstract_array(axis_type, spec, shape=(8, 64, 50304), dtype=jnp.bfloat16):
    sharding = jax.NamedSharding(make_mesh(axis_type), spec)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("spec", "shard_shape", "softmax_calls"),
    [(P("a", "b"), "4x32x50304", 2), (P("a", None, "b"), "4x64x25152", 4)],
)
def test_kernels_get_the_shards_of_an_explicit_mesh(spec, shard_shape, softmax_calls):
    def step(x, where):
        def compute_loss(x):
            weights = jaxsoftmax.softmax(x, where=where, is_causal=True)
            return cross_entropy(weights, np.zeros(x.shape[:2], int), where=where).sum()

        return jax.grad(compute_loss)(x)

    x = make_abstract_array(AxisType.Explicit, spec)
    where = make_abstract_array(AxisType.Explicit, P(), (8, 1, 50304), bool)
    text = lower_for_cuda(step, x, where)
    calls = find_ffi_lines(text)
    assert sum(f"(tensor<{shard_shape}xbf16>" in call for call in calls) == softmax_calls
    assert len(calls) == softmax_calls + 2
    assert "all_gather" not in text


@pytest.mark.usefixtures("extension")
def test_attention_with_sharded_heads():
    x = make_abstract_array(AxisType.Explicit, P("a", None, "b"), (4, 1024, 8, 64))
    mask = make_abstract_array(AxisType.Explicit, P("a"), (4, 1, 1024, 1024), np.float32)

    def step(x, mask):
        return run_vjp(lambda x: jaxsoftmax.dot_product_attention(x, x, x, mask=mask), x, x)

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert get_ffi_targets(step, x, mask) == ["attention", "attention_grad"]


def check_masked_softmax(log, function, *arguments):
    step = jax.jit(lambda x, where, g: run_vjp(lambda x: function(x, where), x, g))
    result, gradient = step(*arguments)
    assert_values(result, reference.get_softmax(log)(SMALL_X, where=SMALL_WHERE), log)
    expected = reference.compute_x_gradient(log, SMALL_X, SMALL_COTANGENT, where=SMALL_WHERE)
    assert_gradient(gradient, expected)
    return step.lower(*arguments).compile().as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(
    ("spec", "mask_spec"), [(P("a", "b"), P("a")), (P("a"), P()), (P("a", None, "b"), P())]
)
def test_jit(log, axis_type, is_batched, spec, mask_spec):
    mesh, function = make_mesh(axis_type), make_mask_positional(get_softmax(log))
    with jax.set_mesh(mesh):
        # vmap requires the same sharding of all arguments on the mapped axis.
        specs = spec, P("a") if is_batched else mask_spec, spec
        arguments = shard_arrays(mesh, SMALL_INPUTS, specs)
        function = jax.vmap(function) if is_batched else function
        assert "all-gather" not in check_masked_softmax(log, function, *arguments)


@pytest.mark.parametrize("mode", ["auto", "explicit", "explicit softmax axis", "shard_map"])
def test_options_and_their_gradients(log, mode):
    mesh = make_mesh(AxisType.Explicit if "explicit" in mode else AxisType.Auto)
    bias, sink = make_normal((4, 12), seed=2), make_normal((1, 4, 1))
    operands = {"scale": np.float32(0.7), "bias": bias, "sink": sink}
    options = {"local_window_size": 5, "lengths": 8, "fully_masked": "uniform"}

    def function(x, where, operands):
        return get_softmax(log)(x, where=where, **operands, **options)

    if mode == "shard_map":
        function = map_batch_shards(function, mesh, (P("a"), P("a"), P()))
    spec = P("a", None, "b") if "axis" in mode else P("a")
    with jax.set_mesh(mesh):
        step = jax.jit(lambda x, where, g: run_vjp(lambda s: function(x, where, s), operands, g))
        result, gradients = step(*shard_arrays(mesh, SMALL_INPUTS, (spec, P("a"), spec)))
    all_options = options | operands | {"where": SMALL_WHERE}
    assert_values(result, reference.get_softmax(log)(SMALL_X, **all_options), log)
    expected = reference.compute_gradients(log, SMALL_X, SMALL_COTANGENT, **all_options)
    for name, array in operands.items():
        assert_gradient(gradients[name], sum_to_shape(array.shape, expected[name]))


def test_sharded_mask_with_replicated_logits(log):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        arguments = shard_arrays(mesh, SMALL_INPUTS, (P(), P("a"), P("a")))
        check_masked_softmax(log, make_mask_positional(get_softmax(log)), *arguments)


@pytest.mark.parametrize("manual_axes", [{"a", "b"}, {"a"}])
def test_shard_map(log, manual_axes):
    mesh = make_mesh(AxisType.Auto)
    softmax = make_mask_positional(get_softmax(log))
    function = map_batch_shards(softmax, mesh, axis_names=manual_axes)
    arguments = shard_array(mesh, SMALL_INPUTS, P("a"))
    assert "all-gather" not in check_masked_softmax(log, function, *arguments)


def test_varying_mask_with_invariant_logits(log):
    mesh = make_mesh(AxisType.Auto)
    x = SMALL_X[:1]
    function = map_batch_shards(make_mask_positional(get_softmax(log)), mesh, (P(), P("a")))
    _, gradient = run_vjp(lambda x: function(x, SMALL_WHERE[:2]), x, SMALL_COTANGENT[:2])
    expected = reference.compute_x_gradient(log, x, SMALL_COTANGENT[:2], where=SMALL_WHERE[:2])
    assert_gradient(gradient, expected.sum(0, keepdims=True))


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(("manual_axes", "calls"), [({"a", "b"}, 2), ({"a"}, 0)])
def test_kernels_run_inside_a_fully_manual_shard_map(manual_axes, calls):
    mesh = make_mesh(AxisType.Auto)
    function = map_batch_shards(jaxsoftmax.softmax, mesh, axis_names=manual_axes)
    x = jax.ShapeDtypeStruct((512, 50257), np.float32)
    assert len(get_ffi_targets(lambda x: run_vjp(function, x, x), x)) == calls


@pytest.mark.gpu
def test_kernel_results_inside_shard_map(log):
    mesh = jax.make_mesh((1,), ("a",), (AxisType.Auto,))
    function = map_batch_shards(make_mask_positional(KernelVariant("cuda").jit_softmax(log)), mesh)
    check_masked_softmax(log, function, SMALL_X, SMALL_WHERE, SMALL_COTANGENT)


def test_large_loss_with_classes_on_a_mesh_axis_of_size_one():
    logits, labels = make_normal((64, 1024)), make_labels((64,), 1024)
    with jax.set_mesh(jax.make_mesh((1,), ("b",), devices=jax.devices("cpu")[:1])):
        losses = cross_entropy(jax.device_put(logits, P(None, "b")), labels)
    assert_values(losses, reference.cross_entropy(logits, labels)[0], log=True)


@pytest.mark.parametrize("device_count", [1, 4])
def test_shards_that_are_large_enough_for_the_speculative_form(device_count):
    """Only one shard has a dominated row, and only another one an infinite logit."""
    logits, labels = make_normal((128, 1024)), make_labels((128,), 1024)
    logits[0, 0], logits[-1, 0] = 30, -np.inf

    def run_ops(logits, labels):
        loss, statistics = cross_entropy(logits, labels, return_statistics=True)
        return loss, *statistics, jaxsoftmax.logsumexp(logits, -1), jaxsoftmax.log_softmax(logits)

    arrays = jax.device_put((logits, labels), jax.devices("cpu")[0])
    expected = jax.jit(run_ops)(*arrays)
    devices = jax.devices("cpu")[:device_count]
    with jax.set_mesh(jax.make_mesh((device_count,), ("a",), devices=devices)):
        arrays = jax.device_put((logits, labels), P("a"))
        for function in (run_ops, jax.shard_map(run_ops, out_specs=P("a"))):
            for actual, each in zip(jax.jit(function)(*arrays), expected, strict=True):
                np.testing.assert_allclose(actual, each, rtol=1e-5)
