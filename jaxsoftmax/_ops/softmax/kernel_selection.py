"""Selects the load path and the launch configuration of a softmax pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.definition import Fallback
from jaxsoftmax._core.device import Device
from jaxsoftmax._core.validation import INT32_MAX
from jaxsoftmax._ops.softmax import contiguous_config, strided_operands
from jaxsoftmax._ops.softmax.params import SoftmaxParams
from jaxsoftmax._ops.softmax.strided_tile import StridedTile
from jaxsoftmax._rowwise import kernel_call
from jaxsoftmax._rowwise.indexing import schedule_rows
from jaxsoftmax._rowwise.kernel_call import KernelCall
from jaxsoftmax._rowwise.launch_config import LoadPath, ReductionScope, RowProblem, get_constants
from jaxsoftmax._rowwise.layout import get_canonical_sizes, has_contiguous_rows
from jaxsoftmax._rowwise.params import Operands


class SoftmaxKernelCall(NamedTuple):
    target: str
    call: KernelCall
    output_dtype: np.dtype
    gradient_names: tuple[str, ...]  # Of the operands whose gradient needs a buffer of its own.
    tile: StridedTile | None = None
    tile_attribute: tuple[int, ...] = ()

    @property
    def scale_partial_count(self) -> int:
        """The partial sums that the kernel writes for each row of the scale's gradient."""
        config = self.call.config
        if self.call.load_path != LoadPath.CONTIGUOUS:
            return config.split_count * config.threads_per_row
        if config.scope == ReductionScope.WARP:
            return 1
        return config.split_count * config.thread_count // get_constants().warp_size

    @property
    def workspace_state_count(self) -> int:
        if self.tile is None:
            return math.prod(self.call.shape[:-1]) * self.call.config.split_count
        return (
            self.tile.batch_tile_count * self.call.config.split_count * self.tile.reduced_row_count
        )


def check_support(
    params: SoftmaxParams, operands: Operands, shape: tuple[int, ...]
) -> Fallback | None:
    if fallback := kernel_call.check_kernel_support(params, shape):
        return fallback
    counts = {}
    is_strided = _is_strided(params, operands, shape)
    if is_strided or _has_options(params, operands):
        counts["row_count"] = params.count_rows(shape)
    if is_strided or operands.lengths is not None:
        counts["column_count"] = params.count_columns(shape)
    if is_strided:
        counts |= {f"{name}.size": each.size for name, each in get_present_fields(operands).items()}
    return kernel_call.check_index_limit(INT32_MAX, **counts)


def select_kernel_call(
    params: SoftmaxParams, operands: Operands, arrays: Sequence[Any], device: Device
) -> SoftmaxKernelCall:
    """`arrays` are the logits, or the saved array and the cotangent."""
    shape, is_backward = arrays[0].shape, len(arrays) > 1
    target, output_dtype = params.op, params.result_dtype
    gradient_names: tuple[str, ...] = ()
    if is_backward:
        # The result of log_softmax serves as logits: they differ by a constant in each row.
        target += "_grad_from_logits" if params.saves_logits and not params.is_log else "_grad"
        output_dtype = params.logit_dtype
        # Without a transform before it, the bias has the gradient of the logits.
        aliases = (
            ("logits", "bias") if operands.scale is None and not params.softcap else ("logits",)
        )
        gradient_names = tuple(name for name in params.differentiated_inputs if name not in aliases)
    problem = RowProblem(
        params.count_rows(shape),
        params.count_columns(shape),
        input_sizes=tuple(array.dtype.itemsize for array in arrays),
        output_size=output_dtype.itemsize,
        has_options=_has_options(params, operands),
    )
    if params.shards.size == 1 and (
        call := kernel_call.select_register_kernel(params, operands, shape, problem, device)
    ):
        return SoftmaxKernelCall(target, call, output_dtype, gradient_names)
    if not _is_strided(params, operands, shape):
        call = _build_contiguous_call(params, operands, arrays[0], problem, device)
        return SoftmaxKernelCall(target, call, output_dtype, gradient_names)

    # The basic strided kernel takes a mask.
    problem = problem._replace(
        has_options=_has_options(params, operands._replace(mask=None)),
        extra_size=problem.output_size * ("bias" in gradient_names),
    )
    config, tile, attribute = strided_operands.choose_config(
        params, operands, shape, problem, device
    )
    call = kernel_call.build_layout_call(LoadPath.STRIDED, config, params, operands, shape)
    return SoftmaxKernelCall(target, call, output_dtype, gradient_names, tile, attribute)


def _has_options(params: SoftmaxParams, operands: Operands) -> bool:
    scalars = params.softcap, params.min_logit, params.window
    return bool(get_present_fields(operands)) or scalars != (None,) * 3 or params.shards.size > 1


def _is_strided(params: SoftmaxParams, operands: Operands, shape: tuple[int, ...]) -> bool:
    """False if the rows are contiguous in the logits and in every operand."""
    sizes, column_count = get_canonical_sizes(shape, params.axes), params.count_columns(shape)
    counts = {params.count_columns(each.shape) for each in get_present_fields(operands).values()}
    return column_count > 1 and not (has_contiguous_rows(sizes) and counts <= {1, column_count})


def _build_contiguous_call(
    params: SoftmaxParams, operands: Operands, array: Any, problem: RowProblem, device: Device
) -> KernelCall:
    def flatten_columns(array: Any) -> jax.ShapeDtypeStruct:
        batch_shape = (size for axis, size in enumerate(array.shape) if axis not in params.axes)
        return jax.ShapeDtypeStruct((*batch_shape, params.count_columns(array.shape)), array.dtype)

    bias_size = 0 if operands.bias is None else operands.bias.dtype.itemsize
    has_transforms = (params.softcap, params.min_logit) != (None, None)
    extra_size = problem.element_sizes.get_contiguous_extra_size(bias_size, has_transforms)
    problem = problem._replace(extra_size=extra_size)
    config = contiguous_config.choose_config(problem, device)
    array, operands = jax.tree.map(flatten_columns, (array, operands))
    return KernelCall(
        LoadPath.CONTIGUOUS,
        config,
        array.shape,
        problem.column_count,
        {name: each.shape for name, each in get_present_fields(operands).items()},
        schedule_rows(array, operands, params.query_axis) if config.has_options else [],
        column_index_dims=[],
    )
