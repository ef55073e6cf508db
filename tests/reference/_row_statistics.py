"""logsumexp, the losses, and their gradients."""

import numpy as np

from tests.reference._softmax import SoftmaxTerms, get_column_indices, resolve_axes


def build_label_mask(shape, axis, labels):
    """Returns True at each row's label. `labels` has size 1 on `axis`."""
    column_indices = get_column_indices(shape, resolve_axes(axis, len(shape)))
    return np.broadcast_to(column_indices == labels, shape)


def logsumexp(x, axis=None, where=None):
    return SoftmaxTerms(x, axis, where).logsumexp.squeeze(axis)


def compute_logsumexp_gradient(x, axis=None, where=None):
    """The `+inf` logits of a row all get the same gradient, and these sum to 1."""
    terms = SoftmaxTerms(x, axis, where)
    is_infinite = terms.is_valid & (terms.x == np.inf)
    limit = is_infinite / np.maximum(is_infinite.sum(axis, keepdims=True), 1)
    return np.where(np.isinf(terms.logsumexp), limit, np.exp(terms.log_probabilities))


@np.errstate(all="ignore")
def cross_entropy(
    x, labels, axis=-1, where=None, *, ignore_index=-100, label_smoothing=0, z_loss=0, **transforms
):
    """Returns the losses, and the gradient of their sum."""
    terms = SoftmaxTerms(x, axis, where, **transforms)
    is_valid, log_probabilities = terms.is_valid, terms.log_probabilities
    labels = np.expand_dims(labels, resolve_axes(axis, is_valid.ndim)).astype(np.int64)
    is_label = build_label_mask(is_valid.shape, axis, labels)
    smoothing = is_valid * label_smoothing / is_valid.sum(axis, keepdims=True)
    target = (1 - label_smoothing) * is_label + smoothing
    losses = -np.where(target != 0, target * log_probabilities, 0).sum(axis, keepdims=True)
    if z_loss:
        losses = losses + z_loss * terms.logsumexp**2
    gradient = np.exp(log_probabilities) * (1 + 2 * z_loss * terms.logsumexp) - target
    gradient = gradient * _get_transform_slope(terms)
    is_sum_exp_zero = terms.logsumexp == -np.inf
    is_label_impossible = (is_label & (log_probabilities == -np.inf)).any(axis, keepdims=True)
    losses = np.where(is_sum_exp_zero | is_label_impossible, np.inf, losses)
    gradient = np.where(is_sum_exp_zero, 0, gradient)
    is_defined = is_label.any(axis, keepdims=True) & (terms.logsumexp < np.inf)
    one_or_nan = np.where(is_defined, 1, np.nan)
    return (
        np.where((labels == ignore_index) | ~terms.has_valid, 0, losses * one_or_nan).squeeze(axis),
        np.where(is_valid & (labels != ignore_index), gradient * one_or_nan, 0),
    )


def _get_transform_slope(terms):
    return terms.scale * (1 - (terms.capped / terms.softcap) ** 2 if terms.softcap else 1)


def _multiply(weights, values):
    """`0 * log(0)` is 0."""
    return np.where(weights == 0, 0, weights * values)


def _get_log_probabilities(terms):
    """A row with only `-inf` has no probability, and one with `+inf` or NaN has only NaN."""
    values = np.where(terms.logsumexp == -np.inf, -np.inf, terms.log_probabilities)
    return np.where(terms.is_valid, np.where(terms.logsumexp < np.inf, values, np.nan), -np.inf)


@np.errstate(all="ignore")
def entropy(x, axis=-1, where=None, **transforms):
    """Returns the entropies, and the gradient of their sum."""
    terms = SoftmaxTerms(x, axis, where, **transforms)
    log_probabilities = _get_log_probabilities(terms)
    probabilities = np.exp(log_probabilities)
    result = -_multiply(probabilities, log_probabilities).sum(axis, keepdims=True)
    gradient = -_multiply(probabilities, (log_probabilities + result) * _get_transform_slope(terms))
    return result.squeeze(axis), gradient


@np.errstate(all="ignore")
def soft_label_cross_entropy(x, labels, axis=-1, where=None, **transforms):
    """Returns the losses, and the gradients of their sum in `x` and `labels`."""
    terms = SoftmaxTerms(np.broadcast_arrays(x, labels)[0], axis, where, **transforms)
    log_probabilities = _get_log_probabilities(terms)
    labels = np.where(terms.is_valid, np.float64(labels), 0)
    losses = -_multiply(labels, log_probabilities).sum(axis)
    gradient = labels.sum(axis, keepdims=True) * np.exp(log_probabilities) - labels
    return (
        np.where(np.isnan(log_probabilities).any(axis), np.nan, losses),
        np.where(terms.is_valid, gradient * _get_transform_slope(terms), 0),
        np.where((labels == 0) & (log_probabilities == -np.inf), 0, -log_probabilities),
    )


@np.errstate(all="ignore")
def kl_divergence(x, target, axis=-1, where=None, scale=1):
    """Returns the divergences, and the gradients of their sum in `x` and `target`."""
    log_probabilities, log_targets = (
        _get_log_probabilities(SoftmaxTerms(each, axis, where, scale=scale))
        for each in np.broadcast_arrays(x, target)
    )
    targets, log_ratios = np.exp(log_targets), log_targets - log_probabilities
    result = _multiply(targets, log_ratios).sum(axis, keepdims=True)
    gradient = targets.sum(axis, keepdims=True).round() * np.exp(log_probabilities) - targets
    return result.squeeze(axis), gradient * scale, _multiply(targets, log_ratios - result) * scale


def linear_cross_entropy(hidden, kernel, labels, cotangent, bias=0, **options):
    """Returns each token's loss, and the gradients of `hidden`, `kernel` and `bias`."""
    hidden, kernel = np.float64(hidden), np.float64(kernel)
    losses, gradient = cross_entropy(hidden @ kernel + np.float64(bias), labels, **options)
    gradient = gradient * np.expand_dims(cotangent, -1)
    batch_axes = tuple(range(hidden.ndim - 1))
    kernel_gradient = np.tensordot(hidden, gradient, (batch_axes, batch_axes))
    return losses, gradient @ kernel.T, kernel_gradient, gradient.sum(batch_axes)
