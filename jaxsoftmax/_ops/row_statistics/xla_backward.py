"""The gradient of `RowStatistics` in pure JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.arrays import fill_masked
from jaxsoftmax._core.autodiff import Arrays
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._ops.row_statistics.merge import subtract_max
from jaxsoftmax._ops.row_statistics.params import (
    SHIFTED_LOGIT_UNIT,
    RowInputs,
    StatisticsKind,
    StatisticsParams,
)
from jaxsoftmax._ops.row_statistics.xla_terms import (
    ColumnSlice,
    build_column_indices,
    build_weight_mask,
    get_weights,
    mask_ignored_rows,
    shift_in_units,
    weight_by_exp,
)
from jaxsoftmax._rowwise.masking import combine_masks
from jaxsoftmax._rowwise.transforms import backpropagate_transforms, transform_logits


def compute_backward(
    params: StatisticsParams, inputs: RowInputs, row_max: Array, target_max: Any, *cotangents: Array
) -> list[Array]:
    mask = mask_ignored_rows(params, inputs)
    if params.is_tuned_for_cpu:
        # LLVM does not vectorize short rows around a select whose condition is uniform over a row.
        # So ignored rows get cotangents of 0, and need a mask only for a NaN in the transforms.
        is_used = mask_ignored_rows(params, inputs._replace(mask=None))
        cotangents = tuple(fill_masked(is_used, each, 0) for each in cotangents)
        mask = inputs.mask if inputs.scale is None and params.softcap is None else mask
        # XLA would otherwise repeat each row's arithmetic for every element.
        row_max, cotangents = jax.tree.map(jax.lax.optimization_barrier, (row_max, cotangents))
    cotangent, operands = params.pack_statistics(cotangents), inputs.operands
    logits = transform_logits(params, operands, inputs.logits, mask)
    shifted = subtract_max(logits.values, row_max)
    if params.is_tuned_for_cpu:
        # A row with a NaN logit has a cotangent of NaN or 0, which a finite factor preserves.
        gradient = cotangent.sum_exp_minus_one * jnp.exp(jnp.where(shifted <= 0, shifted, 0))
    else:
        gradient = multiply_no_nan(cotangent.sum_exp_minus_one, jnp.exp(shifted))
    if inputs.labels is not None:
        is_label = build_column_indices(params, inputs) == inputs.labels
        gradient = jnp.where(is_label, cotangent.label_logit, gradient)
    if params.kind == StatisticsKind.ENTROPY:
        gradient += multiply_no_nan(cotangent.entropy_sum, weight_by_exp(shifted, shifted + 1))

    target_gradients: Arrays = {}
    if inputs.targets is None:
        gradient += cotangent.shifted_logit_sum * SHIFTED_LOGIT_UNIT
    elif params.kind == StatisticsKind.SOFT_LABELS:
        columns = ColumnSlice(logits.values, inputs.targets, mask, None, row_max=row_max)
        gradient += multiply_no_nan(
            cotangent.shifted_logit_sum * SHIFTED_LOGIT_UNIT, get_weights(columns)
        )
        slope = multiply_no_nan(cotangent.shifted_logit_sum, shift_in_units(columns))
        target_gradients["logits"] = fill_masked(
            build_weight_mask(columns), slope + cotangent.weight_sum, 0
        )
    else:
        targets = transform_logits(params, operands, inputs.targets, mask)
        shifted_targets = targets.values - target_max
        weights = jnp.exp(shifted_targets)
        gradient -= multiply_no_nan(cotangent.divergence_sum, weights)
        slopes = weight_by_exp(shifted_targets, shifted_targets - shifted + 1)
        target_gradient = multiply_no_nan(cotangent.divergence_sum, slopes) + multiply_no_nan(
            cotangent.target_sum_exp_minus_one, weights
        )
        is_weighted = combine_masks(mask, weights != 0)
        target_gradients = backpropagate_transforms(
            params, operands, targets, is_weighted, target_gradient
        )

    gradients = backpropagate_transforms(params, operands, logits, mask, gradient)
    if "scale" in target_gradients:
        gradients["scale"] += target_gradients["scale"]
    if inputs.targets is not None:
        gradients["targets"] = target_gradients["logits"]
    return [
        gradients[name].astype(getattr(inputs, name).dtype) for name in params.differentiated_inputs
    ]
