"""`RowStatistics` and their gradient as FFI calls of the kernels in cuda/row_statistics/."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.device import Device
from jaxsoftmax._ops.row_statistics import stream_config, xla_backward
from jaxsoftmax._ops.row_statistics.merge import merge_statistics
from jaxsoftmax._ops.row_statistics.params import (
    MAX_UNROLLED_TERMS,
    SHIFTED_LOGIT_UNIT,
    RowInputs,
    RowStatistics,
    StatisticsKind,
    StatisticsParams,
)
from jaxsoftmax._rowwise import kernel_call
from jaxsoftmax._rowwise.collectives import RowShards
from jaxsoftmax._rowwise.kernel_call import XLA_MAX_FUSED_COLUMNS, KernelCall
from jaxsoftmax._rowwise.launch_config import LoadPath, RowProblem, encode_enum, get_constants
from jaxsoftmax._rowwise.layout import get_canonical_sizes, has_contiguous_rows


def select_kernel(
    params: StatisticsParams, device: Device, inputs: Any, *backward_avals: Any
) -> Kernel | Fallback:
    logits, mask, targets = inputs.logits, inputs.mask, inputs.targets
    shape, is_backward = logits.shape, bool(backward_avals)
    row_count, column_count = params.count_rows(shape), params.count_columns(shape)
    if fallback := kernel_call.check_kernel_support(params, shape) or kernel_call.check_index_limit(
        get_constants().max_stream_count,
        row_count=row_count,
        column_count=column_count,
        mask_size=0 if mask is None else mask.size,
    ):
        return fallback
    operands, sizes, call = inputs.operands, get_canonical_sizes(shape, params.axes), None
    if targets is not None and not has_contiguous_rows(sizes):
        reason = f"this kernel needs trailing axes over size 1, got axis {params.axes} of {shape}"
        return Fallback(reason, is_unsupported=column_count > 1)
    if params.differentiated_inputs == ("scale",):
        return Fallback("the gradient of scale has no kernel", is_unsupported=False)

    element_size = max(each.dtype.itemsize for each in (logits, targets) if each is not None)
    # The gradient is elementwise, and has no register kernel.
    if not is_backward and _get_kernel_kind(params, inputs) == StatisticsKind.BASIC:
        has_options = mask is not None or params.softcap is not None
        problem = RowProblem(row_count, column_count, (element_size,), element_size, has_options)
        call = kernel_call.select_register_kernel(params, operands, shape, problem, device)
    if call is None:
        config = stream_config.choose_config(sizes, element_size, is_backward, device)
        call = kernel_call.build_layout_call(LoadPath.STREAM, config, params, operands, shape)
    megabytes = _get_min_megabytes(call, has_contiguous_rows(sizes), is_backward)
    if not params.implementation and (
        fallback := kernel_call.check_min_size(logits, call, megabytes)
    ):
        return fallback
    return Kernel(
        call.name, functools.partial(_run_backward if is_backward else _run_forward, params, call)
    )


def _get_kernel_kind(params: StatisticsParams, inputs: Any) -> StatisticsKind:
    """The basic kernels take no scale, and the entropy kernels compute all of their fields."""
    needs_scale = params.kind == StatisticsKind.BASIC and inputs.scale is not None
    return StatisticsKind.ENTROPY if needs_scale else params.kind


def _get_min_megabytes(call: KernelCall, is_contiguous: bool, is_backward: bool) -> float:
    """Returns the array size from which `call` is faster than pure JAX, as measured on an H100."""
    column_count = call.column_count
    is_vectorized = is_contiguous and column_count >= 128
    if is_backward:
        # XLA vectorizes this elementwise pass well, unless the rows are long or of odd length.
        is_irregular = column_count > XLA_MAX_FUSED_COLUMNS or column_count % 8
        return math.inf if not is_vectorized else 4 if is_irregular else 16
    if column_count <= MAX_UNROLLED_TERMS:
        return math.inf
    is_fused = is_vectorized and column_count <= XLA_MAX_FUSED_COLUMNS
    return 10 if is_fused and call.load_path == LoadPath.STREAM else 0


def _get_kernel_fields(params: StatisticsParams, inputs: RowInputs) -> list[str]:
    """Omits the fields that are 0 or unused, since on short rows they are much of the traffic."""
    omitted = set() if params.needs_weight_sums else {"shifted_logit_sum", "weight_sum"}
    omitted |= {"label_logit"} if inputs.labels is None else set()
    fields = (name for name in params.float_fields if name not in omitted)
    return sorted(fields, key=functools.partial(encode_enum, "StatisticsField"))


def _convert_units(fields: dict[str, Array]) -> dict[str, Array]:
    """Converts a sum from the kernels' unit, or equally its cotangent to that unit."""
    ratio = SHIFTED_LOGIT_UNIT / get_constants().shifted_logit_unit
    return {
        name: each * ratio if name == "shifted_logit_sum" else each for name, each in fields.items()
    }


def _run_forward(params: StatisticsParams, call: KernelCall, inputs: RowInputs) -> list[Array]:
    names, split_count = _get_kernel_fields(params, inputs), call.config.split_count
    field_shape = split_count, params.count_rows(inputs.logits.shape)
    result_types = [
        jax.ShapeDtypeStruct((len(names), *field_shape), params.accumulator_dtype),
        *[jax.ShapeDtypeStruct(field_shape, np.int32)] * params.needs_argmax,
    ]
    stacked, *argmax = _launch(params, call, inputs, None, result_types)

    def unpack(splits: int | slice) -> RowStatistics:
        fields = _convert_units({name: stacked[i, splits] for i, name in enumerate(names)})
        zeros = jnp.zeros_like(fields["row_max"])
        return params.pack_statistics(
            [fields.get(name, zeros) for name in params.float_fields]
            + [each[splits] for each in argmax]
        )

    if split_count <= MAX_UNROLLED_TERMS:
        merged = merge_statistics([*map(unpack, range(split_count))], RowShards())
    else:
        merged = merge_statistics([unpack(slice(None))], RowShards(axes=(0,), size=split_count))
    shape = params.get_reduced_shape(inputs.logits.shape)
    return [getattr(merged, name).reshape(shape) for name in params.fields]


def _run_backward(
    params: StatisticsParams, call: KernelCall, inputs: RowInputs, *others: Any
) -> list[Array]:
    row_max, target_max, *cotangents = others
    fields = params.pack_statistics(cotangents)._replace(row_max=row_max, target_max=target_max)
    used = {name: getattr(fields, name) for name in _get_kernel_fields(params, inputs)}
    coefficients = jnp.broadcast_arrays(*_convert_units(used).values())
    arrays = [getattr(inputs, name) for name in params.differentiated_inputs if name != "scale"]
    result_types = [jax.ShapeDtypeStruct(call.shape, each.dtype) for each in arrays]
    results = _launch(
        params, call, inputs, jnp.stack([each.ravel() for each in coefficients]), result_types
    )
    gradients = [each.reshape(inputs.logits.shape) for each in results]
    if "scale" in params.differentiated_inputs:  # XLA fuses this into one reduction.
        scale_params = params.replace(differentiated_inputs=("scale",))
        gradients += xla_backward.compute_backward(scale_params, inputs, *others)
    return gradients


def _launch(
    params: StatisticsParams,
    call: KernelCall,
    inputs: RowInputs,
    coefficients: Array | None,
    result_types: list[jax.ShapeDtypeStruct],
) -> Sequence[Array]:
    """Runs the backward kernel if there are `coefficients`."""
    arrays = jax.tree.map(lambda each: each.reshape(call.shape), (inputs.logits, inputs.targets))
    arguments = jax.tree.leaves([arrays, coefficients, call.reshape_operands(inputs.operands)])
    if inputs.labels is not None:
        labels = jnp.broadcast_to(inputs.labels, params.get_reduced_shape(inputs.logits.shape))
        arguments.append(labels.ravel().astype(np.int32))
    field_indices = (
        encode_enum("StatisticsField", name) for name in _get_kernel_fields(params, inputs)
    )
    return kernel_call.call_kernel(
        "row_statistics" if coefficients is None else "row_statistics_grad",
        call,
        params,
        arguments,
        result_types,
        is_in_place=params.overwrites_logits,
        ignored_label=params.ignored_label,
        kind=np.int32(encode_enum("StatisticsKind", _get_kernel_kind(params, inputs))),
        field_mask=np.int32(sum(1 << index for index in field_indices)),
        has_logit_gradient=np.bool_("logits" in params.differentiated_inputs),
    )
