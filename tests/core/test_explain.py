"""`explain` lists each pass that would run, with its kernel or its fallback reason."""

import jax
import numpy as np
import pytest

import jaxsoftmax
from jaxsoftmax import explain
from tests.helpers.lowering import get_ffi_targets

LARGE = jax.ShapeDtypeStruct((512, 50257), np.float32)
SMALL = np.zeros((4, 8), np.float32)


def test_lists_live_passes_in_order():
    def compute_loss(x):
        jaxsoftmax.softmax(x[:1])
        x = jaxsoftmax.softmax(jaxsoftmax.softmax(x))
        x, _ = jax.lax.scan(lambda x, _: (jaxsoftmax.log_softmax(x), None), x, length=2)
        return x[0, 0]

    steps = explain(jax.value_and_grad(compute_loss), SMALL)
    ops = ["softmax", "softmax", "log_softmax"]
    assert [step.op for step in steps] == ops + ops[::-1]
    assert [step.direction for step in steps] == ["forward"] * 3 + ["backward"] * 3
    assert {(step.shape, step.dtype) for step in steps} == {((4, 8), "float32")}


def test_other_arguments_are_static_and_the_result_prints():
    options = {"dtype": SMALL.dtype, "implementation": "xla"}
    steps = explain(jaxsoftmax.softmax, SMALL, np.int64(-1), **options)
    assert str(steps) == "softmax forward float32[4, 8]: no kernel: implementation is 'xla'"
    assert str(explain(lambda x: x, SMALL)) == "no jaxsoftmax ops"


@pytest.mark.parametrize(("axis_type", "row_count"), [("Explicit", 128), ("Auto", 512)])
def test_reports_the_shard_shape_on_an_explicit_mesh(axis_type, row_count):
    types = (getattr(jax.sharding.AxisType, axis_type),)
    mesh = jax.make_mesh((4,), ("a",), types, devices=jax.devices("cpu"))
    x = LARGE.update(sharding=jax.NamedSharding(mesh, jax.P("a")))
    (step,) = explain(jaxsoftmax.logsumexp, x, 1)
    assert (step.op, step.shape) == ("logsumexp", (row_count, 50257))


def test_does_not_affect_later_lowerings():
    function = jax.jit(lambda x: jaxsoftmax.softmax(x + 1))
    assert len(explain(function, SMALL)) == len(explain(function, SMALL)) == 1
    np.testing.assert_allclose(function(SMALL), 1 / 8, rtol=1e-6)


def test_eager_call_inside_the_function_is_unaffected():
    def function(x):
        with jax.ensure_compile_time_eval():
            constant = float(jaxsoftmax.softmax(np.zeros(5, np.float32))[0])
        assert constant == pytest.approx(0.2)
        return jaxsoftmax.softmax(x * constant)

    assert len(explain(function, SMALL)) == 1


def test_reports_the_fallback_on_cpu():
    x = jax.device_put(SMALL, jax.devices("cpu")[0])
    (step,) = explain(jaxsoftmax.softmax, x, implementation="cuda")
    assert (step.kernel, step.reason) == (None, "the platform is not CUDA")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (LARGE, {}, "CUDA kernel, basic"),
        (SMALL, {"is_causal": True, "implementation": "cuda"}, "CUDA kernel, general register"),
        (SMALL, {}, "XLA is faster"),
        (LARGE, {"axis": 0}, "CUDA kernel, basic strided"),
    ],
)
def test_agrees_with_the_program_on_a_gpu(x, options, expected):
    (step,) = explain(jaxsoftmax.softmax, x, **options)
    assert expected in str(step)
    assert len(get_ffi_targets(lambda x: jaxsoftmax.softmax(x, **options), x)) == bool(step.kernel)
