"""Registers a `PrimitiveDefinition` with JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxsoftmax._core.autodiff import compute_jvp, compute_transpose
from jaxsoftmax._core.batching import batch_call
from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Params, PrimitiveDefinition
from jaxsoftmax._core.lowering import lower_call


def define_primitive(definition: PrimitiveDefinition) -> Callable[..., list[Array]]:
    """Returns `bind(params, *inputs, cotangents=())`, which gives the outputs."""
    primitive = Primitive(f"jaxsoftmax_{definition.name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *avals, call: call.get_output_avals(avals))
    ad.primitive_jvps[primitive] = compute_jvp
    ad.primitive_transposes[primitive] = compute_transpose
    batching.fancy_primitive_batchers[primitive] = batch_call
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(
            primitive, functools.partial(lower_call, platform=platform), platform
        )

    def bind(params: Params, *inputs: Any, cotangents: Sequence[Array] = ()) -> list[Array]:
        leaves, tree = jax.tree.flatten(inputs)
        return Call(primitive, definition, params, tree).bind(*leaves, *cotangents)

    return bind
