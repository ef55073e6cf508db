"""Softmax for JAX at the speed of the GPU's memory."""

from jaxsoftmax._core.explain import explain
from jaxsoftmax._ops.attention.api import dot_product_attention, make_attention_fn
from jaxsoftmax._ops.linear_cross_entropy.api import linear_cross_entropy
from jaxsoftmax._ops.row_statistics.cross_entropy import softmax_cross_entropy_with_integer_labels
from jaxsoftmax._ops.row_statistics.distribution_losses import (
    softmax_cross_entropy,
    softmax_entropy,
    softmax_kl_divergence,
)
from jaxsoftmax._ops.row_statistics.distribution_terms import LogitStatistics
from jaxsoftmax._ops.row_statistics.logsumexp import logsumexp
from jaxsoftmax._ops.sampling.api import filter_logits, sample_tokens
from jaxsoftmax._ops.softmax.api import log_softmax, softmax

__all__ = [
    "LogitStatistics",
    "dot_product_attention",
    "explain",
    "filter_logits",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "make_attention_fn",
    "sample_tokens",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_entropy",
    "softmax_kl_divergence",
]
