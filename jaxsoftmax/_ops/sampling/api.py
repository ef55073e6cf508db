"""Temperature, top-k, top-p and min-p over the last axis, and sampling."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._ops.sampling.canonicalize import canonicalize_inputs, check_key, check_parameters
from jaxsoftmax._ops.sampling.params import SamplingParams
from jaxsoftmax._ops.sampling.primitive import bind_filter, bind_sample
from jaxsoftmax._ops.sampling.xla import draw_noise


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Returns `logits`, not divided by the temperature, with `-inf` outside the kept set.

    The steps apply over the last axis in this order: `where`, temperature, top-k, top-p and min-p.
    Ties go to the lower index, and the argmax is always kept. Each parameter is a number, or an
    array with one value for each row. The gradient passes through the kept entries.

    Args:
        logits: `[batch..., classes]`. A row with NaN gives NaN.
        temperature: Divides the logits. 0 keeps only the argmax.
        top_k: Keeps exactly this many of the largest logits. 0 or less keeps all.
        top_p: Keeps the fewest largest of those whose renormalized probability reaches this value.
        min_p: Keeps the probabilities of at least this fraction of the largest.
        where: Nonzero keeps. It broadcasts against `logits`.
        implementation: As in `softmax`.
    """
    parameters = check_parameters(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return _filter_logits(
        logits, where, parameters, validation.check_implementation(implementation)
    )


def sample_tokens(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    return_log_probability: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Draws a token for each row from the tempered distribution over what `filter_logits` keeps.

    Args:
        key: One random key, or one for each row. A row's token then depends only on that row.
        return_log_probability: Also returns each token's float32 log-probability under that
            distribution, which is differentiable in `logits` and `temperature`.

    Returns:
        int32 indices of shape `[batch...]`, or a pair of them and their log-probabilities. A row
        with NaN or with nothing kept gives -1 and NaN.
    """
    parameters = check_parameters(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return _sample_tokens(
        check_key(key),
        logits,
        where,
        parameters,
        validation.check_flag("return_log_probability", return_log_probability),
        validation.check_implementation(implementation),
    )


@jit_always(3)
def _filter_logits(
    logits: ArrayLike, where: Any, parameters: dict[str, Any], implementation: Implementation
) -> Array:
    inputs = canonicalize_inputs(logits, where, parameters)
    params = SamplingParams("filter_logits", inputs.logits.dtype, implementation)
    return bind_filter(params, inputs)[0]


@jit_always(4, 5)
def _sample_tokens(
    key: Array,
    logits: ArrayLike,
    where: Any,
    parameters: dict[str, Any],
    return_log_probability: bool,
    implementation: Implementation,
) -> Any:
    inputs = canonicalize_inputs(logits, where, parameters)
    batch_shape, class_count = inputs.logits.shape[:-1], inputs.logits.shape[-1]
    if key.shape not in ((), batch_shape):
        raise ValueError(
            f"key must be one key, or {batch_shape} keys for the rows of logits, "
            f"got keys of shape {key.shape}"
        )
    draw = functools.partial(
        draw_noise, batch_shape=batch_shape[key.ndim :], class_count=class_count
    )
    for _ in key.shape:
        draw = jax.vmap(draw)
    noise = draw(key)
    # In a shard_map, the results vary over the mesh axes that the key varies over.
    logits = inputs.logits + jnp.zeros_like(noise, inputs.logits.dtype, shape=())
    inputs = inputs._replace(logits=logits, noise=noise)
    params = SamplingParams("sample_tokens", inputs.logits.dtype, implementation)
    tokens, log_probabilities = (each[..., 0] for each in bind_sample(params, inputs))
    return (tokens, log_probabilities) if return_log_probability else tokens
