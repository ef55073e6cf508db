"""Where pure JAX is faster than the softmax kernels, as measured on an H100."""

import math
from collections.abc import Sequence
from typing import Any

from jaxsoftmax._core.definition import Fallback
from jaxsoftmax._ops.softmax.kernel_selection import SoftmaxKernelCall
from jaxsoftmax._ops.softmax.params import SoftmaxParams
from jaxsoftmax._ops.softmax.strided_tile import StridedTile, get_fragment_utilization
from jaxsoftmax._rowwise.kernel_call import XLA_MAX_FUSED_COLUMNS, KernelCall, check_min_size
from jaxsoftmax._rowwise.launch_config import LaunchConfig, LoadPath
from jaxsoftmax._rowwise.layout import CanonicalDims, has_contiguous_rows
from jaxsoftmax._rowwise.params import Operands


def check_xla_is_faster(
    params: SoftmaxParams, operands: Operands, arrays: Sequence[Any], selected: SoftmaxKernelCall
) -> Fallback | None:
    call, element_size, is_backward = selected.call, arrays[0].dtype.itemsize, len(arrays) > 1
    if params.is_log and params.shards.size > 1 and is_backward and not params.saves_logits:
        return Fallback("XLA is faster at this gradient over a sharded axis")
    if selected.tile:
        megabytes = _get_strided_min_megabytes(
            params, operands, call.config, selected.tile, element_size, is_backward
        )
    elif call.load_path == LoadPath.REGISTER and not has_contiguous_rows(
        CanonicalDims(*call.shape[::-1])
    ):
        megabytes = math.inf if call.column_count <= (4 if call.config.has_options else 2) else 0
    else:
        megabytes = _get_contiguous_min_megabytes(params, operands, call, element_size, is_backward)
    return check_min_size(arrays[0], call, megabytes)


def _get_contiguous_min_megabytes(
    params: SoftmaxParams,
    operands: Operands,
    call: KernelCall,
    element_size: int,
    is_backward: bool,
) -> float:
    """XLA fuses short rows into one kernel with a lower launch latency than ours.

    That advantage lasts while the array fits the L2 cache, unless XLA vectorizes the row length
    badly or has more to compute.
    """
    column_count, has_options, has_sink = (
        call.column_count,
        call.config.has_options,
        operands.sink is not None,
    )
    is_vectorized = element_size > 2 or (column_count % 8 == 0 and column_count <= 4096)
    # Whether accuracy requires a sum that jax.nn omits.
    is_renormalized = is_backward and element_size == 2 and not params.saves_logits
    has_two_sums = not is_backward if params.is_log else is_renormalized
    if not has_options:
        max_xla_row_bytes = 8 if column_count != 3 else 0
    else:
        max_xla_row_bytes = (
            16 if has_sink or not is_vectorized or (is_backward and has_two_sums) else 64
        )
    if column_count * element_size <= max_xla_row_bytes:
        return math.inf

    is_capped_log = params.is_log and params.softcap is not None
    # XLA launches several kernels for each of these.
    if (
        column_count > XLA_MAX_FUSED_COLUMNS
        or ((has_sink or is_capped_log) and column_count > 32 and not is_backward)
        or (element_size == 2 and column_count >= 1024 and is_backward and not has_options)
    ):
        return 0
    if element_size == 8 and column_count > 16 and params.softcap is None:
        return 0.25
    if not is_vectorized:
        return 4
    if has_options:
        return 8
    if has_two_sums:
        return 4 if is_backward or column_count > 32 else 16
    return 8 if is_backward else 32


def _get_strided_min_megabytes(
    params: SoftmaxParams,
    operands: Operands,
    config: LaunchConfig,
    tile: StridedTile,
    element_size: int,
    is_backward: bool,
) -> float:
    is_16_bit, utilization = element_size == 2, get_fragment_utilization(tile.problem, tile.sizes)
    if is_16_bit and utilization < 0.6 and (config.has_options or not is_backward):
        return math.inf
    # The backward pass of these options starts from the logits. XLA shares their sums with the
    # forward pass, so both passes take the same path.
    recomputes = operands.sink is not None or (params.softcap, params.min_logit) != (None, None)
    reads_twice = config.tiles_per_block > 1
    if recomputes:
        is_slower = tile.problem.column_count > XLA_MAX_FUSED_COLUMNS
    elif config.has_options:
        is_slower = reads_twice and (is_backward or tile.overlap > 0)
    else:
        # XLA reads twice too, at full bandwidth unless batch_inner is short.
        is_slower = reads_twice or (params.is_log and tile.overlap > 0 and config.split_count > 2)
        is_slower &= is_backward and not is_16_bit and tile.sizes.batch_inner >= 64
    if is_slower:
        return math.inf
    if tile.overlap and not is_16_bit:
        return 32
    if recomputes:
        return 16
    if is_backward:
        return 8
    return 4 if config.has_options or tile.overlap else 1
