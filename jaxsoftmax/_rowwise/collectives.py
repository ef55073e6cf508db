"""Reductions over rows that continue on other devices, or along the axis of a named vmap."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax import Array


class RowShards(NamedTuple):
    names: tuple[Hashable, ...] = ()
    axes: tuple[int, ...] = ()  # Of the array: vmap converts its axis name to one.
    size: int = 1  # The number of shards of a row.


def get_row_shards(names: tuple[Hashable, ...]) -> RowShards:
    try:
        return RowShards(names, size=jax.lax.axis_size(names))
    except NameError:
        raise ValueError(
            f"axis_name must name axes of a shard_map or vmap around the call, got {names}"
        ) from None


def all_reduce_sum(shards: RowShards, array: Array) -> Array:
    array = array.sum(shards.axes, keepdims=True)
    return jax.lax.psum(array, shards.names) if shards.names else array


def all_reduce_max(shards: RowShards, array: Array) -> Array:
    """The result has no derivative."""
    array = jax.lax.stop_gradient(array).max(shards.axes, keepdims=True)
    return jax.lax.pmax(array.real, shards.names).astype(array.dtype) if shards.names else array
