"""The forward and backward primitives of attention, and the VJP that pairs them."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxsoftmax._core.arrays import get_accumulator_dtype, get_present_fields
from jaxsoftmax._core.autodiff import Arrays, Pullback, define_custom_vjp, name_residual
from jaxsoftmax._core.definition import (
    ArrayType,
    Fallback,
    Labels,
    PrimitiveDefinition,
    Shard,
    Signature,
)
from jaxsoftmax._core.primitive import define_primitive
from jaxsoftmax._ops.attention import cuda, xla
from jaxsoftmax._ops.attention.params import (
    OUTPUT_DIMS,
    QUERY_DIMS,
    SEQUENCE_NAMES,
    STATISTIC_DIMS,
    AttentionArrays,
    AttentionParams,
    ForwardResults,
    get_input_dims,
    get_labels,
)

_UNSHARDED_DIMS = ("key", "feature", "value_feature")
# With fewer queries, a gather of a long cache would cost more than materialized weights.
_MIN_GATHER_QUERY_COUNT = 256


def _get_input_labels(arrays: Any) -> dict[str, Labels]:
    return {
        name: get_labels(array.shape, get_input_dims(name))
        for name, array in get_present_fields(arrays).items()
    }


def _get_forward_signature(params: AttentionParams, arrays: Any) -> Signature:
    inputs, shape = list(_get_input_labels(arrays).values()), arrays.query.shape
    output_labels = get_labels((*shape[:-1], arrays.value.shape[-1]), OUTPUT_DIMS)
    statistic = ArrayType(
        get_labels(shape[:-1], STATISTIC_DIMS), get_accumulator_dtype(params.logit_dtype)
    )
    output = ArrayType(output_labels, params.logit_dtype)
    lengths = query_count, key_count = shape[-4], arrays.key.shape[-3]
    return Signature(
        inputs,
        outputs=[output, statistic, statistic, *[output] * params.saves_remainder],
        broadcast_inputs=range(len(SEQUENCE_NAMES), len(inputs)),
        unsharded_labels=[each for each in _UNSHARDED_DIMS if each in inputs[1] + inputs[2]],
        allows_gather=any(map(jax.export.is_symbolic_dim, lengths))
        or query_count >= min(key_count, _MIN_GATHER_QUERY_COUNT),
    )


def _get_backward_signature(params: AttentionParams, arrays: Any, _: Any) -> Signature:
    forward, labels = _get_forward_signature(params, arrays), _get_input_labels(arrays)
    return forward._replace(
        inputs=[*forward.inputs, *(each.labels for each in forward.outputs)],
        outputs=[
            ArrayType(labels[name], getattr(arrays, name).dtype)
            for name in params.differentiated_inputs
        ],
        cotangents=forward.outputs[:2],  # Of the output and the logsumexp.
        is_summed=True,
        gradient_inputs=[[*labels].index(name) for name in params.differentiated_inputs],
    )


def _run_on_shard(
    params: AttentionParams, shard: Shard, arrays: AttentionArrays, *backward_arrays: Any
) -> list[Array]:
    if names := shard.mesh_axes.get("query"):
        start = jax.lax.axis_index(names) * arrays.query.shape[-4]
        start = jax.lax.broadcast_to_rank(start, arrays.query.ndim)
        offset, length = arrays.query_offset, arrays.query_length
        arrays = arrays._replace(
            query_offset=start if offset is None else offset + start,
            query_length=None if length is None else length - start,
        )
    if not backward_arrays:
        return _bind_forward(params, arrays)
    saved, *cotangents = backward_arrays
    return _bind_backward(params, arrays, saved, cotangents=cotangents)


_FORWARD = PrimitiveDefinition(
    name="attention",
    direction="forward",
    get_signature=_get_forward_signature,
    xla_impl=xla.compute_forward,
    select_kernel=cuda.select_kernel,
    run_on_shard=_run_on_shard,
)
_BACKWARD = _FORWARD._replace(
    name="attention_grad",
    direction="backward",
    get_signature=_get_backward_signature,
    xla_impl=xla.compute_backward,
)
_bind_forward, _bind_backward = define_primitive(_FORWARD), define_primitive(_BACKWARD)


def _compute_vjp(
    params: AttentionParams, by_name: Arrays, names: tuple[str, ...] = ()
) -> tuple[tuple[Array, Array], Pullback]:
    arrays = AttentionArrays(**by_name)
    params = dataclasses.replace(params, differentiated_inputs=names)
    output, row_max, row_sum, *remainder = _bind_forward(params, arrays)
    output, *remainder = name_residual([output, *remainder], "jaxsoftmax_attention_output")
    statistics = name_residual((row_max, row_sum), "jaxsoftmax_attention_logsumexp")
    saved = ForwardResults(output, *statistics, *remainder)

    def pull_back(cotangents: tuple[Array, Array]) -> Arrays:
        gradients = _bind_backward(params, arrays, saved, cotangents=cotangents)
        return dict(zip(names, gradients, strict=True))

    return (saved.output, saved.compute_logsumexp()), pull_back


# Returns the output and the logsumexp.
apply_attention = define_custom_vjp(
    lambda params, arrays: _compute_vjp(params, arrays)[0], _compute_vjp
)


def _get_identity_signature(params: AttentionParams, query: Any) -> Signature:
    labels = get_labels(query.shape, QUERY_DIMS)
    return Signature([labels], [ArrayType(labels, params.logit_dtype)])


# Returns the query. Hooks cannot run inside a primitive, so this one reports them to `explain`.
report_hooks = define_primitive(
    PrimitiveDefinition(
        name="attention_with_hooks",
        direction="forward",
        get_signature=_get_identity_signature,
        xla_impl=lambda _, query: [query],
        select_kernel=Fallback("sown weights and einsum hooks need materialized weights", False),
    )
)
