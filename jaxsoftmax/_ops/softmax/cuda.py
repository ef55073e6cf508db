"""softmax and log_softmax as FFI calls of the kernels in cuda/softmax/."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked, upcast
from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.device import Device
from jaxsoftmax._ops.softmax import kernel_selection
from jaxsoftmax._ops.softmax.dispatch_thresholds import check_xla_is_faster
from jaxsoftmax._ops.softmax.kernel_selection import SoftmaxKernelCall
from jaxsoftmax._ops.softmax.params import ELEMENTWISE_GRADIENTS, SoftmaxParams
from jaxsoftmax._rowwise.collectives import all_reduce_max, all_reduce_sum
from jaxsoftmax._rowwise.kernel_call import call_kernel, encode_operand_mask
from jaxsoftmax._rowwise.launch_config import ReductionScope, encode_enum, get_constants
from jaxsoftmax._rowwise.masking import build_combined_mask
from jaxsoftmax._rowwise.params import Operands


def select_kernel(
    params: SoftmaxParams, device: Device, array: Any, operands: Operands, *cotangents: Any
) -> Kernel | Fallback:
    if fallback := kernel_selection.check_support(params, operands, array.shape):
        return fallback
    arrays = array, *cotangents
    selected = kernel_selection.select_kernel_call(params, operands, arrays, device)
    if not params.implementation and (
        fallback := check_xla_is_faster(params, operands, arrays, selected)
    ):
        return fallback
    return Kernel(selected.call.name, functools.partial(_run_pass, params, selected, device))


def _run_pass(
    params: SoftmaxParams,
    selected: SoftmaxKernelCall,
    device: Device,
    array: Array,
    operands: Operands,
    *cotangents: Array,
) -> list[Array]:
    arrays, row_shape = (array, *cotangents), params.get_reduced_shape(array.shape)
    if params.shards.size == 1:
        outputs = _launch(params, selected, operands, arrays, "whole")
    else:
        fields = _reduce_over_shards(params, selected, device, operands, arrays)
        states = jnp.stack([jnp.broadcast_to(each, row_shape) for each in fields])
        outputs = _launch(params, selected, operands, arrays, "epilogue", states)
    if not cotangents:
        return [outputs["output"].reshape(array.shape)]
    if "scale" in outputs:
        outputs["scale"] = outputs["scale"].sum(-1)
    if "sink" in outputs:
        outputs["sink"] /= params.shards.size
    return [
        outputs.get(name, outputs["output"]).reshape(
            array.shape if name in ELEMENTWISE_GRADIENTS else row_shape
        )
        for name in params.differentiated_inputs
    ]


def _reduce_over_shards(
    params: SoftmaxParams,
    selected: SoftmaxKernelCall,
    device: Device,
    operands: Operands,
    arrays: tuple[Array, ...],
) -> tuple[Array, ...]:
    """Returns the target's online softmax state of each whole row: the maximum and two sums."""
    if selected.target == "log_softmax_grad":
        # On saved logits, XLA merges this call with that of the forward pass, which saves a read.
        used = operands if params.saves_logits else operands._replace(scale=None)
        forward = kernel_selection.select_kernel_call(params, used, arrays[:1], device)
        row_max, remainder, max_count = _reduce_over_shards(
            params, forward, device, used, arrays[:1]
        )
        g = fill_masked(
            build_combined_mask(params, operands, arrays[1].shape), upcast(arrays[1]), 0
        )
        return row_max, remainder + max_count, params.sum_rows(g)
    row_max, *sums = _launch(params, selected, operands, arrays, "reduce")["states"]
    if selected.target != "softmax_grad":  # Which reads probabilities, and has no maximum.
        shard_max, row_max = row_max, all_reduce_max(params.shards, row_max)
        has_max = shard_max == row_max
        if selected.target == "log_softmax":  # Which sums the maxima separately.
            sums = [sums[0] + jnp.where(has_max, 0, sums[1]), jnp.where(has_max, sums[1], 0)]
        sums = [each * jnp.where(has_max, 1, jnp.exp(shard_max - row_max)) for each in sums]
    return row_max, *(all_reduce_sum(params.shards, each) for each in sums)


def _launch(
    params: SoftmaxParams,
    selected: SoftmaxKernelCall,
    operands: Operands,
    arrays: tuple[Array, ...],
    stage: Literal["whole", "reduce", "epilogue"],
    *states: Array,
) -> dict[str, Array]:
    """Returns the results by name. One that has the name of an operand is its gradient."""
    call, shape, constants = selected.call, arrays[0].shape, get_constants()
    if (lengths := operands.lengths) is not None and lengths.dtype != np.int32:
        operands = operands._replace(lengths=lengths.clip(0, call.column_count).astype(np.int32))
    arguments = [
        *(each.reshape(call.shape) for each in arrays),
        *call.reshape_operands(operands),
        *states,
    ]

    row_count = params.count_rows(shape)
    gradient_shapes = {
        "scale": (row_count, selected.scale_partial_count),
        "bias": call.shape,
        "sink": (row_count,),
    }
    gradient_names = () if stage == "reduce" else selected.gradient_names
    results = {"output": ((1,) if stage == "reduce" else call.shape, selected.output_dtype)}
    results |= {
        name: (gradient_shapes[name], params.get_gradient_dtype(name)) for name in gradient_names
    }
    if stage == "reduce":
        state_shape = constants.row_state_field_count, *params.get_reduced_shape(shape)
        results["states"] = state_shape, params.accumulator_dtype
    if call.config.scope == ReductionScope.GRID:
        results["workspace"] = (
            (selected.workspace_state_count, constants.row_state_bytes),
            np.dtype(np.uint8),
        )

    column_count = params.count_global_columns(shape)
    uniform = -math.log(column_count) if params.is_log else 1 / column_count
    outputs = call_kernel(
        selected.target,
        call,
        params,
        arguments,
        [jax.ShapeDtypeStruct(*each) for each in results.values()],
        empty_row_output=uniform if params.fully_masked == "uniform" else params.masked_result,
        input_is_scaled=not params.saves_logits,
        gradient_mask=encode_operand_mask(gradient_names),
        strided_tile=np.array(selected.tile_attribute, np.int64),
        stage=np.int32(encode_enum("Stage", stage)),
    )
    return dict(zip(results, outputs, strict=True))
