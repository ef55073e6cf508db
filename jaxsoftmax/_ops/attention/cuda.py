"""Attention and its gradient as FFI calls of the kernels in cuda/attention/."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked, sum_to_type, upcast
from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.device import Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import round_up
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._ops.attention import decoding, kernel_selection
from jaxsoftmax._ops.attention.kernel_selection import Problem
from jaxsoftmax._ops.attention.mask_encoding import encode_masks, split_into_cells
from jaxsoftmax._ops.attention.params import (
    SEQUENCE_NAMES,
    AttentionArrays,
    AttentionParams,
    ForwardResults,
)
from jaxsoftmax._ops.attention.xla import find_valid_queries

_MATRIX_INSTRUCTIONS = {"sm80": "mma.sync", "sm90": "wgmma"}
_UNBOUNDED_WINDOW = 2**40
_TF32_BITS = np.uint32(0xFFFFE000)


def select_kernel(
    params: AttentionParams, device: Device, arrays: Any, *backward_avals: Any
) -> Kernel | Fallback:
    problem = Problem.from_arrays(arrays)
    if fallback := kernel_selection.find_fallback(params, device, problem):
        return fallback
    arithmetic = kernel_selection.get_arithmetic(params).name
    if split_count := kernel_selection.choose_key_split_count(params, device, problem):
        return Kernel(
            f"fused mma.sync in {arithmetic}, split keys",
            functools.partial(_run_split_forward, split_count, params, problem),
        )
    family = kernel_selection.choose_kernel_family(params, device)
    run = functools.partial(_run_backward, device) if backward_avals else _run_forward
    return Kernel(
        f"fused {_MATRIX_INSTRUCTIONS[family]} in {arithmetic}",
        functools.partial(run, family, params, problem),
    )


def _run_forward(
    family: str, params: AttentionParams, problem: Problem, arrays: AttentionArrays
) -> list[Array]:
    query, key, value = (_flatten_sequence(problem, each) for each in _get_sequences(arrays))
    sink = _combine_sink(arrays)
    statistic = jax.ShapeDtypeStruct(query.shape[:-1], np.float32)
    output_type = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)
    result_types = [output_type, statistic, statistic, *[output_type] * params.saves_remainder]
    results = _call_kernel(
        "attention", family, params, problem, arrays, [query, key, value], result_types, sink=sink
    )
    shape = arrays.query.shape[:-1]
    output, *remainder = (
        each[..., : problem.value_head_dim].reshape(*shape, -1)
        for each in (results[0], *results[3:])
    )
    return [output, results[1].reshape(shape), results[2].reshape(shape), *remainder]


def _run_split_forward(
    split_count: int, params: AttentionParams, problem: Problem, arrays: AttentionArrays
) -> list[Array]:
    is_uniform_row, operands = None, {}
    if _may_have_uniform_rows(params, arrays):
        is_uniform_row = decoding.find_uniform_rows(params, arrays)
        operands = {"is_uniform": decoding.pack_operand(arrays, is_uniform_row).astype(np.int32)}
    packed = decoding.pack_groups(params, arrays)
    problem = Problem.from_arrays(packed)
    params = dataclasses.replace(
        params, window_left=None, window_right=None, is_uniform=is_uniform_row is not None
    )
    sequences = query, _, value = [
        _flatten_sequence(problem, each) for each in _get_sequences(packed)
    ]
    statistic = jax.ShapeDtypeStruct((split_count * len(query), *query.shape[1:-1]), np.float32)
    output_type = jax.ShapeDtypeStruct((*statistic.shape, value.shape[-1]), query.dtype)
    # The outputs of the splits can cancel, so they need their remainders.
    result_types = [output_type, statistic, statistic, *[output_type] * (query.dtype.itemsize == 2)]
    output, row_max, row_sum, *remainder = _call_kernel(
        "attention",
        "sm80",
        params,
        problem,
        packed,
        sequences,
        result_types,
        splits_keys=True,
        **operands,
    )
    output = sum(map(upcast, remainder), upcast(output))[..., : problem.value_head_dim]
    partials = (
        decoding.unpack_groups(arrays, each)
        for each in (output, row_max[..., None], row_sum[..., None])
    )
    return decoding.merge_splits(arrays, _combine_sink(arrays), is_uniform_row, *partials)


def _combine_sink(arrays: AttentionArrays) -> Array | None:
    """For an additive mask, a NaN sink reaches the output without another pass over it."""
    if arrays.is_additive is None:
        return arrays.sink
    sink = -np.inf if arrays.sink is None else arrays.sink
    return jnp.where(arrays.is_additive, np.float32(np.nan), sink)


def _compute_delta(params: AttentionParams, saved: ForwardResults, cotangent: Array) -> Array:
    """Returns the sum of each query's probabilities times their cotangents.

    The kernels subtract it from those cotangents, where it can cancel most of them. So it needs the
    output before its rounding, and the cotangent as the tensor cores see it.
    """
    output = upcast(saved.output)
    if saved.output_remainder is not None:
        output += upcast(saved.output_remainder)
    if kernel_selection.get_arithmetic(params).name == "tf32":
        scaled = cotangent * get_extension().attention.tf32_rounding_factor
        cotangent = (scaled.view(np.uint32) & _TF32_BITS).view(np.float32)
    # Fused with its consumer, the sum would be a serial loop with uncoalesced reads.
    return jax.lax.optimization_barrier((output * upcast(cotangent)).sum(-1))


def _run_backward(
    device: Device,
    family: str,
    params: AttentionParams,
    problem: Problem,
    arrays: AttentionArrays,
    saved: ForwardResults,
    cotangent: Array,
    logsumexp_cotangent: Array,
) -> list[Array]:
    names, is_empty = params.differentiated_inputs, saved.row_sum == 0
    delta = _compute_delta(params, saved, cotangent) - logsumexp_cotangent
    delta, log_sum = jnp.where(is_empty, 0, delta), jnp.log(jnp.where(is_empty, 1, saved.row_sum))
    row_max = jnp.where(is_empty, np.inf, saved.row_max)
    is_uniform = fill_masked(find_valid_queries(arrays), _convert_to_logit_rank(is_empty), False)
    # The fields of RowStatistics.
    fields = row_max, log_sum * math.log2(math.e), -delta * params.keep_probability
    statistics = jnp.stack(
        [*fields, jnp.moveaxis(is_uniform[..., 0], -1, -3).astype(np.float32)], -1
    )

    sequences = [_flatten_sequence(problem, each) for each in _get_sequences(arrays)]
    flat_cotangent = _flatten_sequence(problem, cotangent)
    split_count = kernel_selection.choose_query_split_count(device, problem)
    result_types = [
        jax.ShapeDtypeStruct((count * len(each), *each.shape[1:]), each.dtype)
        for count, each in zip((1, split_count, split_count), sequences, strict=True)
    ]
    if "bias" in names and arrays.bias is not None:
        flatten_bias = functools.partial(_flatten_operand, problem)
        flat_shape = jax.eval_shape(flatten_bias, arrays.bias).shape
        shape = kernel_selection.choose_bias_gradient_shape(device, problem, flat_shape)
        is_complete = math.prod(shape) == arrays.bias.size
        result_types.append(
            jax.ShapeDtypeStruct(shape, arrays.bias.dtype if is_complete else np.float32)
        )
    results = _call_kernel(
        "attention_grad",
        family,
        params,
        problem,
        arrays,
        [*sequences, flat_cotangent, statistics],
        result_types,
        has_uniform_row=split_into_cells(is_uniform, -2).any(-2).astype(np.int32)
        if _may_have_uniform_rows(params, arrays)
        else None,
    )

    gradients = {
        name: _sum_splits(result, getattr(arrays, name))
        for name, result in zip(SEQUENCE_NAMES, results, strict=False)
    }
    if "scale" in names:  # The kernel has then left the scale out of the query's gradient.
        unscaled = upcast(gradients["query"])
        terms = multiply_no_nan(unscaled, upcast(arrays.query))
        gradients["scale"] = sum_to_type(arrays.scale, terms, arrays.scale.dtype)
        gradients["query"] = (unscaled * arrays.scale).astype(params.logit_dtype)
    if "sink" in names and arrays.sink is not None:
        row_max, log_sum, delta = map(_convert_to_logit_rank, (row_max, log_sum, delta))
        terms = -delta * jnp.exp(arrays.sink - row_max - log_sum)
        gradients["sink"] = sum_to_type(arrays.sink, terms, arrays.sink.dtype)
    if "bias" in names and arrays.bias is not None:

        def expand_bias(bias: Array) -> Array:
            return jnp.broadcast_to(flatten_bias(bias.astype(results[3].dtype)), shape)

        (gradients["bias"],) = jax.linear_transpose(expand_bias, arrays.bias)(results[3])
    return [gradients[name] for name in names]


def _get_sequences(arrays: AttentionArrays) -> tuple[Array, Array, Array]:
    """Returns the query, key and value, each with a dimension for the group."""
    return arrays.query, arrays.key[..., None, :], arrays.value[..., None, :]


def _convert_to_logit_rank(statistic: Array) -> Array:
    return jnp.moveaxis(statistic, -3, -1)[..., None]


def _flatten_sequence(problem: Problem, array: Array) -> Array:
    length, _, _, feature_count = array.shape[-4:]
    padding = round_up(feature_count, get_extension().attention.feature_multiple) - feature_count
    array = array.reshape(*problem.flat_logit_shape[:2], length, -1, feature_count)
    return jnp.pad(array, [(0, 0)] * 4 + [(0, padding)])


def _sum_splits(partial_sums: Array, primal: Array) -> Array:
    """Undoes `_flatten_sequence` on a gradient, whose leading dimension may hold several splits."""
    splits = partial_sums[..., : primal.shape[-1]].reshape(-1, *primal.shape)
    return splits[0] if len(splits) == 1 else upcast(splits).sum(0).astype(primal.dtype)


def _flatten_operand(problem: Problem, array: Array) -> Array:
    """Merges dimensions to those of `flat_logit_shape`, and broadcasts only where that needs it."""
    batch, start = problem.batch_shape, 0
    groups = []
    for sizes in (batch[:-1], batch[-1:], (problem.key_head_count, problem.group_size)):
        own_sizes, start = array.shape[start : start + len(sizes)], start + len(sizes)
        groups.append(own_sizes if math.prod(own_sizes) == 1 else sizes)
    array = jnp.broadcast_to(array, (*sum(groups, ()), *array.shape[-2:]))
    return array.reshape(*map(math.prod, groups), *array.shape[-2:])


def _may_have_uniform_rows(params: AttentionParams, arrays: AttentionArrays) -> bool:
    """A causal mask alone leaves key 0 to every query."""
    masks = arrays.mask, arrays.bias, arrays.key_ids, arrays.query_offset, params.window_left
    return params.is_uniform and any(each is not None for each in masks)


def _call_kernel(
    target: str,
    family: str,
    params: AttentionParams,
    problem: Problem,
    arrays: AttentionArrays,
    arguments: Sequence[Array],
    result_types: Sequence[jax.ShapeDtypeStruct],
    splits_keys: bool = False,
    **extra_operands: Array | None,
) -> list[Array]:
    names = "scale", "bias", "query_length", "key_length", "query_offset"
    by_name = {name: getattr(arrays, name) for name in names} | encode_masks(arrays)
    operands = {
        get_extension().attention.Operand[name].value: _flatten_operand(problem, array)
        for name, array in (by_name | extra_operands).items()
        if array is not None
    }
    left, right = (
        np.int64(_UNBOUNDED_WINDOW if size is None else size)
        for size in (params.window_left, params.window_right)
    )
    results = jax.ffi.ffi_call(f"jaxsoftmax_{target}", result_types)(
        *arguments,
        *(operands[index] for index in sorted(operands)),
        arithmetic=np.int32(kernel_selection.get_arithmetic(params).value),
        family=np.int32(get_extension().attention.KernelFamily[family].value),
        operand_mask=np.int32(sum(1 << index for index in operands)),
        window_left=left,
        window_right=right,
        softcap=np.float32(params.softcap or 0),
        dropout_factor=np.float32(1 / params.keep_probability),
        has_uniform_rows=np.bool_(_may_have_uniform_rows(params, arrays)),
        omits_query_scale=np.bool_("scale" in params.differentiated_inputs),
        splits_keys=np.bool_(splits_keys),
    )
    # XLA could otherwise place a result in a slice that is unaligned, or overlaps an argument.
    return [jax.lax.optimization_barrier(each) for each in results]
