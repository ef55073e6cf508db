"""The primitives of `filter_logits` and `sample_tokens`, and their derivatives.

The derivatives reuse the kept set and the token of the primitives. A second selection in pure JAX
could round differently from the kernel's, and so belong to other tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import get_present_fields, upcast
from jaxsoftmax._core.definition import ArrayType, PrimitiveDefinition, Signature
from jaxsoftmax._core.primitive import define_primitive
from jaxsoftmax._ops.sampling import cuda, xla
from jaxsoftmax._ops.sampling.params import SamplingInputs, SamplingParams
from jaxsoftmax._ops.sampling.selection import compute_log_weights, mask_logits
from jaxsoftmax._rowwise.masking import build_iota
from jaxsoftmax._rowwise.sharding import get_labels


def _get_signature(params: SamplingParams, inputs: Any) -> Signature:
    labels = [
        (*get_labels(aval.shape[:-1]), name) if name == "noise" else get_labels(aval.shape)
        for name, aval in get_present_fields(inputs).items()
    ]
    outputs = [ArrayType(labels[0], params.logit_dtype)]
    if inputs.noise is not None:  # The tokens and their log-probabilities.
        outputs = [ArrayType((*labels[0][:-1], None), np.dtype(each)) for each in ("i4", "f4")]
    return Signature(
        labels,
        outputs,
        broadcast_inputs=range(1, len(labels)),
        unsharded_labels=[*dict.fromkeys(label for each in labels if (label := each[-1]))],
        allows_gather=True,
    )


def _filter_differentiably(params: SamplingParams, inputs: SamplingInputs) -> list[Array]:
    (filtered,) = bind_filter(params, jax.lax.stop_gradient(inputs))
    return [jnp.where(filtered > -np.inf, inputs.logits, filtered)]


def _sample_differentiably(params: SamplingParams, inputs: SamplingInputs) -> list[Array]:
    constants = jax.lax.stop_gradient(inputs)
    token, log_probability = bind_sample(params, constants)
    (filtered,) = bind_filter(params, constants._replace(noise=None))
    is_kept, row_max = filtered > -np.inf, upcast(filtered).max(-1, keepdims=True, initial=-np.inf)
    values = upcast(mask_logits(inputs))
    log_weights = compute_log_weights(values, row_max, is_kept, inputs.temperature)
    total = jnp.where(is_kept, jnp.exp(log_weights), 0).sum(-1, keepdims=True)
    is_token = build_iota(filtered.shape, (filtered.ndim - 1,)) == token
    log_weight = jnp.where(is_token, log_weights, 0).sum(-1, keepdims=True)
    surrogate = (log_weight - jnp.log(jnp.where(token >= 0, total, 1))).astype(np.float32)
    return [token, log_probability + (surrogate - jax.lax.stop_gradient(surrogate))]


_FILTER = PrimitiveDefinition(
    name="filter_logits",
    direction="forward",
    get_signature=_get_signature,
    xla_impl=xla.filter_logits,
    select_kernel=cuda.select_kernel,
    differentiable_impl=_filter_differentiably,
    needs_auto_axes=True,
)
bind_filter = define_primitive(_FILTER)
bind_sample = define_primitive(
    _FILTER._replace(
        name="sample_tokens", xla_impl=xla.sample_tokens, differentiable_impl=_sample_differentiably
    )
)
