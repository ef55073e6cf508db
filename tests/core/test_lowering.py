"""The programs that result from lowering the operators for CUDA, which needs no GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_values
from tests.helpers.devices import has_gpu
from tests.helpers.inputs import make_normal
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.lowering import find_ffi_lines, get_ffi_targets, lower_for_cuda
from tests.helpers.operators import cross_entropy, get_softmax
from tests.helpers.transformations import run_vjp

pytestmark = pytest.mark.usefixtures("extension")

LARGE = jax.ShapeDtypeStruct((512, 50257), jnp.bfloat16)


def make_loss(function):
    return lambda *arguments: jnp.sum(function(*arguments).astype(np.float32) ** 2)


@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_one_call_forward_and_two_under_grad(log, implementation):
    function = KernelVariant(implementation).jit_softmax(log)
    name = get_softmax(log).__name__
    assert get_ffi_targets(function, LARGE) == [name]
    assert sorted(get_ffi_targets(jax.grad(make_loss(function)), LARGE)) == [name, f"{name}_grad"]


@pytest.mark.parametrize(
    ("shape", "dtype", "calls"),
    [
        ((256, 1000), "float32", []),
        ((4096, 1000), "float32", ["softmax_grad"]),
        ((16384, 1000), "float32", ["softmax", "softmax_grad"]),
        ((16384, 197), "bfloat16", ["softmax", "softmax_grad"]),
        ((1, 32000), "float32", ["softmax", "softmax_grad"]),
        ((0, 32000), "float32", []),
    ],
)
def test_default_dispatch_by_size(shape, dtype, calls):
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    assert sorted(get_ffi_targets(jax.grad(make_loss(jaxsoftmax.softmax)), x)) == calls


@pytest.mark.parametrize(
    ("shape", "dtype", "calls"),
    [
        ((1024, 362), "float32", 0),
        ((8192, 512), "float32", 2),
        ((8192, 512), "bfloat16", 2),
        ((2**22, 8), "bfloat16", 0),
        ((2**22, 32), "bfloat16", 1),
        ((2**22, 49), "bfloat16", 2),
    ],
)
def test_default_dispatch_with_options(shape, dtype, calls):
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    function = KernelVariant(None).jit_softmax(False, is_causal=True)
    assert len(get_ffi_targets(jax.grad(make_loss(function)), x)) == calls


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "calls"),
    [
        ((2, 21, 64), "float32", {}, ["softmax", "softmax_grad"]),
        ((2, 2, 64), "float32", {}, []),
        ((1, 2**15, 48), "float32", {}, ["softmax"]),
        ((8, 21, 65536), "bfloat16", {}, ["softmax", "softmax_grad"]),
        ((64, 2, 65536), "bfloat16", {}, ["softmax", "softmax_grad"]),
        ((64, 2, 65536), "bfloat16", {"scale": 0.5}, []),
        ((1, 2**20, 64), "float32", {}, ["softmax"]),
        ((1, 2**20, 64), "bfloat16", {}, ["softmax", "softmax_grad"]),
    ],
)
def test_default_dispatch_on_an_inner_axis(shape, dtype, options, calls):
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    function = KernelVariant(None).jit_softmax(False, axis=1, **options)
    assert sorted(get_ffi_targets(jax.grad(make_loss(function)), x)) == calls


def test_all_options_and_gradients_take_two_calls_with_unexpanded_operands():
    def function(inputs, where, lengths):
        return jaxsoftmax.softmax(**inputs, where=where, lengths=lengths, softcap=9, is_causal=True)

    shapes = {"x": (4, 8, 512, 512), "scale": (), "bias": (8, 512, 512), "sink": (1, 8, 1, 1)}
    inputs = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    where, lengths = np.ones((4, 1, 1, 512), bool), np.ones((4, 1, 1, 1), np.int32)
    text = lower_for_cuda(jax.grad(make_loss(function)), inputs, where, lengths)
    calls = find_ffi_lines(text)
    assert len(calls) == 2
    for operand in ("4x1x1x512xi1", "4x1x1x1xi32", "1x1x1x1xf32", "1x8x512x512xf32", "1x8x1x1xf32"):
        assert all(f"tensor<{operand}>" in call for call in calls)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_loss_takes_two_calls_and_only_per_row_temporaries(axis):
    x = jax.ShapeDtypeStruct((8192, 8200), jnp.bfloat16)
    labels = jax.ShapeDtypeStruct((x.shape[1 - axis],), np.int32)
    options = {"axis": axis, "label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30}
    options["implementation"] = "cuda"
    step = jax.value_and_grad(lambda x, labels: cross_entropy(x, labels, **options).mean())
    assert get_ffi_targets(step, x, labels) == ["row_statistics", "row_statistics_grad"]
    assert get_ffi_targets(jaxsoftmax.logsumexp, x) == ["row_statistics"]
    if has_gpu():
        memory = jax.jit(step).lower(x, labels).compile().memory_analysis()
        assert memory.temp_size_in_bytes < x.size // 8


@pytest.mark.parametrize(
    ("shape", "calls"),
    [
        ((16, 1000), ["row_statistics"]),
        ((2048, 1000), []),
        ((2**20, 10), []),
        ((2**17, 197), ["row_statistics", "row_statistics_grad"]),
        ((64, 50257), ["row_statistics", "row_statistics_grad"]),
        ((64, 1000, 512), ["row_statistics"]),
    ],
)
def test_default_dispatch_of_logsumexp(shape, calls):
    step = jax.grad(lambda x: jaxsoftmax.logsumexp(x, 1).sum())
    assert get_ffi_targets(step, jax.ShapeDtypeStruct(shape, jnp.bfloat16)) == calls


def test_xla_emits_no_call(log):
    assert get_ffi_targets(jax.grad(make_loss(KernelVariant("xla").jit_softmax(log))), LARGE) == []


def test_nested_vmap_has_no_loop_and_no_expanded_mask(log):
    def function(x, where):
        return KernelVariant("cuda").jit_softmax(log)(x, where=where)

    batched = jax.vmap(jax.vmap(function, (0, None)))
    x, where = np.zeros((2, 3, 5, 7), np.float32), np.ones((2, 5, 7), bool)
    text = lower_for_cuda(jax.grad(make_loss(batched)), x, where)
    calls = find_ffi_lines(text)
    assert len(calls) == 2
    assert all(f"tensor<{where.size}xi1>" in call for call in calls)
    assert "while" not in text
    assert "transpose " not in text


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: functools.partial(f, axis=1),
        lambda f: functools.partial(f, axis=(0, 1, 4)),
        lambda f: functools.partial(f, axis=(1, 3), where=np.ones((21, 1, 16, 1, 1), bool)),
        lambda f: functools.partial(f, axis=None),
        lambda f: jax.vmap(f, -1, -1),
        lambda f: jax.vmap(jax.vmap(functools.partial(f, axis=0), 2, 2), 1, 1),
    ],
)
def test_any_axes_take_two_calls_and_no_copy(log, transform):
    x = jax.ShapeDtypeStruct((4, 21, 8, 16, 32, 64), jnp.bfloat16)
    step = functools.partial(run_vjp, transform(KernelVariant("cuda").bind(get_softmax(log))))
    assert len(get_ffi_targets(step, x, x)) == 2
    assert "stablehlo.transpose" not in lower_for_cuda(step, x, x)
    if has_gpu():
        compiled = jax.jit(step).lower(x, x).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < x.size // 8
        assert "transpose(%" not in compiled.as_text()


@pytest.mark.parametrize(
    ("x", "axis", "reason"),
    [
        (jax.ShapeDtypeStruct((32,) * 5, np.float32), (0, 2, 4), "two groups of adjacent axes"),
        (jax.ShapeDtypeStruct((2, 2**31), np.float16), 0, "32-bit indices.* row_count=2147483648"),
        (jax.ShapeDtypeStruct(LARGE.shape, np.complex64), -1, "no kernel for complex64"),
        (jax.ShapeDtypeStruct((1,) * 16 + LARGE.shape, np.float32), -1, "up to 17 axes"),
    ],
)
def test_without_a_kernel_cuda_raises_and_the_default_falls_back(log, x, axis, reason):
    assert get_ffi_targets(KernelVariant(None).jit_softmax(log, axis=axis), x) == []
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(KernelVariant("cuda").jit_softmax(log, axis=axis), x)


def test_export_uses_xla_and_accepts_symbolic_shapes(log):
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 50257"), np.float32)
    export = jax.export.export(jax.jit(get_softmax(log)), platforms=("cuda", "cpu"))
    assert "custom_call @jaxsoftmax" not in export(LARGE).mlir_module()
    x = make_normal((3, 50257))
    assert_values(export(symbolic).call(x), reference.get_softmax(log)(x), log)


def test_export_of_the_reductions_with_a_symbolic_batch():
    def step(x, labels):
        losses, gradient = run_vjp(lambda x: cross_entropy(x, labels), x, jnp.ones(labels.shape))
        return losses, gradient, jaxsoftmax.logsumexp(x, 1)

    x, labels = make_normal((3, 50257)), np.int32([50256, -100, 7])
    types = jax.export.symbolic_args_specs((x, labels), ("rows, _", "rows"))
    exported = jax.export.export(jax.jit(step), platforms=("cuda", "cpu"))(*types)
    references = *reference.cross_entropy(x, labels), reference.logsumexp(x, 1)
    for actual, expected in zip(exported.call(x, labels), references, strict=True):
        assert_values(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 8, 197), (64, 8, 50257), (1, 1, 2**24)])
def test_compiled_program_has_no_large_temporary(log, shape):
    function = KernelVariant("cuda").jit_softmax(log, dtype=np.float32)
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    where = jax.ShapeDtypeStruct((shape[0], 1, shape[2]), bool)

    def step(x, where, cotangent):
        result, pullback = jax.vjp(lambda x: function(x, where=where), x)
        return result, pullback(cotangent)

    compiled = jax.jit(step).lower(x, where, jax.ShapeDtypeStruct(shape, np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 1024
