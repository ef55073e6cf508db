"""The per-element terms and masks that both pure-JAX passes of `RowStatistics` use."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import broadcast_against, fill_masked, upcast
from jaxsoftmax._ops.row_statistics.params import (
    SHIFTED_LOGIT_UNIT,
    RowInputs,
    StatisticsParams,
)
from jaxsoftmax._rowwise.masking import build_iota, combine_masks


class ColumnSlice(NamedTuple):
    """All columns of the rows, or one."""

    values: Array  # On a CPU, this may keep the 16 bits of the logits.
    targets: Any  # Transformed like the logits, if they are logits.
    mask: Array | None
    column_indices: Any
    is_guarded: bool = True  # Whether infinite logits get their own selects.
    row_max: Any = None
    target_max: Any = None


def weight_by_exp(shifted: Array, terms: Array) -> Array:
    """Returns `exp(shifted) * terms`, which is 0 with all derivatives where the first factor is."""
    weights = jnp.exp(shifted)
    return weights * jnp.where(weights == 0, 0, terms)


def build_weight_mask(columns: ColumnSlice) -> Array | None:
    """Omits the masked elements, and the soft labels for which `0 * log(0)` is 0."""
    if columns.targets is None or not columns.is_guarded:
        return columns.mask
    return combine_masks(columns.mask, (columns.targets != 0) | (columns.values != -np.inf))


def get_weights(columns: ColumnSlice) -> Array:
    weights = jnp.ones_like(upcast(columns.values)) if columns.targets is None else columns.targets
    return fill_masked(build_weight_mask(columns), upcast(weights), 0)


def shift_in_units(columns: ColumnSlice) -> Array:
    # XLA would move a common factor out of an unrolled sum, which could then overflow.
    shifted = upcast(columns.values) * SHIFTED_LOGIT_UNIT - columns.row_max * SHIFTED_LOGIT_UNIT
    return fill_masked(build_weight_mask(columns), shifted, 0)


def mask_ignored_rows(params: StatisticsParams, inputs: RowInputs) -> Array | None:
    if inputs.labels is None or params.ignored_label is None:
        return inputs.mask
    return combine_masks(inputs.mask, inputs.labels != params.ignored_label)


def build_column_indices(params: StatisticsParams, inputs: RowInputs) -> Array:
    dtype = np.int32 if inputs.labels is None else inputs.labels.dtype
    # Unlike a gather, a comparison with these fuses with the other sums and can be partitioned.
    return broadcast_against(build_iota(inputs.logits.shape, params.axes, dtype), inputs.logits)
