"""Attention in the form of Flax's `attention_fn`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._ops.attention.arguments import check_arguments
from jaxsoftmax._ops.attention.canonicalize import canonicalize_arrays
from jaxsoftmax._ops.attention.params import SEQUENCE_NAMES, AttentionParams
from jaxsoftmax._ops.attention.primitive import apply_attention, report_hooks
from jaxsoftmax._ops.attention.xla import Einsum, Hooks, compute_with_hooks
from jaxsoftmax._ops.softmax.params import FullyMasked
from jaxsoftmax._rowwise.static_arguments import WindowSize, check_static_arguments


# linen passes only the keywords that this signature names, so it must not take **kwargs.
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Einsum | None = None,
    attn_weights_value_einsum: Einsum | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sink: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    fully_masked: FullyMasked = "uniform",
    return_residual: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Computes `softmax(scale * query @ key^T + bias) @ value` for each head, with float32 logits.

    The positional arguments are those of `flax.linen.dot_product_attention`. A key is kept if all
    masks keep it. To give a Flax layer the keyword-only arguments, use `make_attention_fn`.

    Args:
        query: `[batch..., queries, heads, head_dim]`.
        key: `[batch..., keys, key heads, head_dim]`. Adjacent query heads share a key head.
        value: `[batch..., keys, key heads, value head_dim]`.
        bias: Broadcasts to `[batch..., heads, queries, keys]`, and may add or enlarge batch axes.
            An entry of `-inf` masks its key.
        mask: Broadcasts likewise; nonzero keeps. A query with a negative entry in a floating-point
            mask gives NaN: pass that mask as `bias`.
        module: Sows the weights. Like the einsum hooks, this materializes them.
        scale: A scalar that multiplies the logits. By default `head_dim ** -0.5`.
        softcap: Gives `softcap * tanh(logits / softcap)`, before the bias.
        sink: `[heads]`, a logit for each head that enters the softmax sum and has no value.
        is_causal: A query at position `p` keeps the keys up to `p`.
        local_window_size: `(left, right)`, or one int for both. Keeps `p - left` to `p + right`.
        query_offset: An int or `[batch...]` integers: query `i` is at position `i + query_offset`.
            None means 0, but a single query is at the last key that `mask` and
            `key_value_seq_lengths` keep, as in decoding.
        segment_ids: `[batch..., length]` integers, or a pair for queries and keys. A query keeps
            the keys with its own id.
        query_seq_lengths: `[batch...]` integers. Later queries give zeros.
        key_value_seq_lengths: `[batch...]` integers. Later keys and values may hold anything.
        fully_masked: A query with no key gives the mean of the values, as in Flax, or "zeros".
            With a `sink` it gives zeros.
        return_residual: Also returns the differentiable logsumexp, `[batch..., queries, heads]`.
        implementation: As in `softmax`.

    Returns:
        `[batch..., queries, heads, value head_dim]`, or with `return_residual` a pair.
    """
    static = check_static_arguments(
        op="attention",
        axis=-1,
        softcap=softcap,
        is_causal=is_causal,
        local_window_size=local_window_size,
        dtype=dtype,
        axis_name=None,
        implementation=implementation,
    )
    validation.check_choice("fully_masked", fully_masked, ("uniform", "zeros"))
    hooks = Hooks(
        einsum_dot_general,
        qk_attn_weights_einsum,
        attn_weights_value_einsum,
        None if module is None else functools.partial(_sow_weights, module),
    )
    _check_hooks(hooks, precision)
    keep_probability = _check_dropout(dropout_rate, deterministic, dropout_rng)
    arguments = check_arguments(
        query,
        key,
        value,
        segment_ids,
        bias=bias,
        mask=mask,
        scale=scale,
        sink=sink,
        query_offset=query_offset,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
    )
    if keep_probability < 1:
        arguments["dropout_rng"] = dropout_rng
    left, right = static.window_size or (None, None)
    sequences = (arguments[name] for name in SEQUENCE_NAMES)
    params = AttentionParams(
        logit_dtype=jax.dtypes.canonicalize_dtype(static.dtype or jnp.result_type(*sequences, 1.0)),
        implementation=static.implementation,
        precision=validation.resolve_precision(precision),
        softcap=static.softcap,
        window_left=left and min(left, validation.INT32_MAX),
        window_right=0 if static.is_causal else right and min(right, validation.INT32_MAX),
        keep_probability=keep_probability,
        is_uniform=fully_masked == "uniform" and sink is None,
        return_residual=validation.check_flag("return_residual", return_residual),
    )
    flags = bool(broadcast_dropout), bool(force_fp32_for_softmax)
    attend = _attend if any(hooks) else _attend_jitted
    return attend(params, hooks, *flags, arguments)


def make_attention_fn(**options: Any) -> Callable[..., Any]:
    """Returns `dot_product_attention` with its keyword-only `options` bound, for a Flax layer.

    Unlike `functools.partial`, it keeps `is_causal=True` where the layer passes its own False.
    """
    parameters = inspect.signature(dot_product_attention).parameters.values()
    names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if unknown_names := sorted({*options} - {*names}):
        raise TypeError(f"make_attention_fn takes only {names}, got {unknown_names}")
    is_always_causal = validation.check_flag("is_causal", options.pop("is_causal", False))

    @functools.wraps(dot_product_attention)  # linen inspects the signature.
    def attention_fn(*args: Any, is_causal: bool = False, **kwargs: Any) -> Any:
        is_causal = is_always_causal or is_causal
        return dot_product_attention(*args, is_causal=is_causal, **options | kwargs)

    return attention_fn


def _attend(
    params: AttentionParams,
    hooks: Hooks,
    broadcast_dropout: bool,
    forces_float32: bool,
    arguments: dict[str, Any],
) -> Any:
    arrays = canonicalize_arrays(params, broadcast_dropout, arguments)
    weight_dtype = np.dtype(np.float32) if forces_float32 else params.logit_dtype
    if any(hooks):
        arrays = arrays._replace(query=report_hooks(params, arrays.query)[0])
        results = compute_with_hooks(params, arrays, hooks, weight_dtype)
        output, logsumexp = results.output, results.compute_logsumexp()
    else:
        output, logsumexp = apply_attention(params, get_present_fields(arrays))
        if forces_float32 and output.dtype.itemsize < 4:  # As linen's product with the weights.
            output = output.astype(np.float32)
    shape = (*logsumexp.shape[:-2], logsumexp.shape[-2] * logsumexp.shape[-1])
    output = output.reshape(*shape, output.shape[-1])
    return (output, logsumexp.reshape(shape)) if params.return_residual else output


_attend_jitted = jit_always(0, 1, 2, 3)(_attend)


def _check_hooks(hooks: Hooks, precision: jax.lax.PrecisionLike) -> None:
    if (hooks.logits_einsum is None) != (hooks.output_einsum is None):
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be given together, got "
            f"{hooks.logits_einsum} and {hooks.output_einsum}"
        )
    if hooks.logits_einsum and (precision or hooks.dot_general):
        raise ValueError(
            "with qk_attn_weights_einsum, precision and einsum_dot_general must be None, got "
            f"{precision} and {hooks.dot_general}"
        )


def _check_dropout(rate: float, deterministic: bool, rng: Array | None) -> float:
    """Returns the probability that a weight is kept."""
    if deterministic or rate == 0:
        return 1.0
    if not 0 < rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate!r}")
    if rng is None:
        raise ValueError(f"dropout_rate {rate} needs a dropout_rng, or deterministic=True")
    return float(1 - rate)


def _sow_weights(module: Any, weights: Array) -> None:
    # Flax is optional, and before 0.12.13 its nnx does not import on JAX 0.12.
    from flax import linen

    weights = weights.reshape(
        *weights.shape[:-4], weights.shape[-4] * weights.shape[-3], *weights.shape[-2:]
    )
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)
