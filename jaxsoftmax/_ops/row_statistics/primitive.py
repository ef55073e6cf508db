"""The primitives that compute `RowStatistics` and their gradient, and the VJP that pairs them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import broadcast_with_upcast_gradient, get_present_fields, sum_to_type
from jaxsoftmax._core.autodiff import Arrays, Pullback, define_custom_vjp
from jaxsoftmax._core.definition import ArrayType, Labels, PrimitiveDefinition, Shard, Signature
from jaxsoftmax._core.primitive import define_primitive
from jaxsoftmax._ops.row_statistics import cuda, xla, xla_backward
from jaxsoftmax._ops.row_statistics.merge import merge_statistics
from jaxsoftmax._ops.row_statistics.params import (
    ABSENT_LABEL,
    IGNORED_LABEL,
    RowInputs,
    RowStatistics,
    StatisticsParams,
)
from jaxsoftmax._rowwise import sharding
from jaxsoftmax._rowwise.collectives import RowShards, all_reduce_sum, get_row_shards


def compute_statistics(
    params: StatisticsParams, shards: RowShards, inputs: RowInputs
) -> RowStatistics:
    """Returns differentiable statistics of whole rows. Labels index the columns of all shards."""
    column_count = params.count_columns(inputs.logits.shape)
    params, labels = convert_to_shard_labels(params, inputs.labels, column_count, shards)
    arrays = get_present_fields(inputs._replace(labels=labels))
    for name in ("logits",) if inputs.targets is None else ("logits", "targets"):
        arrays[name] = broadcast_with_upcast_gradient(arrays[name], *arrays.values())
    return merge_shards(_compute_shard_statistics(params, arrays), column_count, shards)


def convert_to_shard_labels[P: StatisticsParams](
    params: P, labels: Array | None, column_count: int, shards: RowShards
) -> tuple[P, Array | None]:
    """Renumbers the labels for this one of `shards`, which each have `column_count` columns."""
    if labels is None or not shards.names:
        return params, labels
    local = labels - sharding.get_shard_offset(shards.names, column_count, labels.dtype)
    local = jnp.where((local >= 0) & (local < column_count), local, ABSENT_LABEL)
    is_ignored = False if params.ignored_label is None else labels == params.ignored_label
    return params.replace(ignored_label=IGNORED_LABEL), jnp.where(is_ignored, IGNORED_LABEL, local)


def merge_shards(statistics: RowStatistics, column_count: int, shards: RowShards) -> RowStatistics:
    if shards.names and (argmax := statistics.argmax) is not None:
        offset = sharding.get_shard_offset(shards.names, column_count, argmax.dtype)
        statistics = statistics._replace(argmax=jnp.where(argmax < 0, -1, argmax + offset))
    return merge_statistics([statistics], shards)


def get_field_types(params: StatisticsParams, labels: Labels) -> list[ArrayType]:
    field, argmax = (ArrayType(labels, np.dtype(each)) for each in (params.accumulator_dtype, "i4"))
    return [field] * len(params.float_fields) + [argmax] * params.needs_argmax


def _get_forward_signature(params: StatisticsParams, inputs: Any, *maxima: Any) -> Signature:
    labels, shape = sharding.get_input_labels(inputs, maxima), inputs.logits.shape
    counts_columns = inputs.labels is not None or params.needs_argmax
    return Signature(
        labels,
        outputs=get_field_types(params, sharding.get_labels(params.get_reduced_shape(shape))),
        broadcast_inputs=range(1 if inputs.targets is None else 2, len(labels)),
        unsharded_labels=sharding.get_minor_column_labels(params, shape) if counts_columns else (),
    )


def _get_backward_signature(params: StatisticsParams, inputs: Any, *maxima: Any) -> Signature:
    forward = _get_forward_signature(params, inputs, *maxima)
    gradients = [
        forward.outputs[0]
        if name == "scale"
        else ArrayType(forward.inputs[0], getattr(inputs, name).dtype)
        for name in params.differentiated_inputs
    ]
    cotangents = forward.outputs[: len(params.float_fields)]
    return forward._replace(outputs=gradients, cotangents=cotangents)


def _run_on_shard(
    params: StatisticsParams, shard: Shard, inputs: RowInputs, *others: Any
) -> list[Array]:
    shards, shape = get_row_shards(sharding.get_mesh_axes(shard, params.axes)), inputs.logits.shape
    column_count = params.count_columns(shape)
    mask = sharding.mask_padding(shard, inputs.operands, shape, params.axes).mask
    params, labels = convert_to_shard_labels(params, inputs.labels, column_count, shards)
    inputs = inputs._replace(mask=mask, labels=labels)
    if not others:
        statistics = merge_shards(run_forward(params, inputs), column_count, shards)
        return [getattr(statistics, name) for name in params.fields]
    row_max, target_max, *cotangents = others
    gradients = _bind_backward(params, inputs, row_max, target_max, cotangents=cotangents)
    return [
        all_reduce_sum(shards, gradient) if name == "scale" else gradient
        for name, gradient in zip(params.differentiated_inputs, gradients, strict=True)
    ]


_FORWARD = PrimitiveDefinition(
    name="row_statistics",
    direction="forward",
    get_signature=_get_forward_signature,
    xla_impl=xla.compute_forward,
    select_kernel=cuda.select_kernel,
    insert_batch_axis=StatisticsParams.insert_batch_axis,
    run_on_shard=_run_on_shard,
    tune_xla_impl={"cuda": xla.unroll_short_rows, "cpu": xla.tune_for_cpu},
)
_BACKWARD = _FORWARD._replace(
    name="row_statistics_grad",
    direction="backward",
    get_signature=_get_backward_signature,
    xla_impl=xla_backward.compute_backward,
)
_bind_forward, _bind_backward = define_primitive(_FORWARD), define_primitive(_BACKWARD)


def run_forward(params: StatisticsParams, inputs: RowInputs) -> RowStatistics:
    return params.pack_statistics(_bind_forward(params, inputs))


def run_backward(
    params: StatisticsParams,
    inputs: RowInputs,
    cotangents: RowStatistics,
    row_max: Array,
    target_max: Array | None = None,
) -> Arrays:
    """Returns the gradients by name. That of the scale has one value for each row."""
    gradients = _bind_backward(
        params, inputs, row_max, target_max, cotangents=params.unpack_cotangents(cotangents)
    )
    return dict(zip(params.differentiated_inputs, gradients, strict=True))


def _compute_vjp(
    params: StatisticsParams, arrays: Arrays, names: tuple[str, ...] = ()
) -> tuple[RowStatistics, Pullback]:
    inputs = RowInputs(**arrays)
    statistics = run_forward(params, inputs)
    params = params.replace(differentiated_inputs=tuple(sorted(names, key=inputs._fields.index)))

    def pull_back(cotangents: RowStatistics) -> Arrays:
        maxima = statistics.row_max, statistics.target_max
        gradients = run_backward(params, inputs, cotangents, *maxima)
        if "scale" in gradients:
            dtype = params.accumulator_dtype
            gradients["scale"] = sum_to_type(arrays["scale"], gradients["scale"], dtype)
        return gradients

    return statistics, pull_back


_compute_shard_statistics = define_custom_vjp(
    lambda params, arrays: _compute_vjp(params, arrays)[0], _compute_vjp
)
