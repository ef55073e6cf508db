"""CUDA graphs, determinism, buffer donation, threads, memory use and 64-bit offsets."""

import concurrent.futures
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.devices import jit_as_cuda_graph
from tests.helpers.inputs import ALL_LOSS_TERMS, make_normal
from tests.helpers.kernel_variants import SOFTMAX_VARIANTS, STATISTICS_VARIANTS, KernelVariant
from tests.helpers.operators import cross_entropy
from tests.helpers.transformations import run_vjp

SOFTMAX_OPS = ["softmax", "log_softmax"]
STATISTICS_OPS = ["logsumexp", "loss"]


@dataclasses.dataclass(eq=False)
class OperatorCall:
    """One operator on a float32 matrix, with its gradient."""

    name: str
    implementation: str
    axis: int = 1

    def __call__(self, x):
        options = {"axis": self.axis, "implementation": self.implementation}
        if self.name == "loss":
            return cross_entropy(x, self._make_labels(x), **ALL_LOSS_TERMS, **options)
        return getattr(jaxsoftmax, self.name)(x, **options)

    def _make_labels(self, x):
        return np.arange(x.shape[1 - self.axis], dtype=np.int32) % x.shape[self.axis]

    def run_passes(self, x, cotangent):
        return run_vjp(self, x, cotangent)

    def make_inputs(self, shape, seed=0):
        result_shape = shape if self.name in SOFTMAX_OPS else shape[1 - self.axis]
        return make_normal(shape, seed=2 * seed), make_normal(result_shape, seed=2 * seed + 1)

    def compute_expected(self, x, cotangent):
        if self.name in SOFTMAX_OPS:
            log = self.name == "log_softmax"
            gradient = reference.compute_x_gradient(log, x, cotangent, self.axis)
            return reference.get_softmax(log)(x, self.axis), gradient
        if self.name == "loss":
            labels = self._make_labels(x)
            result, jacobian = reference.cross_entropy(x, labels, self.axis, **ALL_LOSS_TERMS)
        else:
            result, jacobian = reference.logsumexp(x, self.axis), reference.softmax(x, self.axis)
        return result, jacobian * np.expand_dims(cotangent, self.axis)

    def check_outputs(self, inputs, result, gradient):
        expected_result, expected_gradient = self.compute_expected(*inputs)
        assert_values(result, expected_result, log=self.name != "softmax")
        assert_gradient(gradient, expected_gradient)


@pytest.fixture
def call(name, softmax_variant, statistics_variant):
    variant = softmax_variant if name in SOFTMAX_OPS else statistics_variant
    return OperatorCall(name, variant.implementation)


# The fixture that an operator does not use is set to "xla", which patches nothing.
parametrize_all_variants = pytest.mark.parametrize(
    ("name", "softmax_variant", "statistics_variant"),
    [(name, each, "xla") for name in SOFTMAX_OPS for each in SOFTMAX_VARIANTS]
    + [(name, "xla", each) for name in STATISTICS_OPS for each in STATISTICS_VARIANTS],
    indirect=["softmax_variant", "statistics_variant"],
)


@parametrize_all_variants
def test_replay_as_a_cuda_graph(call):
    # With XLA kernels before and after it, a launch outside the graph would execute out of order.
    def run_negated(x, cotangent):
        return jax.tree.map(jnp.negative, call.run_passes(-x, -cotangent))

    step = jit_as_cuda_graph(run_negated)
    for seed in range(4):
        inputs = call.make_inputs((4, 3000), seed)
        outputs = step(*map(np.negative, inputs))
        call.check_outputs(inputs, *map(np.negative, jax.device_get(outputs)))


@parametrize_all_variants
def test_results_are_bitwise_deterministic(call):
    inputs, step = call.make_inputs((24, 40_001)), jax.jit(call.run_passes)
    first = step(*inputs)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, step(*inputs), first)


def test_strided_results_are_bitwise_deterministic(softmax_variant):
    x, cotangent = make_normal((9001, 50)), make_normal((9001, 50), seed=1)
    softmax = softmax_variant.jit_softmax(False, axis=0)
    step = jax.jit(lambda x, cotangent: run_vjp(softmax, x, cotangent))
    first = step(x, cotangent)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, step(x, cotangent), first)


@parametrize_all_variants
def test_donated_logits_and_cotangent(call):
    inputs = call.make_inputs((7, 9001))
    donated = [jnp.array(each) for each in inputs]
    outputs = jax.jit(call.run_passes, donate_argnums=(0, 1))(*donated)
    assert all(each.is_deleted() for each in donated)
    call.check_outputs(inputs, *outputs)


def test_donated_logits_without_a_gradient(softmax_variant, log):
    x = make_normal((7, 9001))
    donated = jnp.array(x)
    result = jax.jit(softmax_variant.jit_softmax(log), donate_argnums=0)(donated)
    assert donated.is_deleted()
    assert_values(result, reference.get_softmax(log)(x), log)


@pytest.mark.parametrize("name", SOFTMAX_OPS + STATISTICS_OPS)
def test_live_inputs_are_not_overwritten(variant, name):
    call = OperatorCall(name, variant.implementation)

    @jax.jit
    def step(*negated):
        inputs = jax.lax.optimization_barrier([-each for each in negated])
        # The barrier keeps the inputs live until both passes have finished.
        return jax.lax.optimization_barrier((inputs, call.run_passes(*inputs)))

    inputs = call.make_inputs((7, 9001))
    temporaries, outputs = step(*map(np.negative, inputs))
    call.check_outputs(inputs, *outputs)
    arguments = [jnp.array(each) for each in inputs]
    call.check_outputs(inputs, *call.run_passes(*arguments))
    for live_inputs in (temporaries, arguments):
        jax.tree.map(np.testing.assert_array_equal, tuple(live_inputs), inputs)


def test_calls_from_several_threads(variant):
    grid_shape = (2, 400_001)
    layouts = [((300, 129), 1), ((40, 9001), 1), (grid_shape, 1), ((3001, 50), 0)]
    jobs = [
        (OperatorCall(name, variant.implementation, axis), shape)
        for name in SOFTMAX_OPS + STATISTICS_OPS
        for shape, axis in layouts
    ]
    if variant.implementation == "cuda":
        # A cooperative launch occupies all SMs, so two concurrent ones could deadlock.
        (step,) = jaxsoftmax.explain(OperatorCall("softmax", "cuda"), make_normal(grid_shape))
        assert "grid" in step.kernel
    all_compiled = threading.Barrier(len(jobs))

    def run_job(seed):
        call, shape = jobs[seed]
        step, inputs = jax.jit(call.run_passes), call.make_inputs(shape, seed)
        try:
            arrays = jax.device_put(inputs)
            first = step(*arrays)
        finally:
            all_compiled.wait()
        for repeated in [step(*arrays) for _ in range(10)]:
            jax.tree.map(np.testing.assert_array_equal, repeated, first)
        call.check_outputs(inputs, *first)

    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(run_job, range(len(jobs))))


@pytest.mark.parametrize("name", SOFTMAX_OPS + STATISTICS_OPS)
def test_memory_is_linear_in_the_array_size(variant, name):
    call = OperatorCall(name, variant.implementation)
    # On a GPU, XLA's fusion decisions in the fallback depend on the array size.
    device = jax.devices("gpu" if call.implementation == "cuda" else "cpu")[0]

    def get_total_bytes(shape):
        inputs = jax.device_put(call.make_inputs(shape), device)
        memory = jax.jit(call.run_passes).lower(*inputs).compile().memory_analysis()
        assert memory.argument_size_in_bytes >= inputs[0].nbytes
        io_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return io_bytes + memory.temp_size_in_bytes

    # The 1% margin is for the scratch memory of rows that are split across blocks.
    limit = 10.1 * get_total_bytes((64, 5000))
    assert get_total_bytes((640, 5000)) <= limit
    assert get_total_bytes((64, 50_000)) <= limit


@pytest.mark.gpu
def test_offsets_exceed_32_bits():
    # One test, so that parallel workers do not each allocate these arrays.
    for log in (False, True):
        check_last_elements(log, (2**22 + 3, 512), "float16")
        check_last_elements(log, (1, 2**31 + 77), "bfloat16")
        check_last_elements(log, (128, 2**24 + 3), "bfloat16", axis=0)
    check_last_elements(False, (2**16 + 3, 2**15), "float16")
    check_last_elements(False, (2**24 + 3, 128), "bfloat16", axis=0, lengths=2**30)
    check_last_loss((2**14 + 1, 2**17), axis=1)
    check_last_loss((2**17, 2**14 + 1), axis=0)
    check_last_logsumexp("cuda", (2**14 + 1, 2**17))
    # No kernel supports 2**31 columns, so implementation=None must fall back.
    check_last_logsumexp(None, (1, 2**31 + 77))


def check_last_elements(log, shape, dtype, axis=1, **options):
    tail = make_normal((1, 100) if axis else (100, 1), dtype)
    function = KernelVariant("cuda").jit_softmax(log, axis=axis, **options)
    x, cotangent = pad_start(tail, shape, -np.inf), pad_start(tail, shape, 0)
    result, gradient = jax.jit(lambda x, g: run_vjp(function, x, g))(x, cotangent)
    assert_values(slice_tail(result, tail.shape), reference.get_softmax(log)(tail, axis), log)
    expected = reference.compute_x_gradient(log, tail, tail, axis)
    assert_gradient(slice_tail(gradient, tail.shape), expected)


def check_last_logsumexp(implementation, shape):
    tail = make_normal((1, 100), "bfloat16")
    function = KernelVariant(implementation).jit_logsumexp(axis=1)
    step = jax.jit(lambda x: run_vjp(function, x, jnp.ones(shape[0], x.dtype)))
    result, gradient = step(pad_start(tail, shape, -np.inf))
    assert_values(slice_tail(result, (1,)), reference.logsumexp(tail, 1))
    assert_gradient(slice_tail(gradient, tail.shape), reference.softmax(tail))


def check_last_loss(shape, axis):
    @jax.jit
    def step(labels):
        x = jnp.zeros(shape, jnp.bfloat16).at[-1, -1].set(12)
        loss = KernelVariant("cuda").jit_loss(labels=labels, axis=axis)
        losses, gradient = run_vjp(loss, x, jnp.ones(labels.shape))
        return losses[-1], gradient[-1, -1]

    loss, gradient = step(np.full(shape[1 - axis], shape[axis] - 1))
    expected = np.log1p((shape[axis] - 1) * np.exp(-12))
    assert_values(loss, expected)
    assert_values(gradient, np.expm1(-expected))


def pad_start(tail, shape, fill_value):
    padding = [(size - tail_size, 0) for size, tail_size in zip(shape, tail.shape, strict=True)]
    return jax.jit(lambda tail: jnp.pad(tail, padding, constant_values=fill_value))(tail)


def slice_tail(array, shape):
    return jax.lax.slice(array, np.subtract(array.shape, shape), array.shape)


@pytest.mark.gpu
def test_cpu_array_in_a_gpu_process():
    cpu = jax.devices("cpu")[0]
    x = make_normal((64, 50257))
    result = jaxsoftmax.softmax(jax.device_put(x, cpu))
    assert result.devices() == {cpu}
    assert_values(result, reference.softmax(x))
