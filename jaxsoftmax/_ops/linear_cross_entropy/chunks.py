"""The loop over chunks of tokens: XLA's matrix products, with the row primitives between them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.arrays import get_present_fields
from jaxsoftmax._core.autodiff import Arrays
from jaxsoftmax._core.integer_math import ceil_div, clamp_floor_power_of_two, round_up
from jaxsoftmax._ops.linear_cross_entropy.losses import compute_token_losses
from jaxsoftmax._ops.linear_cross_entropy.params import PARAMETER_NAMES, LinearInputs, LinearParams
from jaxsoftmax._ops.row_statistics import primitive as row_statistics
from jaxsoftmax._ops.row_statistics.params import RowInputs, RowStatistics
from jaxsoftmax._rowwise.sharding import get_shard_offset

_TILE_SIZE = 128  # Of the matrix products.
_ALIGNED_CLASS_MULTIPLE = 8  # With other class counts, the products cannot load whole vectors.


class Cotangents(NamedTuple):
    """Of the statistics, with the maxima that they refer to."""

    row_max: Array
    fields: RowStatistics


def run_chunks(
    params: LinearParams, inputs: LinearInputs, cotangents: Cotangents | None = None
) -> Arrays:
    """Returns the gradients in `params.gradient_names`, and the statistics, by name.

    With `cotangents` there are no statistics. Without them, the gradients are those of the weighted
    sum of the losses. `hidden` is [groups, tokens, features], and each group has its own kernel.
    """
    group_count, token_count, feature_count = inputs.hidden.shape
    class_count = inputs.kernel.shape[-1]
    inputs = _pad_classes(inputs)
    token_bytes = inputs.kernel.shape[-1] * params.logit_dtype.itemsize + 8 * feature_count
    copied_bytes = inputs.kernel.nbytes if inputs.kernel.shape[-1] != class_count else 0
    chunk_size, chunk_count = _split_tokens(
        params, token_count, group_count * token_bytes, copied_bytes
    )
    token_inputs = {
        name: each
        for name, each in get_present_fields(inputs).items()
        if name not in PARAMETER_NAMES
    }

    # Higher derivatives would otherwise save the logits of every chunk.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_chunk(results: Arrays, index: Array) -> tuple[Arrays, None]:
        # The last chunk overlaps the one before it. It runs first and skips the shared tokens.
        start = jnp.minimum(index * chunk_size, token_count - chunk_size)
        tokens = start + jnp.arange(chunk_size, dtype=start.dtype)
        is_new_token = tokens[:, None] >= index * chunk_size
        chunk, chunk_cotangents = jax.tree.map(
            lambda array: jax.lax.dynamic_slice_in_dim(array, start, chunk_size, axis=1),
            (token_inputs, cotangents),
        )
        updates = _run_chunk(
            params, inputs._replace(**chunk), class_count, chunk_cotangents, is_new_token
        )
        return {
            name: results[name] + update
            if name in PARAMETER_NAMES
            else jax.lax.dynamic_update_slice_in_dim(results[name], update, start, axis=1)
            for name, update in updates.items()
        }, None

    zeros = _create_zero_results(params, inputs, has_statistics=cotangents is None)
    results, _ = jax.lax.scan(add_chunk, zeros, jnp.arange(chunk_count), reverse=True)
    return {
        name: each[..., :class_count] if name in PARAMETER_NAMES else each
        for name, each in results.items()
    }


def _pad_classes(inputs: LinearInputs) -> LinearInputs:
    count = inputs.kernel.shape[-1]
    if jax.export.is_symbolic_dim(count) or count % _ALIGNED_CLASS_MULTIPLE == 0:
        return inputs

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -count % _TILE_SIZE)])

    return inputs._replace(kernel=pad(inputs.kernel), bias=jax.tree.map(pad, inputs.bias))


def _split_tokens(
    params: LinearParams, token_count: int, token_bytes: int, copied_bytes: int
) -> tuple[int, int]:
    """Returns the size and the number of equal chunks that cover the tokens within the budget."""
    max_dim, min_dim = jax.core.max_dim, jax.core.min_dim  # These take symbolic sizes too.
    budget = max_dim(params.chunk_bytes - copied_bytes, params.chunk_bytes // 4)
    max_size = max_dim(budget // max_dim(token_bytes, 1), 1)
    unit = clamp_floor_power_of_two(max_size, 1, _TILE_SIZE) if isinstance(max_size, int) else 1
    count = max_dim(ceil_div(token_count, max_size // unit * unit), 1)
    return min_dim(round_up(ceil_div(token_count, count), unit), token_count), count


def _create_zero_results(
    params: LinearParams, inputs: LinearInputs, has_statistics: bool
) -> Arrays:
    zeros = {
        name: jnp.zeros_like(
            getattr(inputs, name), None if name == "hidden" else params.accumulator_dtype
        )
        for name in params.gradient_names
    }
    if has_statistics:
        types = row_statistics.get_field_types(params, ())
        for name, (_, dtype) in zip(params.fields, types, strict=True):
            zeros[name] = jnp.zeros_like(inputs.labels, dtype)
    return zeros


def _run_chunk(
    params: LinearParams,
    chunk: LinearInputs,
    class_count: int,
    cotangents: Cotangents | None,
    is_new_token: Array,
) -> Arrays:
    shards, names = params.class_shards, params.gradient_names
    hidden, kernel = chunk.hidden.astype(chunk.kernel.dtype), chunk.kernel
    multiply = functools.partial(jnp.einsum, precision=params.precision)
    logits = multiply("gtf,gfc->gtc", hidden, kernel, preferred_element_type=params.logit_dtype)
    if chunk.bias is not None:
        logits += chunk.bias[:, None].astype(logits.dtype)
    mask = _mask_padded_classes(params, class_count, logits.shape[-1])
    params, labels = row_statistics.convert_to_shard_labels(
        params, chunk.labels, class_count, shards
    )
    rows = RowInputs(logits, mask=mask, scale=chunk.scale, labels=labels)

    results: Arrays = {}
    if cotangents is None:
        statistics = row_statistics.run_forward(params, rows)
        statistics = row_statistics.merge_shards(statistics, class_count, shards)
        results = {name: getattr(statistics, name) for name in params.fields}
        if not names:
            return results
        differentiate = jax.grad(lambda fields: compute_token_losses(chunk, fields).sum())
        cotangents = Cotangents(statistics.row_max, differentiate(statistics._replace(argmax=None)))

    has_products = names != ("scale",)
    params = params.replace(
        differentiated_inputs=("logits",) * has_products + ("scale",) * ("scale" in names),
        overwrites_logits="scale" not in names,
    )
    new_fields = jax.tree.map(lambda field: jnp.where(is_new_token, field, 0), cotangents.fields)
    gradients = row_statistics.run_backward(params, rows, new_fields, cotangents.row_max)
    if "scale" in names:
        results["scale"] = gradients["scale"]
    if "bias" in names:
        results["bias"] = gradients["logits"].sum(1, params.accumulator_dtype)
    if "hidden" in names:
        gradient = multiply("gtc,gfc->gtf", gradients["logits"].astype(kernel.dtype), kernel)
        results["hidden"] = gradient.astype(chunk.hidden.dtype)
    if "kernel" in names:
        # NaN in a token reaches this product through its gradient, unless its cotangent is 0.
        results["kernel"] = multiply(
            "gtf,gtc->gfc",
            jnp.where(jnp.isfinite(hidden), hidden, 0),
            gradients["logits"].astype(kernel.dtype),
            preferred_element_type=params.accumulator_dtype,
        )
    return results


def _mask_padded_classes(params: LinearParams, class_count: int, padded_count: int) -> Array | None:
    """Masks the padding of `_pad_classes`, and XLA's where the mesh does not divide the classes."""
    shards, stop = params.class_shards, class_count
    if params.global_class_count not in (None, class_count * shards.size):
        offset: Any = get_shard_offset(shards.names, class_count, jnp.int32)
        stop = jnp.minimum(params.global_class_count - offset, class_count)  # type: ignore[assignment]
    elif padded_count == class_count:
        return None
    return jnp.arange(padded_count)[None, None] < stop
