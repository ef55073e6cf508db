"""The forward and backward primitives of softmax and log_softmax, and the VJP that pairs them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import sum_to_type
from jaxsoftmax._core.autodiff import Arrays, Pullback, define_custom_vjp
from jaxsoftmax._core.definition import ArrayType, PrimitiveDefinition, Shard, Signature
from jaxsoftmax._core.primitive import define_primitive
from jaxsoftmax._ops.softmax import cuda, xla
from jaxsoftmax._ops.softmax.params import ELEMENTWISE_GRADIENTS, SoftmaxParams
from jaxsoftmax._rowwise import sharding
from jaxsoftmax._rowwise.collectives import RowShards, all_reduce_sum, get_row_shards
from jaxsoftmax._rowwise.params import Operands

# On longer rows, float16 probabilities are subnormal and too coarse to give a gradient.
_MAX_FLOAT16_COLUMN_COUNT = 2**17


def _get_forward_signature(params: SoftmaxParams, logits: Any, operands: Operands) -> Signature:
    inputs = sharding.get_input_labels(logits, operands)
    minor_labels = sharding.get_minor_column_labels(params, logits.shape)
    return Signature(
        inputs,
        outputs=[ArrayType(inputs[0], params.result_dtype)],
        broadcast_inputs=range(1, len(inputs)),
        unsharded_labels=() if operands.lengths is None else minor_labels,
        axis_names=params.shards.names,
    )


def _get_backward_signature(params: SoftmaxParams, saved: Any, operands: Operands) -> Signature:
    forward = _get_forward_signature(params, saved, operands)
    row_labels = sharding.get_labels(params.get_reduced_shape(saved.shape))
    gradients = [
        ArrayType(
            forward.inputs[0] if name in ELEMENTWISE_GRADIENTS else row_labels,
            params.get_gradient_dtype(name),
        )
        for name in params.differentiated_inputs
    ]
    return forward._replace(outputs=gradients, cotangents=forward.outputs)


def _run_on_shard(
    params: SoftmaxParams, shard: Shard, array: Array, operands: Operands, *cotangents: Array
) -> list[Array]:
    shards, outer = get_row_shards(sharding.get_mesh_axes(shard, params.axes)), params.shards
    query_names = sharding.get_mesh_axes(
        shard, (params.window.query_axis,) if params.window else ()
    )
    operands = sharding.mask_padding(shard, operands, array.shape, params.axes + outer.axes)
    params, operands = sharding.convert_to_shard_indices(
        params, operands, array.shape, shards.names, query_names
    )
    # The axis of a named vmap may be sharded too. `outer.size` and the operands already count it.
    names = outer.names + sharding.get_mesh_axes(shard, outer.axes) + shards.names
    column_count = params.count_columns(sharding.get_global_shape(shard, array.ndim))
    params = params.replace(
        shards=RowShards(names, outer.axes, outer.size * shards.size),
        padding_column_count=outer.size
        * (params.count_columns(array.shape) * shards.size - column_count),
    )
    if not cotangents:
        return _bind_forward(params, array, operands)
    gradients = _bind_backward(params, array, operands, cotangents=cotangents)
    return [
        gradient if name in ELEMENTWISE_GRADIENTS else all_reduce_sum(shards, gradient)
        for name, gradient in zip(params.differentiated_inputs, gradients, strict=True)
    ]


_FORWARD = PrimitiveDefinition(
    name="softmax",
    direction="forward",
    get_signature=_get_forward_signature,
    xla_impl=xla.compute_forward,
    select_kernel=cuda.select_kernel,
    insert_batch_axis=SoftmaxParams.insert_batch_axis,
    run_on_shard=_run_on_shard,
    tune_xla_impl={"cpu": xla.tune_for_cpu},
)
_BACKWARD = _FORWARD._replace(
    name="softmax_grad",
    direction="backward",
    get_signature=_get_backward_signature,
    xla_impl=xla.compute_backward,
)
_bind_forward, _bind_backward = define_primitive(_FORWARD), define_primitive(_BACKWARD)


def _split_arrays(arrays: Arrays) -> tuple[Array, Operands]:
    return arrays["logits"], Operands(*map(arrays.get, Operands._fields))


def _compute_vjp(
    params: SoftmaxParams, arrays: Arrays, names: tuple[str, ...]
) -> tuple[Array, Pullback]:
    logits, operands = _split_arrays(arrays)
    # The bias gradient has the dtype of the logits, and float16 has too little range for it.
    if params.logit_dtype == np.float16 and "bias" in names and arrays["bias"].dtype != np.float16:
        params = params.replace(logit_dtype=params.accumulator_dtype)
    names = tuple(name for name in ("logits", *Operands._fields) if name in names)
    params = params.replace(differentiated_inputs=names)
    params = params.replace(saves_logits=_needs_logits(params, logits, operands))
    logits = logits.astype(params.logit_dtype)
    (result,) = _bind_forward(params, logits, operands)
    residuals = (
        (logits, operands) if params.saves_logits else (result, operands._replace(bias=None))
    )

    def pull_back(cotangent: Array) -> Arrays:
        gradients = _bind_backward(params, *residuals, cotangents=[cotangent])
        return {
            name: gradient.astype(arrays[name].dtype)
            if name == "logits"
            else sum_to_type(arrays[name], gradient, params.accumulator_dtype)
            for name, gradient in zip(names, gradients, strict=True)
        }

    return result, pull_back


def _needs_logits(params: SoftmaxParams, logits: Array, operands: Operands) -> bool:
    """Otherwise the residual is the result, which the next layer usually saves anyway."""
    column_count = params.count_global_columns(logits.shape)
    is_long = jax.export.is_symbolic_dim(column_count) or column_count > _MAX_FLOAT16_COLUMN_COUNT
    is_full_precision = params.logit_dtype == params.result_dtype == params.accumulator_dtype
    return (
        (params.is_log and not is_full_precision)
        or (params.result_dtype == np.float16 and is_long)
        or params.softcap is not None
        or params.min_logit is not None
        or operands.sink is not None
        or "scale" in params.differentiated_inputs
    )


# (params, {"logits": logits, **get_present_fields(operands)}) -> result
apply_softmax = define_custom_vjp(
    lambda params, arrays: _bind_forward(params, *_split_arrays(arrays))[0], _compute_vjp
)
