"""Checks the array arguments of attention, before any of them is traced or broadcast."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core.validation import INT32_MAX, convert_to_array, is_broadcastable, would_wrap

BATCH_INDEX_NAMES = ("query_offset", "query_seq_lengths", "key_value_seq_lengths")


def check_arguments(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, segment_ids: Any, **optional: Any
) -> dict[str, Any]:
    """Returns the arguments that are not None as arrays, with `segment_ids` as two of them."""
    arguments = {name: each for name, each in optional.items() if each is not None}
    for name in BATCH_INDEX_NAMES:
        if would_wrap(arguments.get(name)):
            arguments[name] = np.clip(arguments[name], -INT32_MAX, INT32_MAX).astype(np.int32)
    arguments |= {"query": query, "key": key, "value": value}
    arrays = {name: convert_to_array(name, each) for name, each in arguments.items()}
    _check_sequences(arrays["query"], arrays["key"], arrays["value"])
    batch = get_batch_shape(arrays)
    for name, shape in (("scale", ()), ("sink", arrays["query"].shape[-2:-1])):
        if name in arrays and arrays[name].shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {arrays[name].shape}")
    for name in optional:
        if jnp.iscomplexobj(arrays.get(name, 0)) and not jnp.iscomplexobj(arrays["query"]):
            raise ValueError(f"{name} must be real where query is, got dtype {arrays[name].dtype}")
    for name in BATCH_INDEX_NAMES:
        if name in arrays:
            _check_indices(name, arrays[name], batch)
    if segment_ids is not None:
        for name, ids in zip(("query", "key"), _convert_segment_ids(segment_ids), strict=True):
            length = arrays[name].shape[-3]
            _check_indices("segment_ids", ids, (*batch, length), exact_rank=1)
            arrays[f"{name}_ids"] = ids
    return arrays


def get_batch_shape(arrays: dict[str, Array]) -> tuple[int, ...]:
    """Returns the batch shape that the query, the bias and the mask broadcast to."""
    *batch, queries, heads, _ = arrays["query"].shape
    logits_shape = (*batch, heads, queries, arrays["key"].shape[-3])
    for name in filter(arrays.__contains__, ("bias", "mask")):
        shape = arrays[name].shape
        rank = max(len(shape), len(logits_shape))
        padded, full = ((1,) * (rank - len(each)) + each for each in (shape, logits_shape))
        enlarged = (
            *(b if a == 1 else a for a, b in zip(full[:-3], padded, strict=False)),
            *full[-3:],
        )
        if not is_broadcastable(shape, enlarged):
            raise ValueError(f"{name} must broadcast to {logits_shape}, got shape {shape}")
        logits_shape = enlarged
    return logits_shape[:-3]


def _check_sequences(query: Array, key: Array, value: Array) -> None:
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim) < 3 or query.shape[:-3] != key.shape[:-3]:
        raise ValueError(f"query and key must be [batch..., length, heads, head_dim], {shapes}")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query and key must have the same head_dim, {shapes}")
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"key and value may differ in head_dim only, {shapes}")
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"the heads of query must be a multiple of those of key, {shapes}")


def _check_indices(name: str, array: Array, shape: tuple[int, ...], exact_rank: int = 0) -> None:
    """`array` must broadcast to `shape`, and equal it in the last `exact_rank` dimensions."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    is_exact = array.shape[::-1][:exact_rank] == shape[::-1][:exact_rank]
    if not (is_exact and is_broadcastable(array.shape, shape)):
        raise ValueError(f"{name} must broadcast to {shape}, got shape {array.shape}")


def _convert_segment_ids(ids: Any) -> list[Array]:
    is_list_of_arrays = isinstance(ids, list) and all(getattr(each, "ndim", 0) for each in ids)
    pair = ids if isinstance(ids, tuple) or is_list_of_arrays else (ids, ids)
    if len(pair) != 2:
        raise ValueError(f"segment_ids must be an array or a pair, got {len(pair)} items")
    if not would_wrap(pair):
        pair = [convert_to_array("segment_ids", each) for each in pair]
        if not any(each.dtype in (np.int64, np.uint64) for each in pair):
            return pair
    # Only equality matters, so the rank of a 64-bit id among all ids can replace it.
    xp = np if would_wrap(pair) else jnp
    sorted_ids = xp.sort(xp.concatenate([xp.ravel(each) for each in pair]))
    return [jnp.asarray(xp.searchsorted(sorted_ids, each), np.int32) for each in pair]
