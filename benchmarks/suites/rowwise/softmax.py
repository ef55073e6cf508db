"""Arguments, baseline and memory traffic of softmax and log_softmax.

A case has either a `variant`, whose baseline fills masked logits as Flax does, or `options`, whose
baseline passes the mask as `where`. `xp` is the array namespace: `jax.numpy` or `torch`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.suites.inputs import make_sequence_lengths
from benchmarks.suites.rowwise.cases import Case

_OPTION_VALUES = dict(scale=0.7, softcap=30.0, min_logit=-2.0, is_causal=True, dtype="float32")
_ATTENTION_VARIANTS: dict[str, dict[str, Any]] = {
    "padding": {},
    "bias": {},  # With a padding mask.
    "dense": {},  # Causal and padding masks combined in one array.
    "flags": {"is_causal": True},  # The "dense" mask, passed as `is_causal` and `lengths`.
    "causal": {"is_causal": True},
    "window": {"local_window_size": (1023, 0)},
    "softcap": {"is_causal": True, "softcap": 50.0},
}
_INNER_AXIS_VARIANTS = {"mask": ("where",), "mask and bias": ("where", "bias")}


def get_output_type(case: Case) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(case.shape, get_static_arguments(case).get("dtype", case.dtype))


def get_static_arguments(case: Case) -> dict[str, Any]:
    if case.variant in _ATTENTION_VARIANTS:
        return {"scale": 0.125} | _ATTENTION_VARIANTS[case.variant]
    return {name: _OPTION_VALUES[name] for name in case.options if name in _OPTION_VALUES}


def make_array_arguments(case: Case) -> dict[str, Array]:
    variant, shape, column_count = case.variant, case.shape, case.column_count
    if variant.endswith("valid"):  # "N valid" keeps the first N columns.
        return {"where": case.make_column_indices() < int(variant.split()[0])}
    arrays, names = {}, _INNER_AXIS_VARIANTS.get(variant, case.options)
    if variant == "flags":
        return {"lengths": jnp.asarray(make_sequence_lengths(shape[0], column_count))}
    if variant in ("padding", "bias", "dense"):
        where = jnp.arange(column_count) < make_sequence_lengths(shape[0], column_count)
        arrays["where"] = where & jnp.tri(*shape[2:], dtype=bool) if variant == "dense" else where
        names = ("bias",) if variant == "bias" else ()

    key, row_shape = jax.random.key(1), case.get_shape(column_size=1)
    # The bias broadcasts along the first non-reduced axis, and "shared where" along the second.
    broadcast_axis = 1 if case.axis == -1 else 2
    shared_shape = (*shape[:broadcast_axis], 1, *shape[broadcast_axis + 1 :])
    length_range = column_count // 2, column_count + 1
    factories = {
        "where": lambda: jax.random.bernoulli(key, 0.8, shape),
        "shared where": lambda: jax.random.bernoulli(key, 0.8, shared_shape),
        "bias": lambda: jax.random.normal(key, (1, *shape[1:]), case.dtype),
        "lengths": lambda: jax.random.randint(key, row_shape, *length_range, np.int32),
        "sink": lambda: jax.random.normal(key, row_shape, case.dtype),
    }
    return arrays | {name.split()[-1]: factories[name]() for name in names if name in factories}


def _transform_logits(xp: Any, x: Any, arguments: dict[str, Any]) -> Any:
    if "scale" in arguments:
        x = x * arguments["scale"]
    if softcap := arguments.get("softcap"):
        x = softcap * xp.tanh(x / softcap)
    if "bias" in arguments:
        x = x + arguments["bias"]
    return xp.maximum(x, arguments["min_logit"]) if "min_logit" in arguments else x


def _build_mask(xp: Any, case: Case, arguments: dict[str, Any], **placement: Any) -> Any:
    """Returns the conjunction of the masks in `arguments`, or None if there is none."""
    queries, keys = (xp.arange(size, **placement) for size in case.shape[-2:])
    queries, masks = queries[:, None], [arguments["where"]] if "where" in arguments else []
    if "lengths" in arguments:
        masks.append((case.make_column_indices() if case.options else keys) < arguments["lengths"])
    if "is_causal" in arguments:
        masks.append(
            xp.tri(*case.shape[-2:], dtype=bool)[None] if case.options else keys <= queries
        )
    if window := arguments.get("local_window_size"):
        masks.append((keys <= queries) & (keys > queries - (window[0] + 1)))
    return functools.reduce(xp.logical_and, masks) if masks else None


def fill_masked_logits(xp: Any, case: Case, x: Any, arguments: Any, **placement: Any) -> Any:
    """Applies the arguments of a variant to `x`, and sets masked logits to `finfo.min`."""
    if not arguments:
        return x
    x = _transform_logits(xp, x, arguments)
    return xp.where(_build_mask(xp, case, arguments, **placement), x, xp.finfo(x.dtype).min)


def compute_baseline(case: Case, x: Array, arguments: dict[str, Any]) -> Array:
    if not case.options:
        return getattr(jax.nn, case.op)(fill_masked_logits(jnp, case, x, arguments), case.axis)
    x = x.astype(arguments.get("dtype", x.dtype))
    x = _transform_logits(jnp, x, {"scale": 1, "bias": 0} | arguments)
    where = _build_mask(jnp, case, arguments)
    if "sink" not in arguments:
        return getattr(jax.nn, case.op)(x, case.axis, where)
    lse = jax.nn.logsumexp(x, case.axis, keepdims=True, where=where)
    x = x if where is None else jnp.where(where, x, -np.inf)
    log_probabilities = x - jnp.logaddexp(lse, arguments["sink"])
    return log_probabilities if case.op == "log_softmax" else jnp.exp(log_probabilities)


def compute_traffic(case: Case) -> tuple[float, float]:
    """Returns the minimum forward and backward memory traffic, in multiples of `case.nbytes`."""

    @jax.jit
    def compute_read_fraction() -> Array | float:
        arguments = make_array_arguments(case) | get_static_arguments(case)
        if case.variant not in _ATTENTION_VARIANTS:
            arguments.pop("where", None)  # Only an attention mask has ranges that kernels skip.
        mask = _build_mask(jnp, case, arguments)
        return 1.0 if mask is None else mask.mean(dtype=np.float32)

    read_fraction = float(compute_read_fraction())
    arrays = jax.eval_shape(lambda: make_array_arguments(case))
    # With `options`, the mask and bias count only where `lengths` and `is_causal` keep the logits.
    weight = (read_fraction if case.options else 1) / case.nbytes
    mask_size, bias_size = (
        weight * arrays[name].size * arrays[name].dtype.itemsize if name in arrays else 0
        for name in ("where", "bias")
    )
    output_size = 2 if "dtype" in case.options else 1
    forward = output_size + read_fraction + mask_size + bias_size
    return forward, 1 + read_fraction * (1 + output_size) + mask_size
