"""Chooses between the fused kernels and materialized weights, and how the gradients are split."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsoftmax._core.definition import Fallback
from jaxsoftmax._core.device import RESERVED_SHARED_BYTES, Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import ceil_div
from jaxsoftmax._ops.attention.params import AttentionParams

_MIN_QUERY_COUNT = 16  # The rows of one matrix instruction.
_MAX_DECODE_QUERY_COUNT = 16
_MIN_SPLIT_KEYS = 256
_MIN_SPLIT_CACHE_BYTES = 2**22  # Reading less takes no longer than launching the merge.
# The 16-bit kernels' softcap has an absolute error of 3e-7 times the cap.
_MAX_16_BIT_SOFTCAP = 512


class Problem(NamedTuple):
    batch_shape: tuple[int, ...]
    query_count: int
    key_count: int
    key_head_count: int
    group_size: int
    head_dim: int
    value_head_dim: int

    @classmethod
    def from_arrays(cls, arrays: Any) -> "Problem":
        *batch, queries, key_heads, group_size, head_dim = arrays.query.shape
        keys, _, value_head_dim = arrays.value.shape[-3:]
        return cls(tuple(batch), queries, keys, key_heads, group_size, head_dim, value_head_dim)

    @property
    def head_count(self) -> int:
        return self.key_head_count * self.group_size

    @property
    def flat_logit_shape(self) -> tuple[int, ...]:
        """The kernels index an outer and an inner batch dimension."""
        outer, inner = math.prod(self.batch_shape[:-1]), math.prod(self.batch_shape[-1:])
        return outer, inner, self.head_count, self.query_count, self.key_count


def get_arithmetic(params: AttentionParams) -> Any:
    name = params.logit_dtype.name
    if name == "float32":
        is_exact = jax.lax.Precision.HIGHEST in jax.tree.leaves(params.precision)
        name = "tf32x3" if is_exact else "tf32"
    return get_extension().attention.Arithmetic[name]


def choose_kernel_family(params: AttentionParams, device: Device) -> str:
    """Returns the name of a `KernelFamily`. Newer GPUs than Hopper have no wgmma."""
    is_hopper = device.compute_capability == 90
    return "sm90" if is_hopper and params.logit_dtype.itemsize == 2 else "sm80"


def find_fallback(params: AttentionParams, device: Device, problem: Problem) -> Fallback | None:
    """The materialized path runs softmax's kernels, so `implementation="cuda"` accepts it."""
    reason = _find_unsupported_reason(params, device, problem)
    if (
        not reason
        and not params.implementation
        and not choose_key_split_count(params, device, problem)
    ):
        reason = _find_slower_reason(device, problem)
    return Fallback(f"the weights are materialized, as {reason}", False) if reason else None


def _find_unsupported_reason(params: AttentionParams, device: Device, problem: Problem) -> str:
    limits, dtype = get_extension().attention, params.logit_dtype
    head_dim = max(problem.head_dim, problem.value_head_dim)
    length = max(problem.query_count, problem.key_count)
    if dtype.name not in ("float16", "bfloat16", "float32"):
        return f"no fused kernel takes {dtype}"
    if not isinstance(params.precision, tuple):
        return f"no fused kernel implements precision {params.precision}"
    if head_dim > limits.max_head_dim:
        return f"head_dim {head_dim} exceeds {limits.max_head_dim}"
    if length > limits.max_length:
        return f"length {length} exceeds {limits.max_length}"
    if dtype != np.float32 and (params.softcap or 0) > _MAX_16_BIT_SOFTCAP:
        return f"softcap {params.softcap} exceeds {_MAX_16_BIT_SOFTCAP} in {dtype}"
    shared_bytes = limits.get_max_shared_bytes(get_arithmetic(params), head_dim)
    if shared_bytes + RESERVED_SHARED_BYTES > device.shared_memory_bytes:
        return f"head_dim {head_dim} in {dtype} needs {shared_bytes} bytes of shared memory"
    return ""


def _find_slower_reason(device: Device, problem: Problem) -> str:
    """One block visits all keys of its queries, which is slow for many keys and few queries."""
    cell_size = get_extension().attention.cell_size
    row_count = math.prod(problem.flat_logit_shape[:-1])
    if problem.query_count < _MIN_QUERY_COUNT and problem.key_count > cell_size:
        return f"a query length of {problem.query_count} would leave most of a tile unused"
    if row_count < 32 * device.sm_count and problem.key_count > 8 * cell_size:
        return f"{row_count} queries in all heads would leave most of the GPU idle"
    return ""


def choose_key_split_count(params: AttentionParams, device: Device, problem: Problem) -> int:
    """Returns how many blocks share the keys of a head in decoding, or 0 for any other call."""
    cache_count = math.prod(problem.batch_shape) * problem.key_head_count
    row_bytes = (problem.head_dim + problem.value_head_dim) * params.logit_dtype.itemsize
    is_small = cache_count * problem.key_count * row_bytes < _MIN_SPLIT_CACHE_BYTES
    if (
        params.differentiated_inputs
        or problem.query_count > _MAX_DECODE_QUERY_COUNT
        or problem.key_count <= get_extension().attention.cell_size
        or (is_small and not params.implementation)
    ):
        return 0
    # Two waves of blocks even out caches that are filled to different lengths.
    return min(
        ceil_div(8 * device.sm_count, cache_count), ceil_div(problem.key_count, _MIN_SPLIT_KEYS)
    )


def choose_query_split_count(device: Device, problem: Problem) -> int:
    """With few keys, several blocks share the queries of a key tile, and XLA adds their sums."""
    cell_size = get_extension().attention.cell_size
    block_count = math.prod(problem.batch_shape) * problem.key_head_count
    block_count *= ceil_div(problem.key_count, 2 * cell_size)
    query_cells = problem.query_count // cell_size
    max_split_count = min(query_cells, query_cells * problem.group_size // 8)
    return max(1, min(3 * device.sm_count // block_count, max_split_count))


def choose_bias_gradient_shape(
    device: Device, problem: Problem, flat_bias_shape: tuple[int, ...]
) -> list[int]:
    """Leaves enough of the broadcast dimensions unreduced to occupy the GPU. XLA sums the rest."""
    cell_size = get_extension().attention.cell_size
    units = 1, 1, 1, cell_size, cell_size
    counts = list(map(ceil_div, flat_bias_shape, units))
    for axis, limit in enumerate(map(ceil_div, problem.flat_logit_shape, units)):
        if counts[axis] == 1:
            counts[axis] = min(limit, max(1, 12 * device.sm_count // math.prod(counts)))
    sizes = zip(counts, units, problem.flat_logit_shape, strict=True)
    return [min(count * unit, size) for count, unit, size in sizes]
