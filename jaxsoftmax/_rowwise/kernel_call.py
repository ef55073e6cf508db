"""Describes a launch of a row kernel, and makes the FFI call that cuda/rowwise/ decodes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.definition import Fallback
from jaxsoftmax._core.device import Device
from jaxsoftmax._rowwise import register_config
from jaxsoftmax._rowwise.indexing import IndexDim, build_layout_index_dims
from jaxsoftmax._rowwise.launch_config import (
    LaunchConfig,
    LoadPath,
    RowProblem,
    encode_enum,
    get_constants,
)
from jaxsoftmax._rowwise.layout import get_canonical_sizes, group_axes
from jaxsoftmax._rowwise.params import Operands, RowParams

XLA_MAX_FUSED_COLUMNS = 8192  # The longest row that XLA normalizes in one kernel, in any dtype.
_NO_LABEL = 2**32  # Equals no int32.


class KernelCall(NamedTuple):
    load_path: LoadPath
    config: LaunchConfig
    shape: tuple[int, ...]  # In which the kernel takes the full-size arrays.
    column_count: int
    operand_shapes: dict[str, tuple[int, ...]]
    row_index_dims: list[IndexDim]
    column_index_dims: list[IndexDim]

    @property
    def name(self) -> str:
        variant, scope = "general" if self.config.has_options else "basic", self.config.scope
        return {
            LoadPath.CONTIGUOUS: f"{variant} {scope}",
            LoadPath.STRIDED: f"{variant} strided {scope}",
            LoadPath.REGISTER: f"{variant} register",
            LoadPath.STREAM: f"streaming {scope}",
        }[self.load_path]

    def reshape_operands(self, operands: Operands) -> list[Array]:
        return [getattr(operands, name).reshape(each) for name, each in self.operand_shapes.items()]


def check_kernel_support(params: RowParams, shape: tuple[int, ...]) -> Fallback | None:
    """Returns the reason that no row kernel takes these logits, if there is one."""
    if params.logit_dtype.kind == "c":
        return Fallback(f"there is no kernel for {params.logit_dtype}")
    if len(shape) > (max_rank := get_constants().max_rank):
        return Fallback(f"kernels take up to {max_rank} axes, got {len(shape)}")
    if group_axes(shape, params.axes) is None:
        return Fallback(
            f"kernels take two groups of adjacent axes, got axis {params.axes} of shape {shape}"
        )
    return None


def check_index_limit(limit: int, **counts: int) -> Fallback | None:
    exceeded = [f"{name}={count}" for name, count in counts.items() if count > limit]
    message = f"this kernel uses 32-bit indices and takes counts up to {limit}, got "
    return Fallback(message + " and ".join(exceeded)) if exceeded else None


def build_layout_call(
    load_path: LoadPath,
    config: LaunchConfig,
    params: RowParams,
    operands: Operands,
    shape: tuple[int, ...],
) -> KernelCall:
    """For the kernels that take the logits in the five canonical dimensions."""
    return KernelCall(
        load_path,
        config,
        get_canonical_sizes(shape, params.axes)[::-1],
        params.count_columns(shape),
        {name: (each.size,) for name, each in get_present_fields(operands).items()},
        *build_layout_index_dims(params, operands, shape),
    )


def select_register_kernel(
    params: RowParams,
    operands: Operands,
    shape: tuple[int, ...],
    problem: RowProblem,
    device: Device,
) -> KernelCall | None:
    """Returns None where a register kernel does not apply, or another kernel is faster."""
    sizes = get_canonical_sizes(shape, params.axes)
    problem = problem._replace(has_options=problem.has_options or sizes.reduce_outer > 1)
    _, column_index_dims = build_layout_index_dims(params, operands, shape)
    if (
        math.prod(shape) > get_constants().max_register_elements
        or len(column_index_dims) != 2
        or not register_config.is_faster(problem, sizes, device)
    ):
        return None
    config = register_config.choose_config(problem, sizes, device)
    return build_layout_call(LoadPath.REGISTER, config, params, operands, shape)


def call_kernel(
    target: str,
    call: KernelCall,
    params: RowParams,
    arguments: Sequence[Array],
    result_types: Sequence[jax.ShapeDtypeStruct],
    *,
    is_in_place: bool = False,
    empty_row_output: float = 0.0,
    input_is_scaled: bool = False,
    ignored_label: int | None = None,
    **attributes: Any,
) -> Sequence[Array]:
    window, unbounded = params.window, get_constants().unbounded_window
    aliases = {0: 0} if is_in_place else {}
    return jax.ffi.ffi_call(f"jaxsoftmax_{target}", result_types, input_output_aliases=aliases)(
        *arguments,
        load_path=np.int32(encode_enum("LoadPath", call.load_path)),
        config={name: np.int32(value) for name, value in call.config.encode().items()},
        operand_mask=encode_operand_mask(call.operand_shapes),
        row_index_dims=_encode_index_dims(call.row_index_dims),
        column_index_dims=_encode_index_dims(call.column_index_dims),
        scalars={
            "window_left": np.int64(
                window.left if window and window.left is not None else unbounded
            ),
            "window_right": np.int64(window.right if window else unbounded),
            "softcap": np.float64(params.softcap or 0),
            "min_logit": np.float64(-math.inf if params.min_logit is None else params.min_logit),
            "empty_row_output": np.float64(empty_row_output),
            "input_is_scaled": np.bool_(input_is_scaled),
            "ignored_label": np.int64(_NO_LABEL if ignored_label is None else ignored_label),
        },
        **attributes,
    )


def encode_operand_mask(names: Iterable[str]) -> np.int32:
    return np.int32(sum(1 << encode_enum("Operand", name) for name in names))


def _encode_index_dims(dims: list[IndexDim]) -> np.ndarray:
    return np.array([(dim.size, *dim.strides) for dim in dims], np.int64).ravel()


def check_min_size(array: Any, call: KernelCall, min_megabytes: float) -> Fallback | None:
    """Falls back below the array size from which `call` is faster than pure JAX."""
    if array.size * array.dtype.itemsize >= min_megabytes * 2**20:
        return None
    size = "at any size" if min_megabytes == math.inf else f"under {min_megabytes} MB"
    return Fallback(f"XLA is faster on such rows of {call.column_count} columns {size}")
