"""The static parameters and the arrays of an attention call, in canonical form."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.definition import Implementation, Labels

SEQUENCE_NAMES = ("query", "key", "value")
# The dimensions of each kind of array, after the batch dimensions.
QUERY_DIMS = ("query", "key_head", "group", "feature")
KEY_DIMS = ("key", "key_head", "feature")
VALUE_DIMS = ("key", "key_head", "value_feature")
OUTPUT_DIMS = ("query", "key_head", "group", "value_feature")
STATISTIC_DIMS = ("query", "key_head", "group")
LOGIT_DIMS = ("key_head", "group", "query", "key")


class AttentionArrays(NamedTuple):
    """The arrays after `value` have the rank of the logits, and broadcast against them."""

    query: Array
    key: Array
    value: Array
    scale: Array
    bias: Array | None = None
    sink: Array | None = None
    mask: Array | None = None  # Boolean, as are the next two.
    dropout_mask: Array | None = None
    is_additive: Array | None = None  # The queries that give NaN, for a negative mask entry.
    query_ids: Array | None = None
    key_ids: Array | None = None
    query_length: Array | None = None
    key_length: Array | None = None
    query_offset: Array | None = None


class ForwardResults(NamedTuple):
    output: Array
    row_max: Array
    row_sum: Array  # Of exp(logit - row_max). Both are 0 for a query with no key.
    output_remainder: Array | None = None  # What the rounding of `output` discards.

    def compute_logsumexp(self) -> Array:
        is_empty = self.row_sum == 0
        log_sum = jnp.log(jnp.where(is_empty, 1, self.row_sum))
        return jnp.where(is_empty, -np.inf, self.row_max + log_sum)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionParams:
    op: str = "attention"
    logit_dtype: np.dtype  # Of the query, the key and the value.
    implementation: Implementation
    precision: jax.lax.PrecisionLike
    softcap: float | None
    # Position p keeps the keys from p - window_left to p + window_right. None is unbounded.
    window_left: int | None
    window_right: int | None
    keep_probability: float
    is_uniform: bool  # Whether a query with no key gives the mean of the values, or zeros.
    return_residual: bool
    differentiated_inputs: tuple[str, ...] = ()

    @property
    def saves_remainder(self) -> bool:
        return bool(self.differentiated_inputs) and self.logit_dtype.itemsize == 2


def get_labels(shape: tuple[int, ...], dims: tuple[str, ...]) -> Labels:
    names = (*(f"batch_{axis}" for axis in range(len(shape) - len(dims))), *dims)
    return tuple(None if size == 1 else name for size, name in zip(shape, names, strict=True))


def get_input_dims(name: str) -> tuple[str, ...]:
    return {"query": QUERY_DIMS, "key": KEY_DIMS, "value": VALUE_DIMS}.get(name, LOGIT_DIMS)
