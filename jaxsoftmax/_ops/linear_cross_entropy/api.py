"""The output projection and the cross-entropy loss, without all the logits in memory."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._core.validation import AxisName
from jaxsoftmax._ops.linear_cross_entropy.canonicalize import (
    canonicalize_arrays,
    check_arrays,
    unify_input_types,
)
from jaxsoftmax._ops.linear_cross_entropy.losses import compute_token_losses
from jaxsoftmax._ops.linear_cross_entropy.params import (
    LinearInputs,
    LinearParams,
)
from jaxsoftmax._ops.linear_cross_entropy.primitive import project_and_reduce
from jaxsoftmax._ops.row_statistics import loss_arguments
from jaxsoftmax._ops.row_statistics.distribution_terms import summarize_logits
from jaxsoftmax._ops.row_statistics.loss_terms import LossWeights
from jaxsoftmax._ops.row_statistics.params import IGNORED_LABEL
from jaxsoftmax._ops.row_statistics.primitive import convert_to_shard_labels, merge_shards
from jaxsoftmax._rowwise.collectives import get_row_shards
from jaxsoftmax._rowwise.static_arguments import StaticArguments, check_static_arguments

type Reduction = Literal["none", "sum", "mean"]


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    return_statistics: bool = False,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """Computes the integer-label loss of `hidden @ kernel + bias`, one chunk of tokens at a time.

    The logits have the dtype of that expression, and gradients accumulate in float32. The arguments
    that are not described here are as in `softmax_cross_entropy_with_integer_labels`.

    Args:
        hidden: `[batch..., features]`.
        kernel: `[features, classes]`, as in a Flax Dense. Pass a tied embedding as `embedding.T`.
        labels: `[batch...]` integers.
        bias: `[classes]`.
        weights: `[batch...]` factors on the losses. A token of weight 0 may hold anything.
        reduction: "mean" divides by the total weight of the tokens that are not ignored, and gives
            0 if that is 0. With its gradients, "sum" or "mean" takes three matrix products, and
            "none" four.
        scale: A number, or a `[batch..., 1]` array.
        precision: Of the matrix products, as in `jnp.matmul`.
        axis_name: The axis of a `shard_map` or `vmap` across which the kernel's classes continue.

    Returns:
        The losses or their reduction, in float32, or in float64 if the logits are. With
        `return_statistics`, a pair of that and a `LogitStatistics` of `[batch...]` arrays.
    """
    static = check_static_arguments(
        op="linear_cross_entropy",
        axis=-1,
        softcap=softcap,
        axis_name=axis_name,
        implementation=implementation,
    )
    labels, ignore_index = loss_arguments.check_ignore_index(labels, ignore_index)
    arguments = {"hidden": hidden, "kernel": kernel, "labels": labels}
    optional = {"bias": bias, "scale": scale, "weights": weights}
    return _linear_cross_entropy(
        arguments | {name: value for name, value in optional.items() if value is not None},
        loss_arguments.check_loss_weights(label_smoothing, z_loss),
        static,
        ignore_index,
        validation.check_choice("reduction", reduction, ("none", "sum", "mean")),
        validation.check_flag("return_statistics", return_statistics),
        validation.resolve_precision(precision),
    )


@jit_always(2, 3, 4, 5, 6)
def _linear_cross_entropy(
    arguments: dict[str, Any],
    term_weights: LossWeights,
    static: StaticArguments,
    ignore_index: int | None,
    reduction: Reduction,
    return_statistics: bool,
    precision: jax.lax.PrecisionLike,
) -> Any:
    arrays = check_arrays(arguments)
    class_count, shards = arrays["kernel"].shape[-1], get_row_shards(static.axis_names)
    labels = loss_arguments.classify_labels(
        arrays["labels"], ignore_index, class_count * shards.size
    )
    arrays["labels"] = labels.renumber()
    if reduction != "none":
        arrays.setdefault("weights", jnp.ones(()))
    arrays |= get_present_fields(term_weights)
    inputs, logit_dtype = canonicalize_arrays(arrays)
    if inputs.weights is not None:
        weights = jnp.where(inputs.labels == IGNORED_LABEL, 0, inputs.weights)
        inputs = inputs._replace(
            weights=_normalize_weights(weights) if reduction == "mean" else weights
        )
    params = LinearParams(
        op=static.op,
        axes=(2,),
        logit_dtype=logit_dtype,
        softcap=static.softcap,
        min_logit=None,
        window=None,
        implementation=static.implementation,
        ignored_label=IGNORED_LABEL,
        needs_weight_sums=term_weights.label_smoothing is not None,
        token_rank=inputs.hidden.ndim - 1,
        precision=precision,
    )
    params = params.add_logit_statistics() if return_statistics else params

    if reduction != "none" and not shards.names:
        statistics, loss = project_and_reduce(params, unify_input_types(get_present_fields(inputs)))
    else:
        params, local_labels = convert_to_shard_labels(params, inputs.labels, class_count, shards)
        assert local_labels is not None
        local = LinearInputs(inputs.hidden, inputs.kernel, local_labels, inputs.bias, inputs.scale)
        statistics, _ = project_and_reduce(params, unify_input_types(get_present_fields(local)))
        statistics = merge_shards(statistics, class_count, shards)
        losses = compute_token_losses(inputs, statistics)
        loss = losses[..., 0] if reduction == "none" else losses.sum()
    if not return_statistics:
        return loss
    return loss, jax.tree.map(lambda array: array[..., 0], summarize_logits(statistics, None))


def _normalize_weights(weights: Array) -> Array:
    """The NaN loss of a token with weight 0 must not reach the gradient of the other weights."""
    total = weights.sum()
    return multiply_no_nan(weights, jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total)))
