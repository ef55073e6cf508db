"""What an operator supplies for each of its primitives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

type Implementation = Literal["cuda", "xla"] | None
# One label for each dimension of an array. None marks a dimension of size 1, which broadcasts.
type Labels = tuple[str | None, ...]


class Params(Protocol):
    """A primitive's static parameters. They are hashable, and their repr identifies them."""

    @property
    def op(self) -> str: ...  # `explain` and errors report this and the dtype.
    @property
    def logit_dtype(self) -> np.dtype: ...
    @property
    def implementation(self) -> Implementation: ...


class ArrayType(NamedTuple):
    labels: Labels
    dtype: np.dtype


class Signature(NamedTuple):
    """Dimensions with the same label have the same size and the same sharding."""

    inputs: Sequence[Labels]  # In the order of `jax.tree.leaves`.
    outputs: Sequence[ArrayType]
    cotangents: Sequence[ArrayType] = ()  # Further arguments, in which the primitive is linear.
    broadcast_inputs: Sequence[int] = ()  # Indices of inputs that vmap may leave at size 1.
    unsharded_labels: Sequence[str] = ()  # Dimensions that a kernel needs whole.
    allows_gather: bool = False  # Whether an Auto mesh gathers those, in place of pure JAX.
    # Whether each output is a sum over the labels that it lacks, to which all-zero arguments add 0.
    is_summed: bool = False
    # For each output that has the shape of an input, the index of that input.
    gradient_inputs: Sequence[int] = ()
    axis_names: Sequence[Hashable] = ()  # Of the collectives inside the primitive.


class Shard(NamedTuple):
    """By label: the mesh axes that split a dimension, and its size before any split."""

    mesh_axes: Mapping[str, tuple[Hashable, ...]]
    global_sizes: Mapping[str, int]  # XLA pads the last shards if the mesh does not divide these.

    def find_unpadded(self, label: str, shape: tuple[int, ...], axis: int) -> Array | None:
        """Returns a mask along `axis` of this shard's own elements, or None without padding."""
        names, size = self.mesh_axes.get(label, ()), shape[axis]
        if not names or size * jax.lax.axis_size(names) <= self.global_sizes[label]:
            return None
        mask_shape = [size if each == axis else 1 for each in range(len(shape))]
        indices = jax.lax.broadcasted_iota(np.int32, mask_shape, axis)
        return indices + jax.lax.axis_index(names) * size < self.global_sizes[label]


class Kernel(NamedTuple):
    name: str  # For `explain`.
    cuda_impl: Callable[..., Sequence[Array]]  # (*inputs, *cotangents)


class Fallback(NamedTuple):
    reason: str
    is_unsupported: bool = True  # Whether implementation="cuda" raises.


class PrimitiveDefinition(NamedTuple):
    """`inputs` are pytrees of arrays, and `avals` the same pytrees of their abstract values."""

    name: str
    direction: Literal["forward", "backward"]
    # (params, *input avals)
    get_signature: Callable[..., Signature]
    # (params, *inputs, *cotangents). The fallback, and the source of all higher derivatives.
    xla_impl: Callable[..., Sequence[Array]]
    # (params, device, *input avals, *cotangent avals), on static shapes that are not empty.
    # A primitive that never has a kernel gives the reason instead. None marks a composite, whose
    # `xla_impl` calls other primitives, and runs on each shard on every platform.
    select_kernel: Callable[..., Kernel | Fallback] | Fallback | None
    # (params, index, axis name) -> params. Without it, vmap adds a leading axis and keeps params.
    insert_batch_axis: Callable[[Any, int, Hashable], Params] | None = None
    # (params, shard, *inputs, *cotangents). For collectives or positions that a shard needs.
    run_on_shard: Callable[..., Sequence[Array]] | None = None
    # "cpu" or "cuda" -> (params, *input avals) -> params, for a form of `xla_impl` that is faster
    # on one device of that platform. That form is never differentiated, transposed or batched.
    tune_xla_impl: Mapping[str, Callable[..., Params]] = {}
    # (params, *inputs). Differentiated in place of `xla_impl`. Unlike a custom derivative around
    # the primitive, it sees the dimensions that an inner vmap has added.
    differentiable_impl: Callable[..., Sequence[Array]] | None = None
    # Whether `xla_impl` slices or reshapes dimensions in ways that an Explicit mesh forbids.
    needs_auto_axes: bool = False

    @property
    def is_composite(self) -> bool:
        return self.select_kernel is None
