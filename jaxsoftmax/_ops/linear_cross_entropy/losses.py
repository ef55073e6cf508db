"""Each token's loss, and their weighted sum, from the `RowStatistics` of its logits."""

from jax import Array

from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._ops.linear_cross_entropy.params import LinearInputs
from jaxsoftmax._ops.row_statistics.loss_terms import LossWeights, compute_losses
from jaxsoftmax._ops.row_statistics.params import IGNORED_LABEL, RowStatistics


def compute_token_losses(inputs: LinearInputs, statistics: RowStatistics) -> Array:
    """A token of weight 0 gives 0, whatever its label and its logits hold."""
    term_weights = LossWeights(inputs.label_smoothing, inputs.z_loss)
    losses = compute_losses(
        statistics, term_weights, inputs.labels == IGNORED_LABEL, inputs.labels >= 0
    )
    return losses if inputs.weights is None else multiply_no_nan(inputs.weights, losses)


def sum_token_losses(inputs: LinearInputs, statistics: RowStatistics, token_rank: int) -> Array:
    return compute_token_losses(inputs, statistics).sum(tuple(range(-token_rank - 1, 0)))
