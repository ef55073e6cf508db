"""The JAX code around the kernel that splits a long cache of keys among blocks.

The query heads of a group become further queries of one head, so that a key is read once for all.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked
from jaxsoftmax._ops.attention.params import AttentionArrays, AttentionParams
from jaxsoftmax._ops.attention.xla import build_combined_mask, find_valid_queries


def find_uniform_rows(params: AttentionParams, arrays: AttentionArrays) -> Array:
    """Marks the queries with no key, in the rank of the logits. There must be some mask."""
    mask = build_combined_mask(params, arrays)
    assert mask is not None
    return fill_masked(find_valid_queries(arrays), ~mask.any(-1, keepdims=True), False)


def pack_operand(arrays: AttentionArrays, operand: Array) -> Array:
    """Merges the group and query dimensions of an array in the rank of the logits."""
    *leading, group_size, query_count, key_count = operand.shape
    if group_size == query_count == 1:
        return operand
    shape = *leading, arrays.query.shape[-2], arrays.query.shape[-4], key_count
    return jnp.broadcast_to(operand, shape).reshape(*leading, 1, -1, key_count)


def pack_groups(params: AttentionParams, arrays: AttentionArrays) -> AttentionArrays:
    """Returns a problem with groups of one head. Its mask includes windows and segments."""
    operands = {
        "mask": build_combined_mask(params, arrays._replace(key_length=None)),
        "bias": arrays.bias,
        "dropout_mask": arrays.dropout_mask,
    }
    *batch, _, key_head_count, _, head_dim = arrays.query.shape
    query = jnp.moveaxis(arrays.query, -2, -4).reshape(*batch, -1, key_head_count, 1, head_dim)
    return AttentionArrays(query, arrays.key, arrays.value, arrays.scale)._replace(
        key_length=arrays.key_length,
        **{name: pack_operand(arrays, each) for name, each in operands.items() if each is not None},
    )


def unpack_groups(arrays: AttentionArrays, result: Array) -> Array:
    """Converts a result of the kernel to [split, batch..., key head, group, query, feature]."""
    *batch, query_count, key_head_count, group_size, _ = arrays.query.shape
    result = result.reshape(-1, *batch, group_size, query_count, key_head_count, result.shape[-1])
    return jnp.moveaxis(result, -2, -4)


def merge_splits(
    arrays: AttentionArrays,
    sink: Array | None,
    is_uniform_row: Array | None,
    outputs: Array,
    maxima: Array,
    sums: Array,
) -> list[Array]:
    """The online softmax merge, which also adds the sink. Returns `ForwardResults`."""
    sink = jnp.asarray(-np.inf if sink is None else sink, np.float32)
    sink = fill_masked(find_valid_queries(arrays), sink, -np.inf)
    maxima = jnp.where(sums == 0, -np.inf, maxima)
    row_max = jnp.maximum(maxima.max(0), sink)
    row_max = jnp.where(row_max == -np.inf, 0, row_max)
    weights = sums * jnp.exp(maxima - row_max[None])
    row_sum = weights.sum(0) + jnp.exp(sink - row_max)
    if is_uniform_row is not None:  # Each split then holds its part of the mean.
        weights = jnp.where(is_uniform_row[None], 1, weights)
    output = (outputs * weights).sum(0) / jnp.where(row_sum == 0, 1, row_sum)
    output, row_max, row_sum = (jnp.moveaxis(each, -2, -4) for each in (output, row_max, row_sum))
    return [output.astype(arrays.query.dtype), row_max[..., 0], row_sum[..., 0]]
