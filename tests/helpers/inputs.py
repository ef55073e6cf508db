"""Deterministic random inputs, and shape utilities."""

import numpy as np

from tests import reference

DTYPES = ["float16", "bfloat16", "float32", "float64"]
NAN, INF = np.nan, np.inf


ALL_LOSS_TERMS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}


def make_normal(shape, dtype="float32", seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def make_offset_cotangent(x):
    return (8 + make_normal(x.shape, seed=1)).astype(x.dtype)


def make_mask(shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.7


def make_labels(shape, class_count, seed=0):
    """Returns random labels, of which 20% are the default `ignore_index`."""
    rng = np.random.default_rng(seed)
    is_ignored = rng.random(shape) < 0.2
    return np.where(is_ignored, -100, rng.integers(0, class_count, shape)).astype(np.int32)


def get_row_shape(shape, axis):
    axes = reference.resolve_axes(axis, len(shape))
    return tuple(1 if each in axes else size for each, size in enumerate(shape))


def sum_to_shape(shape, array):
    padded = (1,) * (array.ndim - len(shape)) + shape
    return array.sum(tuple(i for i, size in enumerate(padded) if size == 1)).reshape(shape)
