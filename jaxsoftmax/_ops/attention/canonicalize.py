"""Converts checked arguments to `AttentionArrays`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import get_accumulator_dtype
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.partitioning import get_spec_axes, unify_types
from jaxsoftmax._core.validation import convert_to_indices
from jaxsoftmax._ops.attention.arguments import BATCH_INDEX_NAMES, get_batch_shape
from jaxsoftmax._ops.attention.params import AttentionArrays, AttentionParams, get_labels
from jaxsoftmax._rowwise.masking import find_additive_rows

_MAX_INDEX = 2**30  # Beyond any length, and far enough from overflow to add a position.
# The dimensions of the arguments, whose heads are not yet split into groups.
_DIMS = {
    "query": ("query", "head", "feature"),
    "key": ("key", "head", "feature"),
    "value": ("key", "head", "feature"),
}
_OPERAND_DIMS = ("head", "query", "key")


@jit_always(0, 1)
def canonicalize_arrays(
    params: AttentionParams, broadcast_dropout: bool, arguments: dict[str, Any]
) -> AttentionArrays:
    batch = get_batch_shape(arguments)
    arrays = {
        name: jnp.broadcast_to(arguments[name], (*batch, *arguments[name].shape[-3:])).astype(
            params.logit_dtype
        )
        for name in _DIMS
    }
    query_count, head_count, _ = arrays["query"].shape[-3:]
    key_count = arrays["key"].shape[-3]
    operands = _convert_operands(params, arguments, len(batch) + 3)
    has_positions = params.window_left is not None or params.window_right is not None
    if not has_positions:
        operands.pop("query_offset", None)
    elif query_count == 1 != key_count and "query_offset" not in operands:
        operands["query_offset"] = _find_last_key(operands, key_count)
    if "dropout_rng" in arguments:
        shape = (1,) * (len(batch) + 1) if broadcast_dropout else (*batch, head_count)
        operands["dropout_mask"] = jax.random.bernoulli(
            arguments["dropout_rng"], params.keep_probability, (*shape, query_count, key_count)
        )
    return _group_heads(_unify_shardings(arrays | operands))


def _convert_operands(
    params: AttentionParams, arguments: dict[str, Any], rank: int
) -> dict[str, Array]:
    """Returns arrays of `rank` that broadcast against `[batch..., heads, queries, keys]`."""
    dtype, head_dim = get_accumulator_dtype(params.logit_dtype), arguments["query"].shape[-1]
    scale = arguments.get("scale")
    if scale is None:
        is_symbolic = jax.export.is_symbolic_dim(head_dim)
        scale = jnp.asarray(head_dim, dtype) ** -0.5 if is_symbolic else max(head_dim, 1) ** -0.5
    operands = {"scale": jnp.asarray(scale, dtype)}
    if (bias := arguments.get("bias")) is not None:
        operands["bias"] = bias.astype(bias.dtype if bias.dtype == params.logit_dtype else dtype)
    if (sink := arguments.get("sink")) is not None:
        operands["sink"] = sink.astype(dtype)[:, None, None]
    if (mask := arguments.get("mask")) is not None:
        operands["mask"] = mask.astype(bool)
        if (is_additive := find_additive_rows(mask, rank, (rank - 1,))) is not None:
            operands["is_additive"] = is_additive
    if "query_ids" in arguments:
        operands["query_ids"] = arguments["query_ids"].astype(np.int32)[..., None, :, None]
        operands["key_ids"] = arguments["key_ids"].astype(np.int32)[..., None, None, :]
    fields = "query_offset", "query_length", "key_length"
    for name, field in zip(BATCH_INDEX_NAMES, fields, strict=True):
        if name in arguments:
            indices = convert_to_indices(name, arguments[name]).clip(-_MAX_INDEX, _MAX_INDEX)
            operands[field] = indices.astype(np.int32)[..., None, None, None]
    return {name: jax.lax.broadcast_to_rank(array, rank) for name, array in operands.items()}


def _find_last_key(operands: dict[str, Array], key_count: int) -> Array:
    """Returns the position of a single query, which in decoding is the last key of the cache."""
    if "mask" not in operands and "key_length" not in operands:
        raise ValueError(
            f"is_causal and local_window_size need the position of the query among {key_count} "
            "keys: pass query_offset, or a mask or key_value_seq_lengths that ends at the query"
        )
    keys = jax.lax.broadcast_to_rank(jnp.arange(key_count, dtype=np.int32), operands["scale"].ndim)
    is_kept = operands.get("mask", True) & (keys < operands.get("key_length", key_count))
    return jnp.where(is_kept, keys, -1).max((-3, -1), keepdims=True, initial=-1)


def _unify_shardings(arrays: dict[str, Array]) -> dict[str, Array]:
    """On an Explicit mesh, gives each shard of the query's heads the key heads that it needs."""

    def unify_arrays(unlabeled_heads: tuple[str, ...]) -> dict[str, Array]:
        labels = {}
        for name, array in arrays.items():
            dims = _DIMS.get(name, _OPERAND_DIMS)
            dims = ("key", "key_head", "feature") if name in unlabeled_heads else dims
            labels[name] = get_labels(array.shape, dims)
        return unify_types(arrays, labels, ("key", "key_head", "feature"))

    sharding = jax.typeof(unify_arrays(("key", "value"))["query"]).sharding
    shard_count = math.prod(sharding.mesh.shape[name] for name in get_spec_axes(sharding.spec[-2]))
    key_head_count = arrays["key"].shape[-2]
    if shard_count > 1 and key_head_count > 1 and key_head_count % shard_count:
        arrays = unify_arrays(("key", "value"))
        repetitions = shard_count // math.gcd(shard_count, key_head_count)
        for name in ("key", "value"):
            *leading, _, feature_count = arrays[name].shape
            repeated = jnp.stack([arrays[name]] * repetitions, -2)
            arrays[name] = repeated.reshape(*leading, -1, feature_count)
    return unify_arrays(())


def _group_heads(arrays: dict[str, Array]) -> AttentionArrays:
    head_count, key_head_count = arrays["query"].shape[-2], arrays["key"].shape[-2]

    def split_heads(array: Array, axis: int) -> Array:
        is_broadcast = array.shape[axis] == 1
        sizes = (1, 1) if is_broadcast else (key_head_count, head_count // key_head_count)
        return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])

    operands = {name: split_heads(each, -3) for name, each in arrays.items() if name not in _DIMS}
    query = split_heads(arrays["query"], -2)
    return AttentionArrays(query, arrays["key"], arrays["value"], **operands)
