"""Cross-entropy with integer labels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.validation import (
    INT32_MAX,
    AxisName,
    check_flag,
    convert_to_array,
    convert_to_real_array,
)
from jaxsoftmax._ops.row_statistics import loss_arguments
from jaxsoftmax._ops.row_statistics.distribution_terms import summarize_logits
from jaxsoftmax._ops.row_statistics.loss_terms import LossWeights, compute_losses
from jaxsoftmax._ops.row_statistics.params import (
    IGNORED_LABEL,
    RowInputs,
    StatisticsParams,
)
from jaxsoftmax._ops.row_statistics.primitive import compute_statistics
from jaxsoftmax._rowwise.canonicalize import canonicalize_arguments, resolve_axes
from jaxsoftmax._rowwise.static_arguments import Axis, StaticArguments, check_static_arguments


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    return_statistics: bool = False,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """Computes a loss for each row, in place of the optax function of this name.

    With `z` the kept logits after `scale` and `softcap`, `lse` their logsumexp and `e` the
    smoothing, it is `(1 - e) * (lse - z[label]) + e * (lse - mean(z)) + z_loss * lse**2`. A row
    whose cotangent is 0 has a gradient of 0, whatever its label and logits hold.

    Args:
        logits: Pass 16-bit logits as they are: the arithmetic is in float32 anyway.
        labels: Integers in the shape of `logits` without `axis`. One that is neither a class nor
            `ignore_index` gives its row a NaN loss.
        axis: The axis of the classes. Over several, labels count in the order that they are named.
        where: Nonzero keeps. With the shape of `labels` it masks rows; otherwise it broadcasts
            against `logits` and masks classes. A row with nothing kept has a loss of 0. A masked
            label in any other row gives `inf`.
        ignore_index: Rows with this label get a loss and a gradient of 0, whatever they hold.
        label_smoothing: The fraction of the target that is spread over all kept classes. It may be
            a traced scalar.
        z_loss: The weight of a penalty that keeps `lse` near 0. It may be a traced scalar.
        scale: An inverse temperature that multiplies the logits. A number, or an array with size 1
            on `axis`.
        softcap: Gives `z = softcap * tanh(scale * logits / softcap)`.
        return_statistics: Also returns each row's `logsumexp`, `entropy` and `argmax` of `z`, from
            the same pass. The first two are differentiable, and none depends on the label.
        axis_name: The axis of a `shard_map` or `vmap` across which the classes continue. Labels
            count over all its shards, and each shard gets the whole loss.
        implementation: As in `softmax`.

    Returns:
        The losses in float32, or in float64 if the logits are. With `return_statistics`, a pair of
        the losses and a `LogitStatistics`.
    """
    static = check_static_arguments(
        op="cross_entropy",
        axis=axis,
        softcap=softcap,
        axis_name=axis_name,
        implementation=implementation,
    )
    labels, ignore_index = loss_arguments.check_ignore_index(labels, ignore_index)
    weights = loss_arguments.check_loss_weights(label_smoothing, z_loss)
    has_statistics = check_flag("return_statistics", return_statistics)
    return _cross_entropy(
        logits, labels, where, scale, weights, static, ignore_index, has_statistics
    )


@jit_always(5, 6, 7)
def _cross_entropy(
    logits: ArrayLike,
    raw_labels: ArrayLike,
    where: Any,
    scale: Any,
    weights: LossWeights,
    static: StaticArguments,
    ignore_index: int | None,
    return_statistics: bool,
) -> Any:
    logits = convert_to_real_array("logits", logits)
    raw_labels = convert_to_array("labels", raw_labels)
    if where is not None:
        shape = _get_broadcast_shape(logits.shape, raw_labels.shape, static)
        where = loss_arguments.expand_row_mask(where, shape, static.axes) if shape else where
    arguments = canonicalize_arguments("logits", logits, static, where=where, scale=scale)
    logits, mask, shards = arguments.logits, arguments.operands.mask, arguments.shards
    params = StatisticsParams(**vars(arguments.params))
    raw_labels = _expand_labels(raw_labels, logits.shape, params.axes)
    class_count = params.count_columns(logits.shape) * shards.size
    labels = loss_arguments.classify_labels(raw_labels, ignore_index, class_count)
    # Labels count along the axes in the order named, as in optax. Columns count in the array's.
    named_axes = [axis % logits.ndim for axis in static.axes or params.axes]
    sizes = {
        axis: logits.shape[axis] * (shards.size if axis == params.axes[0] else 1)
        for axis in named_axes
    }
    labels = labels._replace(indices=_reorder_axes(labels.indices, sizes, named_axes, params.axes))
    # Ordinary labels need no renumbering, which saves a kernel launch.
    is_ordinary = (
        named_axes == sorted(named_axes)
        and raw_labels.dtype == np.int32
        and abs(ignore_index or 0) <= INT32_MAX
    )
    is_row_mask = mask is not None and mask.shape == params.get_reduced_shape(mask.shape)
    if mask is not None and is_row_mask and not shards.names and not return_statistics:
        # The kernels skip an ignored row faster than they apply a mask to it.
        labels = labels._replace(is_ignored=labels.is_ignored | ~mask)
        mask, is_ordinary = None, False
    params = params.replace(
        ignored_label=ignore_index if is_ordinary else IGNORED_LABEL,
        needs_weight_sums=weights.label_smoothing is not None or mask is not None,
    )
    if return_statistics:
        params = params.add_logit_statistics()
    columns = labels.indices if is_ordinary else labels.renumber()
    inputs = RowInputs(logits, mask=mask, scale=arguments.operands.scale, labels=columns)
    statistics = compute_statistics(params, shards, inputs)

    is_ignored, is_valid = labels.is_ignored, labels.is_class
    if mask is not None:
        is_ignored |= statistics.weight_sum == 0
    if arguments.is_additive is not None:
        is_valid &= ~arguments.is_additive
    results: Any = compute_losses(statistics, weights, is_ignored, is_valid)
    if return_statistics:
        summary = summarize_logits(statistics, arguments.is_additive)
        argmax = _reorder_axes(summary.argmax, sizes, params.axes, named_axes)
        results = results, summary._replace(argmax=jnp.where(summary.argmax < 0, -1, argmax))
    return jax.tree.map(lambda array: array.squeeze(params.axes), results)


def _get_broadcast_shape(
    shape: tuple[int, ...], label_shape: tuple[int, ...], static: StaticArguments
) -> tuple[int, ...] | None:
    """Returns `shape` with the rows that the labels add, or None if their ranks do not match."""
    if len(shape) - len(label_shape) != len(shape if static.axes is None else static.axes):
        return None
    axes, label_sizes = resolve_axes(static.axes, len(shape)), iter(label_shape)
    sizes = (size if axis in axes else next(label_sizes) for axis, size in enumerate(shape))
    return tuple(other if size == 1 else size for size, other in zip(shape, sizes, strict=True))


def _expand_labels(labels: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Checks the shape of `labels`, and inserts `axes` with size 1."""
    rows = loss_arguments.remove_axes(shape, axes)
    if labels.ndim != len(rows) or any(
        1 not in sizes and sizes[0] != sizes[1] for sizes in zip(labels.shape, rows, strict=True)
    ):
        raise ValueError(
            f"labels must have the shape {rows} of logits {shape} without axis {axes}, "
            f"got shape {labels.shape}"
        )
    return jnp.expand_dims(labels, axes)


def _reorder_axes(
    indices: Array, sizes: dict[int, int], old_order: Sequence[int], new_order: Sequence[int]
) -> Array:
    """Converts flat indices over the axes in `old_order` to flat indices in `new_order`."""
    if [*old_order] == [*new_order]:
        return indices
    unraveled = jnp.unravel_index(indices, [sizes[axis] for axis in old_order])
    coordinates = dict(zip(old_order, unraveled, strict=True))
    reordered = jnp.zeros_like(indices)
    for axis in new_order:
        reordered = reordered * sizes[axis] + coordinates[axis]
    return reordered
