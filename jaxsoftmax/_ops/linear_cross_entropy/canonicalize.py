"""Checks the caller's arrays, and converts them to `LinearInputs`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsoftmax._core.arrays import broadcast_against, convert_to_float, get_accumulator_dtype
from jaxsoftmax._core.autodiff import Arrays
from jaxsoftmax._core.partitioning import unify_types
from jaxsoftmax._core.validation import convert_to_real_array, is_broadcastable
from jaxsoftmax._ops.linear_cross_entropy.params import (
    FEATURE_LABELS,
    LinearInputs,
    get_axis_labels,
)


def check_arrays(arguments: dict[str, Any]) -> Arrays:
    """Checks the shapes, and appends an axis of size 1 to the labels and the weights."""
    arrays = {name: convert_to_real_array(name, value) for name, value in arguments.items()}
    hidden_shape, kernel_shape = arrays["hidden"].shape, arrays["kernel"].shape
    if not hidden_shape or len(kernel_shape) != 2 or hidden_shape[-1] != kernel_shape[0]:
        raise ValueError(
            "hidden must be [batch..., features] and kernel [features, classes], got shapes "
            f"{hidden_shape} and {kernel_shape}. Pass a tied embedding as embedding.T"
        )
    if "bias" in arrays and arrays["bias"].shape != kernel_shape[1:]:
        raise ValueError(
            f"bias must have shape {kernel_shape[1:]}, one value for each class of kernel, "
            f"got shape {arrays['bias'].shape}"
        )
    batch_shape = hidden_shape[:-1]
    expected_shapes = {"labels": batch_shape, "weights": batch_shape, "scale": (*batch_shape, 1)}
    for name, expected in expected_shapes.items():
        shape = arrays[name].shape if name in arrays else expected
        has_valid_rank = len(shape) == len(expected) or (not shape and name != "labels")
        if not (has_valid_rank and is_broadcastable(shape, expected)):
            raise ValueError(
                f"{name} must have shape {expected} for hidden of shape {hidden_shape}, "
                f"got shape {shape}"
            )
    return {
        name: array[..., None] if name in ("labels", "weights") else array
        for name, array in arrays.items()
    }


def canonicalize_arrays(arrays: Arrays) -> tuple[LinearInputs, np.dtype]:
    """Returns the inputs, and the dtype of the logits."""
    arrays = {name: jnp.asarray(array) for name, array in arrays.items()}
    factors = {name: convert_to_float(arrays.pop(name)) for name in ("hidden", "kernel")}
    if "bias" in arrays:
        factors["bias"] = arrays.pop("bias")
    logit_dtype = jnp.result_type(*factors.values())
    factors["kernel"] = factors["kernel"].astype(
        jnp.result_type(factors["hidden"], factors["kernel"])
    )
    zeros = jnp.zeros((*factors["hidden"].shape[:-1], 1), bool)
    for name, array in arrays.items():
        array = array if name == "labels" else array.astype(get_accumulator_dtype(logit_dtype))
        arrays[name] = broadcast_against(array, zeros)
    return LinearInputs(**factors, **arrays), logit_dtype


def unify_input_types(arrays: Arrays) -> Arrays:
    """On an Explicit mesh, this gathers a kernel that is sharded along the features."""
    labels = {name: get_axis_labels(name, array.shape) for name, array in arrays.items()}
    return unify_types(arrays, labels, FEATURE_LABELS)
