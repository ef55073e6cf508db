"""The public operators under test."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference

cross_entropy = jaxsoftmax.softmax_cross_entropy_with_integer_labels


OPERATORS = {
    "softmax": jaxsoftmax.softmax,
    "log_softmax": jaxsoftmax.log_softmax,
    "logsumexp": functools.partial(jaxsoftmax.logsumexp, axis=-1),
    "weighted logsumexp": functools.partial(jaxsoftmax.logsumexp, axis=-1, b=1.0),
    "loss": lambda x, **options: cross_entropy(x, np.zeros(len(x), np.int32), **options),
    "entropy": jaxsoftmax.softmax_entropy,
}
parametrize_operators = pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)


# name: (function, reference), each of the logits and the targets
DISTRIBUTION_LOSSES = {
    "entropy": (
        lambda x, targets, **options: jaxsoftmax.softmax_entropy(x, **options),
        lambda x, targets, *axis, **options: reference.entropy(x, *axis, **options),
    ),
    "soft labels": (
        lambda x, targets, **options: jaxsoftmax.softmax_cross_entropy(x, targets, **options),
        reference.soft_label_cross_entropy,
    ),
    "divergence": (
        lambda x, targets, **options: jaxsoftmax.softmax_kl_divergence(x, targets, **options),
        reference.kl_divergence,
    ),
}


def compute_materialized_loss(
    hidden, kernel, labels, *, bias=0, weights=1, reduction="none", precision=None, **options
):
    """`linear_cross_entropy`, from all the logits."""
    logits = jnp.matmul(hidden, kernel, precision=precision) + bias
    result = cross_entropy(logits, labels, implementation="xla", **options)
    losses, *statistics = result if options.get("return_statistics") else [result]
    losses = losses * weights if reduction == "none" else (losses * weights).sum()
    if reduction == "mean":
        losses /= ((labels != options.get("ignore_index", -100)) * weights).sum()
    return (losses, *statistics) if statistics else losses


def get_softmax(log):
    return jaxsoftmax.log_softmax if log else jaxsoftmax.softmax
