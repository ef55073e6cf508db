"""Entropy, and the losses whose target is a distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.validation import AxisName, convert_to_real_array
from jaxsoftmax._ops.row_statistics import distribution_terms
from jaxsoftmax._ops.row_statistics.loss_arguments import expand_row_mask, remove_axes
from jaxsoftmax._ops.row_statistics.params import RowInputs, StatisticsKind, StatisticsParams
from jaxsoftmax._ops.row_statistics.primitive import compute_statistics
from jaxsoftmax._rowwise.canonicalize import broadcast_shapes, canonicalize_arguments, resolve_axes
from jaxsoftmax._rowwise.static_arguments import Axis, StaticArguments, check_static_arguments

_LOSS_FUNCTIONS = {
    StatisticsKind.ENTROPY: distribution_terms.compute_entropy,
    StatisticsKind.SOFT_LABELS: distribution_terms.compute_soft_label_loss,
    StatisticsKind.TARGET_LOGITS: distribution_terms.compute_divergence,
}


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Computes `-sum(labels * log_softmax(logits))`, in place of the optax function of this name.

    `labels` broadcast against `logits`, need not sum to 1, and are differentiable. A class whose
    label is 0 adds nothing, even if its logit is `-inf`. The other arguments and the result are as
    in `softmax_cross_entropy_with_integer_labels`.
    """
    static = check_static_arguments(
        op="soft_label_cross_entropy",
        axis=axis,
        softcap=softcap,
        axis_name=axis_name,
        implementation=implementation,
    )
    kind = StatisticsKind.SOFT_LABELS
    return _compute_loss(logits, {"labels": labels}, where, scale, static, kind)


def softmax_kl_divergence(
    logits: ArrayLike,
    target_logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Computes `KL(softmax(target_logits) || softmax(logits))`, differentiable in both.

    The two broadcast against each other, and `scale` and `where` apply to both. A class whose
    target probability is 0 adds nothing. The other arguments and the result are as in
    `softmax_cross_entropy_with_integer_labels`.
    """
    static = check_static_arguments(
        op="kl_divergence", axis=axis, axis_name=axis_name, implementation=implementation
    )
    kind = StatisticsKind.TARGET_LOGITS
    return _compute_loss(logits, {"target_logits": target_logits}, where, scale, static, kind)


def softmax_entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Computes the entropy of `softmax(logits)` in nats.

    A class of probability 0 adds nothing. The other arguments and the result are as in
    `softmax_cross_entropy_with_integer_labels`.
    """
    static = check_static_arguments(
        op="entropy", axis=axis, softcap=softcap, axis_name=axis_name, implementation=implementation
    )
    return _compute_loss(logits, {}, where, scale, static, StatisticsKind.ENTROPY)


@jit_always(4, 5)
def _compute_loss(
    logits: ArrayLike,
    named_targets: dict[str, Any],
    where: Any,
    scale: Any,
    static: StaticArguments,
    kind: StatisticsKind,
) -> Array:
    """`named_targets` holds at most one array, under its public name."""
    logits = convert_to_real_array("logits", logits)
    arrays = {name: convert_to_real_array(name, each) for name, each in named_targets.items()}
    if "labels" in arrays:
        _check_soft_labels(arrays["labels"], logits.shape, static)
    where = expand_row_mask(where, broadcast_shapes("logits", logits, arrays), static.axes)
    if (targets := next(iter(arrays.values()), None)) is not None:
        # The kernels take the dtype pairs that softmax takes for its logits and its result.
        is_float = jnp.issubdtype(targets.dtype, jnp.floating)
        static = static._replace(dtype=targets.dtype if is_float else np.dtype(np.float32))
    arguments = canonicalize_arguments("logits", logits, static, **arrays, where=where, scale=scale)
    if targets is not None:
        targets = jax.lax.broadcast_to_rank(targets, arguments.logits.ndim)
        targets = targets.astype(arguments.result_dtype)
    params = StatisticsParams(
        **vars(arguments.params), kind=kind, needs_weight_sums=kind == StatisticsKind.SOFT_LABELS
    )
    inputs = RowInputs(arguments.logits, targets, arguments.operands.mask, arguments.operands.scale)
    statistics = compute_statistics(params, arguments.shards, inputs)
    return _LOSS_FUNCTIONS[kind](statistics, arguments.is_additive).squeeze(params.axes)


def _check_soft_labels(labels: Array, shape: tuple[int, ...], static: StaticArguments) -> None:
    """Class indices could broadcast against the logits, and give a meaningless loss."""
    if not jnp.issubdtype(labels.dtype, jnp.integer) or labels.ndim > len(shape):
        return
    axes = resolve_axes(static.axes, len(shape))
    reduced_shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if labels.shape != shape and labels.shape in (remove_axes(shape, axes), reduced_shape):
        raise TypeError(
            f"labels must be a distribution for logits of shape {shape}, got one integer per "
            f"row, {jax.typeof(labels)}: use softmax_cross_entropy_with_integer_labels"
        )
