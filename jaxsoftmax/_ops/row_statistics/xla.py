"""`RowStatistics` in pure JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import broadcast_against, create_reduced_zeros, fill_masked, upcast
from jaxsoftmax._core.validation import INT32_MAX
from jaxsoftmax._ops.row_statistics.merge import subtract_max
from jaxsoftmax._ops.row_statistics.params import (
    MAX_UNROLLED_TERMS,
    RowInputs,
    RowStatistics,
    StatisticsKind,
    StatisticsParams,
)
from jaxsoftmax._ops.row_statistics.xla_terms import (
    ColumnSlice,
    build_column_indices,
    get_weights,
    mask_ignored_rows,
    shift_in_units,
    weight_by_exp,
)
from jaxsoftmax._rowwise import cpu_tuning
from jaxsoftmax._rowwise.log_sum_exp import compute_sum_exp_minus_one
from jaxsoftmax._rowwise.masking import build_iota
from jaxsoftmax._rowwise.transforms import transform_logits

_MAX_FLOAT_INDEX = 2**24  # float32 holds every integer up to this one.
_NON_SUMS = "row_max", "target_max", "label_logit", "argmax"  # Among the fields.


def unroll_short_rows(params: StatisticsParams, inputs: Any, *_: Any) -> StatisticsParams:
    """On a GPU, XLA fuses the unrolled reductions and the loss into one kernel."""
    column_count = params.count_columns(inputs.logits.shape)
    is_short = isinstance(column_count, int) and 0 < column_count <= MAX_UNROLLED_TERMS
    is_unsharded = all(inputs.logits.sharding.spec[axis] is None for axis in params.axes)
    return params.replace(is_unrolled=is_short and is_unsharded)


def tune_for_cpu(params: StatisticsParams, inputs: Any, *_: Any) -> StatisticsParams:
    shape = inputs.logits.shape
    if not cpu_tuning.is_statically_large(shape, cpu_tuning.MIN_FUSED_SIZE):
        return params
    params = params.replace(is_tuned_for_cpu=True)
    is_large = cpu_tuning.is_statically_large(shape, cpu_tuning.MIN_SPECULATIVE_SIZE)
    if is_large and params.count_columns(shape) <= cpu_tuning.MAX_UNROLLED_COLUMN_COUNT:
        return unroll_short_rows(params, inputs)
    # The basic loss has no select for infinite logits to omit, and only one sum of exponentials.
    is_basic_loss = inputs.labels is not None and params.kind == StatisticsKind.BASIC
    return params.replace(is_speculative=is_large and not is_basic_loss)


def compute_forward(params: StatisticsParams, inputs: RowInputs) -> list[Array]:
    """A speculative call first omits the selects for infinite logits, which then leave a NaN."""
    # The entropy and the divergence multiply a masked logit's -inf by its weight of 0.
    is_weighted_by_exp = params.kind in (StatisticsKind.ENTROPY, StatisticsKind.TARGET_LOGITS)
    if not params.is_speculative or (is_weighted_by_exp and inputs.mask is not None):
        return _reduce_rows(params, inputs, is_guarded=True)
    fields = _reduce_rows(params, inputs, is_guarded=False)
    # One sum is much faster than `any` on each field. An overflow in it only repeats the work.
    sums = (each for name, each in zip(params.fields, fields, strict=True) if name not in _NON_SUMS)
    has_nan = jnp.isnan(functools.reduce(jnp.add, sums).sum())
    return jax.lax.cond(
        has_nan, lambda: _reduce_rows(params, inputs, is_guarded=True), lambda: fields
    )


def _reduce_rows(params: StatisticsParams, inputs: RowInputs, is_guarded: bool) -> list[Array]:
    logits = inputs.logits
    shift = functools.partial(_shift_values, is_guarded)
    weight_terms = weight_by_exp if is_guarded else lambda shifted, terms: jnp.exp(shifted) * terms
    # The statistics of an ignored row are unused, so only its derivatives need a mask.
    if (is_used := mask_ignored_rows(params, inputs)) is not None:
        is_used = broadcast_against(is_used, logits)
        inputs = inputs._replace(logits=fill_masked(is_used, logits, jax.lax.stop_gradient(logits)))
    slices = [each._replace(is_guarded=is_guarded) for each in _slice_columns(params, inputs)]
    row_max, target_max = _reduce_max(params, [each.values for each in slices]), None
    if params.kind == StatisticsKind.TARGET_LOGITS:
        target_max = _reduce_max(params, [each.targets for each in slices])
    slices = [each._replace(row_max=row_max, target_max=target_max) for each in slices]
    aliases = _generate_aliases(params, slices)

    def sum_terms(term: Callable[[ColumnSlice], Array]) -> Array:
        return _sum_terms(params, next(aliases), term)

    def reduce_softmax(get_shifted: Callable[[ColumnSlice], Array]) -> Array:
        slices = next(aliases)
        return compute_sum_exp_minus_one(
            lambda term: _sum_terms(params, slices, lambda each: term(get_shifted(each))),
            params.skips_second_sum(logits.shape),
        )

    if inputs.labels is None:
        remainder = reduce_softmax(lambda each: shift(each.values, each.row_max))
        statistics = RowStatistics(row_max, remainder, label_logit=jnp.zeros_like(row_max))
    else:
        statistics = _sum_around_labels(params, inputs, next(aliases))
    if params.kind == StatisticsKind.TARGET_LOGITS:

        def compute_divergence_terms(each: ColumnSlice) -> Array:
            shifted = upcast(each.targets) - each.target_max
            return weight_terms(shifted, shifted - (upcast(each.values) - each.row_max))

        statistics = statistics._replace(
            target_max=target_max,
            target_sum_exp_minus_one=reduce_softmax(
                lambda each: shift(each.targets, each.target_max)
            ),
            divergence_sum=sum_terms(compute_divergence_terms),
        )
    elif params.needs_weight_sums:
        statistics = statistics._replace(
            shifted_logit_sum=sum_terms(_weight_shifted_logits),
            weight_sum=sum_terms(get_weights),
        )
    else:
        zeros = jnp.zeros_like(row_max)
        statistics = statistics._replace(shifted_logit_sum=zeros, weight_sum=zeros)
    if params.kind == StatisticsKind.ENTROPY:
        statistics = statistics._replace(
            entropy_sum=sum_terms(
                lambda each: weight_terms(*[shift(each.values, each.row_max)] * 2)
            )
        )
    if params.needs_argmax:
        statistics = statistics._replace(argmax=_find_argmax(params, next(aliases)))
    zeros = create_reduced_zeros(logits, params.axes)
    return [broadcast_against(getattr(statistics, name), zeros) for name in params.fields]


def _generate_aliases(
    params: StatisticsParams, slices: list[ColumnSlice]
) -> Iterator[list[ColumnSlice]]:
    """Yields `slices` once for each statistic.

    On a CPU, XLA would store the ops that two reductions share. Barriers keep them separate.
    """
    while True:
        yield slices
        if params.is_tuned_for_cpu and not params.is_unrolled:
            names = "values", "targets", "row_max", "target_max"
            arrays = {name: getattr(slices[0], name) for name in names}
            slices = [slices[0]._replace(**jax.lax.optimization_barrier(arrays))]


def _sum_terms(
    params: StatisticsParams, slices: list[ColumnSlice], term: Callable[[ColumnSlice], Array]
) -> Array:
    return functools.reduce(
        jnp.add, (term(each).sum(params.axes, keepdims=True) for each in slices)
    )


def _sum_around_labels(
    params: StatisticsParams, inputs: RowInputs, slices: list[ColumnSlice]
) -> RowStatistics:
    """The loss is small only where the label has the maximum, so one sum is accurate enough."""
    labels: Any = inputs.labels
    columns, sum_terms = slices[0], functools.partial(_sum_terms, params, slices)
    row_max = columns.row_max
    # A logit of +inf makes the loss NaN, but not the other statistics.
    shift = functools.partial(
        _shift_values, columns.is_guarded and params.kind != StatisticsKind.BASIC
    )
    column_count = params.count_columns(inputs.logits.shape)
    has_label = (labels > -1) & (labels <= column_count - 1)
    if _gathers_labels(params, inputs):
        gathered = jnp.take_along_axis(columns.values, labels, params.axes[0], mode="clip")
        label_logit = fill_masked(has_label, upcast(gathered), 0)
        # In place of a select on the label.
        indices = build_iota(inputs.logits.shape, params.axes, np.float32)
        distances = jnp.abs(indices - labels.astype(np.float32))
        other_weights = jnp.minimum(distances, 1).astype(row_max.dtype)
        other_sum = sum_terms(lambda each: jnp.exp(shift(each.values, row_max)) * other_weights)
    else:
        # XLA would store a comparison that has two uses, so the two below differ in form.
        label_logit = sum_terms(
            lambda each: fill_masked(labels == each.column_indices, upcast(each.values), 0)
        )
        other_sum = sum_terms(
            lambda each: fill_masked(
                labels != each.column_indices, jnp.exp(shift(each.values, row_max)), 0
            )
        )
    label_term = jnp.expm1(shift(jax.lax.stop_gradient(label_logit), row_max))
    return RowStatistics(row_max, other_sum + fill_masked(has_label, label_term, -1), label_logit)


def _gathers_labels(params: StatisticsParams, inputs: RowInputs) -> bool:
    """The gather needs one unsharded axis, whose indices are exact in float32."""
    axis, *other_axes = params.axes
    return (
        params.is_tuned_for_cpu
        and not (params.is_unrolled or other_axes)
        and jax.typeof(inputs.logits).sharding.spec[axis] is None
        and inputs.logits.shape[axis] <= _MAX_FLOAT_INDEX
        and _get_minor_size(inputs.logits.shape) >= cpu_tuning.MIN_VECTORIZED_AXIS_SIZE
    )


def _get_minor_size(shape: tuple[int, ...]) -> int:
    return next((size for size in reversed(shape) if size > 1), 1)


def _shift_values(is_guarded: bool, values: Array, row_max: Array) -> Array:
    return (subtract_max if is_guarded else jnp.subtract)(upcast(values), row_max)


def _weight_shifted_logits(columns: ColumnSlice) -> Array:
    shifted = shift_in_units(columns)
    return shifted if columns.targets is None else get_weights(columns) * shifted


def _find_argmax(params: StatisticsParams, slices: list[ColumnSlice]) -> Array:
    columns = (
        jnp.where(upcast(each.values) == each.row_max, each.column_indices, INT32_MAX)
        .astype(np.int32)
        .min(params.axes, keepdims=True, initial=INT32_MAX)
        for each in slices
    )
    argmax = functools.reduce(jnp.minimum, columns)
    return jnp.where(argmax == INT32_MAX, -1, argmax)


def _slice_columns(params: StatisticsParams, inputs: RowInputs) -> Iterator[ColumnSlice]:
    def build_slice(columns: RowInputs, indices: Array | int) -> ColumnSlice:
        def transform(logits: Array) -> Array:
            values = transform_logits(params, columns.operands, logits, columns.mask).values
            # On a CPU, XLA would store a float32 copy that several reductions share.
            is_lossless_cast = columns.scale is None and params.softcap is None
            return (
                values.astype(logits.dtype)
                if params.is_tuned_for_cpu and is_lossless_cast
                else values
            )

        has_target_logits = params.kind == StatisticsKind.TARGET_LOGITS
        targets: Any = columns.targets
        targets = transform(targets) if has_target_logits else targets
        return ColumnSlice(transform(columns.logits), targets, columns.mask, indices)

    def get_column(indices: tuple[int, ...], array: Array) -> Array:
        for axis, index in zip(params.axes, indices, strict=True):
            array = jax.lax.index_in_dim(array, index % array.shape[axis], axis)
        return array

    if not params.is_unrolled:
        counts_columns = inputs.labels is not None or params.needs_argmax
        yield build_slice(inputs, build_column_indices(params, inputs) if counts_columns else 0)
        return
    sizes = (inputs.logits.shape[axis] for axis in params.axes)
    for column, indices in enumerate(np.ndindex(*sizes)):
        yield build_slice(jax.tree.map(functools.partial(get_column, indices), inputs), column)


def _reduce_max(params: StatisticsParams, slice_values: list[Array]) -> Array:
    lowest = jnp.finfo(params.accumulator_dtype).min

    def reduce_slice(values: Array) -> Array:
        reduce = functools.partial(
            jnp.max, axis=params.axes, keepdims=True, initial=0 if values.size == 0 else None
        )
        # On a GPU, a lower bound after the reduction would need a kernel of its own.
        if params.is_tuned_for_cpu:
            return jnp.maximum(upcast(reduce(values)), lowest)
        return reduce(jnp.maximum(values, lowest))

    return functools.reduce(jnp.maximum, map(reduce_slice, jax.lax.stop_gradient(slice_values)))
