"""One application of a primitive, as the transformation rules see it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from jaxsoftmax._core.definition import Labels, Params, PrimitiveDefinition, Signature


@dataclasses.dataclass(frozen=True)
class Call:
    """A primitive's only parameter. Its arguments are the input leaves, then the cotangents."""

    primitive: Primitive
    definition: PrimitiveDefinition = dataclasses.field(repr=False, compare=False)
    params: Params
    input_tree: Any
    # A transposed call maps tangents of the outputs to tangents of the cotangents.
    is_transposed: bool = False

    def bind(self, *arguments: Array) -> list[Array]:
        return self.primitive.bind(*arguments, call=self)

    def split[T](self, arguments: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Returns the input leaves and the linear arguments."""
        return arguments[: self.input_tree.num_leaves], arguments[self.input_tree.num_leaves :]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        leaves, linear = self.split(arguments)
        return *self.input_tree.unflatten(leaves), *linear

    def get_signature(self, avals: Sequence[Any]) -> Signature:
        signature = self.definition.get_signature(
            self.params, *self.unflatten(self.split(avals)[0])
        )
        if not self.is_transposed:
            return signature
        return signature._replace(outputs=signature.cotangents, cotangents=signature.outputs)

    def get_argument_labels(self, avals: Sequence[Any]) -> list[Labels]:
        signature = self.get_signature(avals)
        return [*signature.inputs, *(each.labels for each in signature.cotangents)]

    def map_labels[T](self, avals: Sequence[Any], get: Callable[[int, int], T]) -> dict[str, T]:
        """Maps each label to `get(argument index, axis)` of the first dimension that has it."""
        values: dict[str, T] = {}
        for index, labels in enumerate(self.get_argument_labels(avals)):
            for axis, label in enumerate(labels):
                if label is not None and label not in values:
                    values[label] = get(index, axis)
        return values

    def get_output_avals(self, avals: Sequence[Any]) -> list[Any]:
        sizes = self.map_labels(avals, lambda index, axis: avals[index].shape[axis])
        specs = self.map_labels(avals, lambda index, axis: avals[index].sharding.spec[axis])
        return [
            avals[0].update(
                shape=tuple(sizes[label] if label else 1 for label in labels),
                dtype=dtype,
                weak_type=False,
                sharding=avals[0].sharding.update(
                    spec=jax.P(*(specs[label] if label else None for label in labels))
                ),
            )
            for labels, dtype in self.get_signature(avals).outputs
        ]

    def run_xla_impl(self, *arguments: Array) -> list[Array]:
        avals = [jax.typeof(each) for each in arguments]
        if self.definition.needs_auto_axes and any(any(each.sharding.spec) for each in avals):
            shardings = [each.sharding for each in self.get_output_avals(avals)]
            with jax.sharding.use_abstract_mesh(avals[0].sharding.mesh):
                return jax.sharding.auto_axes(self.run_xla_impl, out_sharding=shardings)(*arguments)
        if not self.is_transposed:
            return list(self.definition.xla_impl(self.params, *self.unflatten(arguments)))
        leaves, tangents = self.split(arguments)
        untransposed = dataclasses.replace(self, is_transposed=False)
        transposed = jax.linear_transpose(
            lambda *cotangents: untransposed.run_xla_impl(*leaves, *cotangents),
            *self.get_output_avals(avals),
        )
        return list(transposed(list(tangents)))
