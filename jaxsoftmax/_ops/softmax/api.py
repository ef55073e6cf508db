"""softmax and log_softmax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsoftmax._core.arrays import broadcast_against, downcast, get_present_fields
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.validation import INT32_MAX, AxisName, check_choice, would_wrap
from jaxsoftmax._ops.softmax.params import FullyMasked, SoftmaxParams
from jaxsoftmax._ops.softmax.primitive import apply_softmax
from jaxsoftmax._rowwise.canonicalize import canonicalize_arguments
from jaxsoftmax._rowwise.sharding import convert_to_shard_indices
from jaxsoftmax._rowwise.static_arguments import (
    Axis,
    StaticArguments,
    WindowSize,
    check_static_arguments,
)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    min_logit: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    lengths: ArrayLike | None = None,
    fully_masked: FullyMasked = "zeros",
    sink: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Computes `exp(z) / sum(exp(z))` over `axis`, in place of `jax.nn.softmax`.

    `z` is `x` after `scale`, `softcap`, `bias` and `min_logit`, in that order. An entry is kept if
    `where`, `is_causal`, `local_window_size` and `lengths` all keep it. The others give 0, get no
    gradient and may hold anything, NaN included. The arithmetic is in float32, or in float64 if
    `x` or `dtype` is.

    Args:
        x: The logits.
        axis: The axis to normalize over; several for one joint softmax, or None for all. It counts
            in the shape that the arrays broadcast to.
        where: Keeps the entries where it is nonzero. A row where a floating-point mask is negative
            gives NaN: pass an additive mask as `bias`.
        scale: Multiplies the logits. A number, or an array with size 1 on `axis`.
        softcap: Gives `softcap * tanh(z / softcap)`.
        bias: Is added to the logits.
        min_logit: Raises lower logits to this value. They get no gradient.
        is_causal: Keeps key `k` (axis -1) for query `q` (axis -2) if `k <= q`.
        local_window_size: `(left, right)`, or one int for both. Keeps `q - left <= k <= q + right`.
        lengths: Keeps that many entries at the start of each row. A scalar, or integers of the
            rank of `x` with size 1 on `axis`.
        fully_masked: A row with nothing kept gives zeros, or `1 / n` if this is "uniform".
        sink: One more logit in each row's sum, which has no result. Shaped like `lengths`.
        dtype: The dtype of the result. By default that of `x`, or float32 for integers.
        axis_name: The axis of a `shard_map` or `vmap` across which the rows continue. `lengths`
            and the positions of keys count over all its shards.
        implementation: "cuda" runs a kernel or raises with the reason, "xla" is pure JAX, and None
            picks the faster of the two.

    Returns:
        The probabilities, in the shape that the arrays broadcast to.
    """
    static = check_static_arguments(
        op="softmax",
        axis=axis,
        softcap=softcap,
        min_logit=min_logit,
        is_causal=is_causal,
        local_window_size=local_window_size,
        dtype=dtype,
        axis_name=axis_name,
        implementation=implementation,
    )
    return _check_and_run(x, static, fully_masked, where, scale, bias, lengths, sink)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    min_logit: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    lengths: ArrayLike | None = None,
    fully_masked: FullyMasked = "zeros",
    sink: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Computes the logarithm of `softmax`, in place of `jax.nn.log_softmax`.

    The arguments are those of `softmax`. Masked entries give `-inf`.
    """
    static = check_static_arguments(
        op="log_softmax",
        axis=axis,
        softcap=softcap,
        min_logit=min_logit,
        is_causal=is_causal,
        local_window_size=local_window_size,
        dtype=dtype,
        axis_name=axis_name,
        implementation=implementation,
    )
    return _check_and_run(x, static, fully_masked, where, scale, bias, lengths, sink)


def _check_and_run(
    x: ArrayLike, static: StaticArguments, fully_masked: FullyMasked, *operands: Any
) -> Array:
    check_choice("fully_masked", fully_masked, ("zeros", "uniform"))
    arrays = dict(zip(("where", "scale", "bias", "lengths", "sink"), operands, strict=True))
    if would_wrap(arrays["lengths"]):
        arrays["lengths"] = np.clip(arrays["lengths"], 0, INT32_MAX).astype(np.int32)
    return _jaxsoftmax(x, static, fully_masked, **arrays)


@jit_always(1, 2)
def _jaxsoftmax(
    x: ArrayLike, static: StaticArguments, fully_masked: FullyMasked, **arrays: Any
) -> Array:
    arguments = canonicalize_arguments("x", x, static, **arrays)
    logits, operands, shards = arguments.logits, arguments.operands, arguments.shards
    params = SoftmaxParams(
        **vars(arguments.params),
        result_dtype=arguments.result_dtype,
        fully_masked=fully_masked,
        shards=shards,
    )
    if (is_additive := arguments.is_additive) is not None and operands.mask is not None:
        # A NaN scale reaches the kept entries without another pass over the logits.
        scale = jnp.where(is_additive, np.nan, 1).astype(params.accumulator_dtype)
        scale = scale if operands.scale is None else operands.scale * scale
        operands = operands._replace(mask=operands.mask | is_additive, scale=scale)
    if shards.names:
        params, operands = convert_to_shard_indices(params, operands, logits.shape, shards.names)
        shard_index = jax.lax.broadcast_to_rank(jax.lax.axis_index(shards.names), logits.ndim)
        logits = broadcast_against(logits, shard_index)
    return downcast(
        apply_softmax(params, {"logits": logits, **get_present_fields(operands)}),
        arguments.final_dtype,
    )
