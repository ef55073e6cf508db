"""vmap: the mapped axis becomes one more dimension of a single call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.arrays import align_batch_axes, broadcast_against, create_reduced_zeros
from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Signature


def batch_call(
    mapped_axis: Any, arguments: Sequence[Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int | None]]:
    signature = call.get_signature(list(map(_get_unbatched_type, arguments, dims)))
    if all(dim is None for dim in dims):
        if mapped_axis.name not in signature.axis_names:
            outputs = call.bind(*arguments)
            return outputs, [None] * len(outputs)
        arguments = [jax.lax.broadcast(arguments[0], (mapped_axis.size,)), *arguments[1:]]
        dims = [0, *dims[1:]]

    # If the operator takes a batch axis at any index, the largest argument is not transposed.
    batched = [index for index, dim in enumerate(dims) if dim is not None]
    largest, axis = max(batched, key=lambda index: arguments[index].size), 0
    if insert_batch_axis := call.definition.insert_batch_axis:
        axis = dims[largest] or 0
        call = dataclasses.replace(
            call, params=insert_batch_axis(call.params, axis, mapped_axis.name)
        )
    aligned = align_batch_axes(arguments, dims, axis)

    other_axes = tuple(each for each in range(aligned[largest].ndim) if each != axis)
    zeros = create_reduced_zeros(aligned[largest], other_axes).ravel()
    unexpanded = _find_unexpanded_arguments(call, signature, dims)
    for index, array in enumerate(aligned):
        if index not in unexpanded:
            new_axes = [each for each in range(array.ndim) if each != axis]
            aligned[index] = broadcast_against(array, jnp.expand_dims(zeros, new_axes))
    outputs = call.bind(*aligned)
    return outputs, [axis] * len(outputs)


def _find_unexpanded_arguments(
    call: Call, signature: Signature, dims: Sequence[int | None]
) -> set[int]:
    """A gradient needs the mapped dimension, except in a transposed call whose tangent lacks it.

    Under `grad(vmap(f))`, a shared input then gets one summed gradient, not one for each example.
    """
    indices = {*signature.broadcast_inputs}
    for tangent, index in enumerate(signature.gradient_inputs, len(signature.inputs)):
        if call.is_transposed and index in indices and dims[index] is dims[tangent] is None:
            indices.add(tangent)
        else:
            indices.discard(index)
    return indices


def _get_unbatched_type(array: Array, dim: int | None) -> jax.ShapeDtypeStruct:
    shape = [size for axis, size in enumerate(array.shape) if axis != dim]
    return jax.ShapeDtypeStruct(shape, array.dtype)
