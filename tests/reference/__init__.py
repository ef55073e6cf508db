"""NumPy float64 implementations. Each operator has the name of the one that it verifies."""

from tests.reference._attention import attention
from tests.reference._row_statistics import (
    build_label_mask,
    compute_logsumexp_gradient,
    cross_entropy,
    entropy,
    kl_divergence,
    linear_cross_entropy,
    logsumexp,
    soft_label_cross_entropy,
)
from tests.reference._sampling import find_kept_tokens
from tests.reference._softmax import (
    build_mask,
    compute_gradients,
    compute_x_gradient,
    get_softmax,
    log_softmax,
    resolve_axes,
    softmax,
)

__all__ = [
    "attention",
    "build_label_mask",
    "build_mask",
    "compute_gradients",
    "compute_logsumexp_gradient",
    "compute_x_gradient",
    "cross_entropy",
    "entropy",
    "find_kept_tokens",
    "get_softmax",
    "kl_divergence",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "resolve_axes",
    "soft_label_cross_entropy",
    "softmax",
]
