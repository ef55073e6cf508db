"""The filtered logits, and a draw from their distribution, in pure JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked
from jaxsoftmax._core.integer_math import ceil_div, ceil_power_of_two
from jaxsoftmax._ops.sampling.params import SamplingInputs, SamplingParams
from jaxsoftmax._ops.sampling.selection import select_tokens

_MIN_SEGMENT_SIZE, _MAX_SEGMENT_SIZE = 8, 256  # The tokens of one thread and of one warp.


def filter_logits(_: SamplingParams, inputs: SamplingInputs) -> list[Array]:
    selection = select_tokens(inputs)
    return [drop_logits(inputs, selection.is_kept, selection.is_invalid)]


def drop_logits(inputs: SamplingInputs, is_kept: Array, is_invalid: Array) -> Array:
    dropped = fill_masked(inputs.mask, jnp.where(is_invalid, np.nan, -np.inf), -np.inf)
    return jnp.where(is_kept, inputs.logits, dropped.astype(inputs.logits.dtype))


def get_segment_size(class_count: int) -> int:
    if jax.export.is_symbolic_dim(class_count):
        return _MAX_SEGMENT_SIZE
    square_root = ceil_power_of_two(math.isqrt(class_count))
    return min(max(square_root, _MIN_SEGMENT_SIZE), _MAX_SEGMENT_SIZE)


def draw_noise(key: Array, batch_shape: tuple[int, ...], class_count: int) -> Array:
    """Returns `SamplingInputs.noise`."""
    segment_size = get_segment_size(class_count)
    segment_count = jax.core.max_dim(ceil_div(class_count, segment_size), 1)
    # Under vmap, the rbg generators use only the first key.
    if "rbg" in str(jax.random.key_impl(key)):
        words = jax.random.key_data(key)
        key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
        key = functools.reduce(jax.random.fold_in, words[2:], key)
    high, low = jax.random.bits(key, (2, *batch_shape, segment_count + segment_size), np.uint32)
    # A rare token wins only with a variate near 0, where 32 bits would be too coarse.
    uniform = (high.astype(np.float32) + (low.astype(np.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return -jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24))


def sample_tokens(_: SamplingParams, inputs: SamplingInputs) -> list[Array]:
    """Draws a segment by its total weight and then a token in it, so few variates are needed."""
    selection = select_tokens(inputs)
    *batch_shape, class_count = selection.is_kept.shape
    segment_size = get_segment_size(class_count)
    segment_count = inputs.noise.shape[-1] - segment_size
    padding = [(0, 0)] * len(batch_shape) + [(0, segment_count * segment_size - class_count)]
    log_weights = jnp.where(selection.is_kept, selection.log_weights, -np.inf)
    log_weights = jnp.pad(log_weights, padding, constant_values=-np.inf)
    log_weights = log_weights.reshape(*batch_shape, segment_count, segment_size)

    segment_weights = jnp.exp(log_weights).sum(-1)
    segment = _draw_index(segment_weights, inputs.noise[..., :segment_count])
    log_weights = jnp.take_along_axis(log_weights, segment[..., None], -2).squeeze(-2)
    offset = _draw_index(jnp.exp(log_weights), inputs.noise[..., segment_count:])

    total = segment_weights.sum(-1, keepdims=True)
    log_probability = jnp.take_along_axis(log_weights, offset, -1) - jnp.log(
        jnp.where(total > 0, total, 1)
    )
    return [
        jnp.where(total > 0, segment * segment_size + offset, -1),
        jnp.where(total > 0, log_probability, np.nan).astype(np.float32),
    ]


def _draw_index(weights: Array, noise: Array) -> Array:
    """The Gumbel-max trick. Unlike a prefix sum, it keeps the relative accuracy of each weight."""
    scores = jnp.where(weights > 0, weights / noise.astype(weights.dtype), -1)
    return jnp.argmax(scores, -1, keepdims=True).astype(np.int32)
