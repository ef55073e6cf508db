"""Forces each kernel variant, and compares its results with the reference."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from jaxsoftmax._core import lowering
from jaxsoftmax._ops.row_statistics import stream_config
from jaxsoftmax._ops.softmax import contiguous_config, strided_config
from jaxsoftmax._rowwise import cpu_tuning, kernel_call, register_config
from jaxsoftmax._rowwise.launch_config import ReductionScope, encode_enum
from tests import reference
from tests.helpers.assertions import GRADIENT_BOUNDS, assert_gradient, assert_values
from tests.helpers.devices import has_gpu
from tests.helpers.inputs import make_normal, sum_to_shape
from tests.helpers.operators import cross_entropy, get_softmax
from tests.helpers.transformations import run_with_gradients

# With 20 KB of shared memory, a few thousand columns need several tiles.
SMALL_DEVICE = {"sm_count": 32, "shared_memory_bytes": 20 * 1024}

# name: (forced load path or reduction scope, overridden device limits)
SOFTMAX_KERNELS = {
    "default": (None, {}),
    "default-shared-memory": (None, {}),
    "default-without-clusters": (None, {"max_cluster_size": 1}),
    "register": ("register", {}),
    "register-adjacent": ("register", {"sm_count": 1}),
    "block": ("block", {}),
    "block-tiled": ("block", SMALL_DEVICE),
    "cluster": ("cluster", {}),
    "cluster-tiled": ("cluster", SMALL_DEVICE | {"max_cluster_size": 2}),
    "grid": ("grid", {}),
    "grid-tiled": ("grid", SMALL_DEVICE),
}
XLA_VARIANTS = ["xla", "xla-speculative"]
SOFTMAX_VARIANTS = [*XLA_VARIANTS, *SOFTMAX_KERNELS]
FORCED_SPLIT_COUNTS = {"unsplit": 1, "7-splits": 7, "40-splits": 40}
STREAMING_VARIANTS = [*XLA_VARIANTS, "default", *FORCED_SPLIT_COUNTS]
STATISTICS_VARIANTS = [*XLA_VARIANTS, "default", "register", *FORCED_SPLIT_COUNTS]
# name: overridden device limits. With 58 KB, a block caches at most 6 KB of its tile.
SAMPLING_DEVICES = {
    "default": {},
    "block": {"max_cluster_size": 1},
    "block-reloaded": {"max_cluster_size": 1, "shared_memory_bytes": 58 * 1024},
    "cluster-reloaded": {"shared_memory_bytes": 58 * 1024},
}
SAMPLING_VARIANTS = ["xla", *SAMPLING_DEVICES]


@dataclasses.dataclass
class KernelVariant:
    """Calls the operators with one `implementation`. A fixture may also force the kernel."""

    implementation: str | None

    def bind(self, operator, **options):
        return functools.partial(operator, implementation=self.implementation, **options)

    def jit_operator(self, operator, **options):
        # A new jit for each call, so that no launch configuration is cached between tests.
        return jax.jit(self.bind(operator, **options))

    def jit_softmax(self, log, **options):
        return self.jit_operator(get_softmax(log), **options)

    def check_softmax(self, log, x, where=None, axis=-1, dtype=None, cotangent=None, **options):
        """Checks the result and each operand's gradient. Returns the result and the x gradient."""
        result_dtype = jnp.dtype(dtype or x.dtype)
        if cotangent is None:
            cotangent = make_normal(x.shape, result_dtype, seed=1)
        function = self.bind(get_softmax(log), axis=axis, dtype=dtype)
        result, gradients = run_with_gradients(function, x, cotangent, where=where, **options)
        assert result.dtype == result_dtype
        assert_values(result, reference.get_softmax(log)(x, axis, where, **options), log)
        expected = reference.compute_gradients(log, x, cotangent, axis, where, **options)
        for name, gradient in gradients.items():
            bound = max(GRADIENT_BOUNDS[each.dtype.name] for each in (result, x, gradient))
            shape = (options | {"x": x})[name].shape
            assert_gradient(gradient, sum_to_shape(shape, expected[name]), bound)
        is_valid = reference.build_mask(x.shape, axis, where, **options)
        assert not np.asarray(gradients["x"])[~is_valid].any()
        return result, gradients["x"]

    def jit_loss(self, **options):
        return jax.jit(self.bind(cross_entropy, **options))

    def jit_logsumexp(self, **options):
        return jax.jit(self.bind(jaxsoftmax.logsumexp, **options))

    def check_loss(self, x, labels, axis=-1, where=None, **options):
        """Compares the losses and their gradient with the reference, and returns both."""
        cotangent = make_normal(labels.shape, np.promote_types(x.dtype, np.float32), seed=1)
        loss = self.jit_loss(axis=axis, **options)
        losses, gradients = run_with_gradients(loss, x, cotangent, labels=labels, where=where)
        gradient = gradients["x"]
        assert losses.dtype == cotangent.dtype
        expected, jacobian = reference.cross_entropy(x, labels, axis, where, **options)
        assert_values(losses, expected, log=True)
        assert_gradient(gradient, jacobian * np.expand_dims(cotangent, axis))
        assert not np.asarray(gradient)[jacobian == 0].any()
        return losses, gradient


@contextlib.contextmanager
def expect_ffi_calls(monkeypatch, is_expected):
    """Fails unless kernels are lowered, and `is_expected(target, attributes)` holds for each.

    Yields a function that skips the test, for a problem that the forced kernel cannot take.
    """
    calls, skip_reasons, ffi_call = [], [], jax.ffi.ffi_call

    def skip(reason):
        skip_reasons.append(reason)
        pytest.skip(reason)

    def create_recording_call(target, *arguments, **options):
        def call(*arrays, **attributes):
            if target.startswith("jaxsoftmax_") and "attention" not in target:
                calls.append((target, attributes))
            return ffi_call(target, *arguments, **options)(*arrays, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", create_recording_call)
    yield skip
    assert calls or skip_reasons, "no kernel was launched"
    assert all(is_expected(*call) for call in calls), f"the forced kernel did not run: {calls}"


def override_device(monkeypatch, needs_clusters, **limits):
    device = lowering.get_device(jax.devices()[0].client)
    if needs_clusters and device.max_cluster_size == 1:
        pytest.skip("needs a GPU with clusters")
    monkeypatch.setattr(lowering, "get_device", lambda _: device._replace(**limits))


def list_runnable_variants(names, has_kernel):
    if not has_gpu():
        return XLA_VARIANTS
    return [name for name in names if name != "xla-speculative"] if has_kernel else ["xla"]


def force_xla_variant(name, monkeypatch, **limits):
    if name == "xla-speculative":
        if has_gpu():
            pytest.skip("only a CPU has this form")
        limits |= {"MIN_SPECULATIVE_SIZE": 1, "MIN_UNDOMINATED_COLUMN_COUNT": 1}
        for limit_name, value in limits.items():
            monkeypatch.setattr(cpu_tuning, limit_name, value)
    return KernelVariant("xla")


def is_register_kernel(attributes):
    return attributes["load_path"] == encode_enum("LoadPath", "register")


def force_register_kernel(monkeypatch, is_forced, skip):
    select = kernel_call.select_register_kernel

    def select_or_skip(*arguments):
        return select(*arguments) or skip("no register kernel takes this problem")

    monkeypatch.setattr(register_config, "is_faster", lambda *_: is_forced)
    if is_forced:
        monkeypatch.setattr(kernel_call, "select_register_kernel", select_or_skip)


@contextlib.contextmanager
def force_softmax_variant(name, monkeypatch):
    if name in XLA_VARIANTS:
        yield force_xla_variant(name, monkeypatch)
        return
    forced, limits = SOFTMAX_KERNELS[name]
    override_device(monkeypatch, needs_clusters=forced == "cluster", **limits)

    def force_scope(problem, device):
        is_tile = hasattr(problem, "batch_tile_count")
        row_count = problem.batch_tile_count if is_tile else problem.row_count
        if forced == "grid" and row_count > device.sm_count:
            skip("a grid reduction needs an SM for each row")
        return ReductionScope(forced) if forced != "register" else skip("sharded rows need a tile")

    def is_expected(_, attributes):
        if is_register_kernel(attributes):
            return name == "default" or forced == "register"
        return not forced or attributes["config"]["scope"] == encode_enum("ReductionScope", forced)

    with expect_ffi_calls(monkeypatch, is_expected) as skip:
        if name != "default":
            force_register_kernel(monkeypatch, forced == "register", skip)
        for module in (contiguous_config, strided_config) if forced else ():
            monkeypatch.setattr(module, "choose_scope", force_scope)
        yield KernelVariant("cuda")


@contextlib.contextmanager
def force_statistics_variant(name, monkeypatch):
    if name in XLA_VARIANTS:
        limits = dict(MIN_FUSED_SIZE=1, MIN_VECTORIZED_AXIS_SIZE=1, MAX_UNROLLED_COLUMN_COUNT=0)
        yield force_xla_variant(name, monkeypatch, **limits)
        return
    split_count, choose_config = FORCED_SPLIT_COUNTS.get(name), stream_config.choose_config

    def force_config(sizes, element_size, *others):
        vector_count = stream_config.count_vectors(sizes, element_size)
        threads_per_row, adjacent_count = (64, 2) if split_count == 1 else (2, 64)
        return choose_config(sizes, element_size, *others)._replace(
            threads_per_row=threads_per_row,
            rows_per_block=256 // threads_per_row,
            adjacent_row_count=adjacent_count,
            split_count=split_count,
            split_length=vector_count // (split_count - 1) + 1 if split_count > 1 else vector_count,
        )

    def is_expected(target, attributes):
        if name == "register":  # Only the forward pass has a register kernel.
            return is_register_kernel(attributes) != target.endswith("_grad")
        is_forced_split = attributes["config"]["split_count"] == split_count
        return name == "default" or (is_forced_split and not is_register_kernel(attributes))

    with expect_ffi_calls(monkeypatch, is_expected) as skip:
        if name != "default":
            force_register_kernel(monkeypatch, name == "register", skip)
        if split_count:
            monkeypatch.setattr(stream_config, "choose_config", force_config)
        yield KernelVariant("cuda")


@contextlib.contextmanager
def force_sampling_variant(name, monkeypatch):
    if name == "xla":
        yield KernelVariant("xla")
        return
    override_device(monkeypatch, name.startswith("cluster"), **SAMPLING_DEVICES[name])
    with expect_ffi_calls(monkeypatch, lambda target, _: target == "jaxsoftmax_sampling"):
        yield KernelVariant("cuda")
