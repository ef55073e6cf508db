"""Seeded inputs that several suites use."""

import jax
import numpy as np


def make_normal_arrays(dtype: str, *shapes: tuple[int, ...]) -> tuple[jax.Array, ...]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return tuple(jax.random.normal(*pair, dtype) for pair in zip(keys, shapes, strict=True))


def make_sequence_lengths(batch_size: int, length: int) -> np.ndarray:
    """Returns unpadded lengths from `length // 2` to `length`, of shape `[batch_size, 1, 1, 1]`."""
    generator = np.random.default_rng(0)
    return generator.integers(length // 2, length + 1, (batch_size, 1, 1, 1), np.int32)
