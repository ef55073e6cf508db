"""The composite primitives of the projection with loss, and the VJP that pairs them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.autodiff import Arrays, Pullback, define_custom_vjp
from jaxsoftmax._core.definition import ArrayType, PrimitiveDefinition, Shard, Signature
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._core.primitive import define_primitive
from jaxsoftmax._ops.linear_cross_entropy.chunks import Cotangents, run_chunks
from jaxsoftmax._ops.linear_cross_entropy.groups import Groups
from jaxsoftmax._ops.linear_cross_entropy.losses import sum_token_losses
from jaxsoftmax._ops.linear_cross_entropy.params import (
    FEATURE_LABELS,
    GRADIENT_NAMES,
    PARAMETER_NAMES,
    LinearInputs,
    LinearParams,
    get_axis_labels,
)
from jaxsoftmax._ops.row_statistics.params import RowStatistics
from jaxsoftmax._ops.row_statistics.primitive import get_field_types
from jaxsoftmax._rowwise.collectives import get_row_shards

# The statistics of each token, and the weighted sum of the losses if there are weights.
type Results = tuple[RowStatistics, Array | None]

_GPU_CHUNK_BYTES = 1152 * 2**20  # Each chunk reads and writes the whole gradient of the kernel.


def _get_signature(params: LinearParams, inputs: Any, row_max: Any = None) -> Signature:
    """The forward outputs are any gradients, the statistics, and any sum of the losses."""
    avals = get_present_fields(inputs)
    labels = {name: get_axis_labels(name, aval.shape) for name, aval in avals.items()}
    token_labels, dtype = labels["labels"], params.accumulator_dtype
    statistics = get_field_types(params, token_labels)
    gradients = [
        ArrayType(labels[name], avals[name].dtype if name == "hidden" else dtype)
        for name in params.gradient_names
    ]
    signature = Signature(
        inputs=[*labels.values()],
        outputs=gradients,
        broadcast_inputs=[i for i, name in enumerate(labels) if name in PARAMETER_NAMES],
        unsharded_labels=[each for each in FEATURE_LABELS if each in sum(labels.values(), ())],
        allows_gather=True,
        is_summed=True,
        gradient_inputs=[[*labels].index(name) for name in params.gradient_names],
    )
    if row_max is not None:
        cotangents = statistics[: len(params.float_fields)]
        return signature._replace(inputs=[*signature.inputs, token_labels], cotangents=cotangents)
    total = ArrayType(token_labels[: -params.token_rank - 1], dtype)
    return signature._replace(outputs=gradients + statistics + [total] * ("weights" in avals))


def _compute_outputs(params: LinearParams, inputs: LinearInputs, *others: Array) -> list[Array]:
    """In the backward pass, `others` are the row maxima and the cotangents."""
    groups, cotangents = Groups.from_inputs(inputs), None
    if others:
        row_max, *fields = (groups.flatten("statistics", each) for each in others)
        cotangents = Cotangents(row_max, params.pack_statistics(fields))
    flat = {name: groups.flatten(name, each) for name, each in get_present_fields(inputs).items()}
    results = {
        name: groups.unflatten(name, each, inputs)
        for name, each in run_chunks(params, LinearInputs(**flat), cotangents).items()
    }
    outputs = [results[name] for name in params.gradient_names]
    if not others:
        outputs += (fields := [results[name] for name in params.fields])
        if inputs.weights is not None:
            statistics = params.pack_statistics(fields)
            outputs.append(sum_token_losses(inputs, statistics, params.token_rank))
    return outputs


def _run_on_shard(
    params: LinearParams, shard: Shard, inputs: LinearInputs, *others: Array
) -> list[Array]:
    shards = get_row_shards(shard.mesh_axes.get("class", ()))
    params = params.replace(class_shards=shards, global_class_count=shard.global_sizes.get("class"))
    if others:
        return _bind_backward(params, inputs, others[0], cotangents=others[1:])
    outputs = (_bind_with_gradients if params.gradient_names else _bind_forward)(params, inputs)
    if shards.names:  # The caller sums over the shards, and each has the merged statistics.
        is_first, start = jax.lax.axis_index(shards.names) == 0, len(params.gradient_names)
        outputs[start:] = [jnp.where(is_first, each, 0) for each in outputs[start:]]
    return outputs


def _enlarge_chunks(params: LinearParams, *_: Any) -> LinearParams:
    """The row kernels work in place, so a chunk takes only the memory of its logits."""
    return (
        params if params.implementation == "xla" else params.replace(chunk_bytes=_GPU_CHUNK_BYTES)
    )


def _unpack_results(params: LinearParams, outputs: list[Array]) -> Results:
    has_total = len(outputs) > len(params.fields)
    return params.pack_statistics(outputs), outputs[-1] if has_total else None


def project_and_reduce(params: LinearParams, arrays: Arrays) -> Results:
    return _unpack_results(params, _bind_forward(params, LinearInputs(**arrays)))


def _can_precompute_gradients(inputs: LinearInputs) -> bool:
    """Whether the forward pass can form the gradients, up to the scalar cotangent of the sum.

    That saves recomputing the logits. But examples of a vmap that share a kernel would each need a
    gradient of their own, and float16 would underflow before a loss scale is applied.
    """
    group_shapes = [
        inputs.kernel.shape[:-2],
        *([] if inputs.bias is None else [inputs.bias.shape[:-1]]),
    ]
    return (
        inputs.weights is not None
        and all(shape == inputs.hidden.shape[: len(shape)] for shape in group_shapes)
        and np.float16 not in (inputs.hidden.dtype, inputs.kernel.dtype)
    )


def _compute_vjp(
    params: LinearParams, arrays: Arrays, names: tuple[str, ...]
) -> tuple[Results, Pullback]:
    inputs = LinearInputs(**arrays)
    gradient_names = tuple(name for name in GRADIENT_NAMES if name in names)
    gradient_params = params.replace(gradient_names=gradient_names)
    if gradient_names and _can_precompute_gradients(inputs):
        outputs = _bind_with_gradients(gradient_params, inputs)
        unit_gradients = {name: outputs.pop(0) for name in gradient_names}
    else:
        outputs, unit_gradients = _bind_forward(params, inputs), {}
    statistics, total = _unpack_results(params, outputs)

    def sum_losses(factors: Arrays, statistics: RowStatistics) -> Array:
        return sum_token_losses(inputs._replace(**factors), statistics, params.token_rank)

    if total is not None:
        factors = {name: arrays[name] for name in names if name not in gradient_names}
        _, pull_back_total = jax.vjp(sum_losses, factors, statistics._replace(argmax=None))

    def pull_back(cotangents: Results) -> Arrays:
        (fields, total_cotangent), gradients = cotangents, {}
        if total_cotangent is not None:
            gradients, loss_fields = pull_back_total(total_cotangent)
            fields = fields if unit_gradients else jax.tree.map(jnp.add, fields, loss_fields)
        if gradient_names:
            # JAX omits this call if only the sum has a cotangent and its gradients are precomputed.
            terms = _bind_backward(
                gradient_params,
                inputs._replace(weights=None, label_smoothing=None, z_loss=None),
                statistics.row_max,
                cotangents=params.unpack_cotangents(fields),
            )
            gradients |= zip(gradient_names, terms, strict=True)
        for name, unit_gradient in unit_gradients.items():
            assert total_cotangent is not None
            factor = jnp.expand_dims(
                total_cotangent, range(total_cotangent.ndim, unit_gradient.ndim)
            )
            product = multiply_no_nan(factor, unit_gradient.astype(factor.dtype))
            gradients[name] += product.astype(unit_gradient.dtype)
        return {name: gradient.astype(arrays[name].dtype) for name, gradient in gradients.items()}

    return (statistics, total), pull_back


def _run_differentiable(params: LinearParams, inputs: LinearInputs) -> list[Array]:
    return jax.tree.leaves(_apply_with_custom_vjp(params, get_present_fields(inputs)))


_apply_with_custom_vjp = define_custom_vjp(project_and_reduce, _compute_vjp)
_define_primitive = functools.partial(
    PrimitiveDefinition,
    get_signature=_get_signature,
    xla_impl=_compute_outputs,
    select_kernel=None,
    run_on_shard=_run_on_shard,
    tune_xla_impl={"cuda": _enlarge_chunks},
    needs_auto_axes=True,
)
_bind_forward = define_primitive(
    _define_primitive("linear_cross_entropy", "forward", differentiable_impl=_run_differentiable)
)
_bind_with_gradients = define_primitive(
    _define_primitive("linear_cross_entropy_and_grad", "forward")
)
_bind_backward = define_primitive(_define_primitive("linear_cross_entropy_grad", "backward"))
