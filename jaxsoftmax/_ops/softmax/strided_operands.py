"""Decides whether a strided kernel stages a mask or a bias with its tile, or reads it directly."""

import operator

from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.device import Device
from jaxsoftmax._ops.softmax import strided_config
from jaxsoftmax._ops.softmax.strided_tile import StridedTile
from jaxsoftmax._rowwise.launch_config import LaunchConfig, RowProblem, get_constants
from jaxsoftmax._rowwise.layout import CanonicalDims, get_canonical_sizes
from jaxsoftmax._rowwise.params import Operands, RowParams


def choose_config(
    params: RowParams,
    operands: Operands,
    shape: tuple[int, ...],
    problem: RowProblem,
    device: Device,
) -> tuple[LaunchConfig, StridedTile, tuple[int, ...]]:
    """Also returns the encoded tile. A mask alone does not set `problem.has_options`."""
    arrays, sizes = get_present_fields(operands), get_canonical_sizes(shape, params.axes)
    operand_sizes = {
        name: get_canonical_sizes(shape, params.axes, each.shape) for name, each in arrays.items()
    }
    staged = {
        name: array.dtype.itemsize
        for name, array in arrays.items()
        if name in ("mask", "bias")
        and _is_worth_staging(operand_sizes[name], array.dtype.itemsize, problem, sizes)
    }
    with_staging = problem._replace(extra_size=problem.extra_size + sum(staged.values()))
    config, tile = strided_config.choose_config(with_staging, sizes, device)
    dims = {name: _encode_staged_dims(operand_sizes[name], tile) for name in staged}
    if arrays and not problem.has_options and (config.has_options or not dims.get("mask")):
        return choose_config(params, operands, shape, problem._replace(has_options=True), device)

    masks_differ_by_row = params.window is not None or any(
        size > 1 and extent > 1
        for name in arrays.keys() & {"mask", "lengths"}
        for size, extent in zip(operand_sizes[name][::2], tile.extents[::2], strict=True)
    )
    return (
        config,
        tile,
        tile.encode(config, masks_differ_by_row, dims.get("bias", 0), dims.get("mask", 0)),
    )


def _is_worth_staging(
    operand: CanonicalDims[int], element_size: int, problem: RowProblem, sizes: CanonicalDims[int]
) -> bool:
    """Read from global memory, the operand would stall each fragment of each row."""
    return (
        all(size in (1, full_size) for size, full_size in zip(operand, sizes, strict=True))
        and (operand.batch_inner if sizes.batch_inner > 1 else operand.batch_middle) > 1
        # The basic kernel takes a mask in no other way.
        and (operand.reduce_inner > 1 or not problem.has_options)
        and element_size * problem.vector_width >= get_constants().min_async_copy_bytes
    )


def _encode_staged_dims(operand: CanonicalDims[int], tile: StridedTile) -> int:
    """Returns a bit for each dimension of the operand, or 0 if it cannot be staged with `tile`."""
    has_dims = CanonicalDims(*map(operator.eq, operand, tile.sizes))
    return sum(has_dim << dim for dim, has_dim in enumerate(has_dims)) * tile.can_stage(has_dims)
