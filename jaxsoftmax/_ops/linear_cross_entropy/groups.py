"""Converts arrays with any token axes and vmap axes to the three dimensions of `run_chunks`."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._ops.linear_cross_entropy.params import PARAMETER_NAMES, LinearInputs


class Groups(NamedTuple):
    """A group is the tokens that share one kernel and bias."""

    shape: tuple[int, ...]  # Of the vmap axes. It has size 1 where the parameters are shared.
    token_shape: tuple[int, ...]  # Includes the vmap axes.

    @classmethod
    def from_inputs(cls, inputs: LinearInputs) -> Self:
        bias_shape = () if inputs.bias is None else inputs.bias.shape[:-1]
        shape = jnp.broadcast_shapes(inputs.kernel.shape[:-2], bias_shape)
        return cls(shape, inputs.hidden.shape[:-1])

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size != 1]

    @property
    def shared_sizes(self) -> list[int]:
        return [size for axis, size in enumerate(self.token_shape) if axis not in self.axes]

    def flatten(self, name: str, array: Array) -> Array:
        if name in PARAMETER_NAMES:
            sizes = array.shape[len(self.shape) :]
            array = jnp.broadcast_to(array, self.shape + sizes)
        else:
            sizes = math.prod(self.shared_sizes), array.shape[-1]
            array = jnp.moveaxis(array, self.axes, range(len(self.axes)))
        return array.reshape(math.prod(self.shape), *sizes)

    def unflatten(self, name: str, array: Array, inputs: LinearInputs) -> Array:
        """The gradient of a parameter is summed over the groups that share it."""
        if name in PARAMETER_NAMES:
            axes = [axis for axis in self.axes if getattr(inputs, name).shape[axis] == 1]
            return array.reshape(self.shape + array.shape[1:]).sum(axes, keepdims=True)
        group_sizes = (self.shape[axis] for axis in self.axes)
        array = array.reshape(*group_sizes, *self.shared_sizes, array.shape[-1])
        return jnp.moveaxis(array, range(len(self.axes)), self.axes)
