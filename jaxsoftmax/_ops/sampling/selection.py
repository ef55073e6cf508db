"""The kept set of top-k, top-p and min-p in pure JAX, by bisection in place of a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked, upcast
from jaxsoftmax._core.validation import INT32_MAX
from jaxsoftmax._ops.sampling.params import SamplingInputs
from jaxsoftmax._rowwise.masking import build_iota

# A probability that is this many ulps short of `top_p` or `min_p` reaches it. Otherwise rounding
# would decide whether three of ten equal tokens reach 0.3.
_TOLERANCE_ULPS = 4
_MIN_LOG_WEIGHT = -1e4  # Its exponential is 0 in every dtype.


class Selection(NamedTuple):
    is_kept: Array
    log_weights: Array  # (logits - maximum) / temperature
    is_invalid: Array  # The rows with NaN in a logit, or with a parameter outside its range.


def get_tolerance(dtype: np.dtype) -> float:
    return 1 - _TOLERANCE_ULPS * float(jnp.finfo(dtype).eps)


def mask_logits(inputs: SamplingInputs) -> Array:
    # The barrier makes every pass see the same rounding of a computed logit.
    return jax.lax.optimization_barrier(fill_masked(inputs.mask, inputs.logits, -np.inf))


def compute_log_weights(values: Array, row_max: Array, is_kept: Array, temperature: Array) -> Array:
    shifted = jnp.where(is_kept & (values < np.inf), values - row_max, 0)
    divisor = jnp.where(temperature > 0, temperature, 1)
    constant = jax.lax.stop_gradient(divisor)
    # The bound changes no weight, and keeps the quotient finite. The last divisor is 1, and carries
    # the derivative in the temperature without the temperature's square, which could underflow.
    change = jnp.where(divisor < np.inf, divisor - constant, 0)
    bound = jnp.maximum(_MIN_LOG_WEIGHT * constant, jnp.finfo(divisor.dtype).min)
    return jnp.maximum(shifted, bound) / constant / (1 + change / constant)


def select_tokens(inputs: SamplingInputs) -> Selection:
    logits = mask_logits(inputs)
    values, temperature = upcast(logits), inputs.temperature
    row_max = values.max(-1, keepdims=True, initial=-np.inf)
    is_invalid = jnp.isnan(values).any(-1, keepdims=True) | ~(temperature >= 0)
    for probability in jax.tree.leaves((inputs.top_p, inputs.min_p)):
        is_invalid |= ~((probability >= 0) & (probability <= 1))

    # Unlike float comparisons, the keys tell subnormal numbers from 0.
    sort_keys = _convert_to_sort_keys(logits)
    is_max = sort_keys == sort_keys.max(-1, keepdims=True, initial=0)
    columns = build_iota(values.shape, (values.ndim - 1,))
    argmax = jnp.where(is_max, columns, INT32_MAX).min(-1, keepdims=True, initial=INT32_MAX)
    # Logits of +inf share the probability equally.
    is_kept = jnp.where(row_max == np.inf, is_max, values > -np.inf) & ~is_invalid
    is_kept &= (temperature > 0) | (columns == argmax)
    log_weights = compute_log_weights(values, row_max, is_kept, temperature)

    weights, tolerance = jnp.exp(log_weights), get_tolerance(log_weights.dtype)
    if inputs.top_k is not None:
        is_in_prefix = _find_prefix(sort_keys, jnp.ones_like(sort_keys, np.int32), inputs.top_k)
        is_kept &= is_in_prefix | (inputs.top_k <= 0)
    if inputs.top_p is not None:
        kept_weights, top_p = jnp.where(is_kept, weights, 0), inputs.top_p
        # The argmax has a weight of 1, so it alone reaches the lower bound.
        target = jnp.maximum(top_p * tolerance * kept_weights.sum(-1, keepdims=True), 1)
        is_kept &= _find_prefix(sort_keys, kept_weights, target) | (top_p == 1)
    if inputs.min_p is not None:
        is_kept &= weights >= inputs.min_p * tolerance
    return Selection(is_kept, log_weights, is_invalid)


def _convert_to_sort_keys(logits: Array) -> Array:
    """Returns unsigned integers in the order of `logits`, which are equal for 0 and -0."""
    dtype = np.dtype(f"uint{8 * logits.dtype.itemsize}")
    bits, sign_bit = logits.view(dtype), dtype.type(2 ** (8 * dtype.itemsize - 1))
    return jnp.where(bits < sign_bit, sign_bit + bits, sign_bit - (bits - sign_bit))


def _find_prefix(sort_keys: Array, weights: Array, target: Array) -> Array:
    """Marks the shortest prefix whose weight reaches `target`, by descending key and then by index.

    Among equal keys, the weights must be equal up to some index, and 0 from there on.
    """

    def sum_weights(is_included: Array) -> Array:
        return jnp.where(is_included, weights, 0).sum(-1, keepdims=True, dtype=weights.dtype)

    def refine_threshold(threshold: Array, bit: Array) -> tuple[Array, None]:
        candidate = threshold | bit
        return jnp.where(sum_weights(sort_keys >= candidate) >= target, candidate, threshold), None

    # The largest key for which the keys from it up reach the target.
    bits = np.array(
        [2**index for index in reversed(range(8 * sort_keys.dtype.itemsize))], sort_keys.dtype
    )
    initial = jnp.zeros_like(sum_weights(sort_keys >= 0) >= target, sort_keys.dtype)
    threshold, _ = jax.lax.scan(refine_threshold, initial, jnp.asarray(bits))
    is_tied = sort_keys == threshold
    earlier_ties = (jnp.cumsum(is_tied, -1, np.int32) - 1).astype(weights.dtype)
    remaining = target - sum_weights(sort_keys > threshold)
    return (sort_keys > threshold) | (is_tied & (earlier_ties * weights < remaining))
