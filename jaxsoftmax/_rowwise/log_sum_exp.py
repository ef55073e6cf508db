"""The sum under logsumexp and log_softmax, in a form that is accurate when one logit dominates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

type Term = Callable[[Array], Array]


def compute_sum_exp_minus_one(sum_terms: Callable[[Term], Array], skips_second_sum: bool) -> Array:
    """Returns `sum(exp(z - max)) - 1`. `sum_terms(f)` must give `sum(f(z - max))` over each row.

    With `skips_second_sum`, a branch omits the second sum unless one logit dominates a row.
    """

    def mark_maxima(shifted: Array) -> Array:
        # Any threshold near 0 gives the same total, and this one tolerates a rounding residue.
        return (shifted.real > -0.25).astype(shifted.dtype)

    def add_max_count() -> Array:
        remainder = sum_terms(lambda shifted: jnp.exp(shifted) - mark_maxima(shifted))
        return remainder + (sum_terms(mark_maxima) - 1)

    def add_rounded_terms() -> Array:
        total = sum_terms(jnp.exp)
        if jnp.iscomplexobj(total):  # Large terms can cancel, so the sum identifies no maximum.
            return add_max_count()

        def refine_sums() -> Array:
            remainder = sum_terms(_compute_exp_remainder)
            # The difference is the sum of the rounded terms, an integer.
            return remainder + (jnp.round(total - remainder) - 1)

        if not skips_second_sum:
            return refine_sums()
        # Positive where one logit dominates. A sum of floats is much faster than `any`.
        deficit = jnp.maximum(1.5 - total, 0)
        return jax.lax.cond(
            deficit.sum() == 0,
            lambda: total - 1,
            lambda: jnp.where(deficit > 0, refine_sums(), total - 1),
        )

    # Each is the form that XLA fuses better on its platform.
    return jax.lax.platform_dependent(cuda=add_max_count, default=add_rounded_terms)


def _compute_exp_remainder(shifted: Array) -> Array:
    """Returns each term minus its nearest integer. The maximum gives 0, and small terms stay."""
    terms = jnp.exp(shifted)
    return terms - jnp.round(terms)
