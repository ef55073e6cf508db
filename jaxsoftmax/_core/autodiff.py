"""Derivatives: an operator's VJP gives the first order, and its `xla_impl` all higher ones."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from jaxsoftmax._core.call import Call

type Arrays = dict[str, Array]
type Pullback = Callable[[Any], Arrays]


def define_custom_vjp(
    forward: Callable[[Any, Arrays], Any],
    vjp: Callable[[Any, Arrays, tuple[str, ...]], tuple[Any, Pullback]],
) -> Callable[[Any, Arrays], Any]:
    """Like `jax.custom_vjp` on `forward(params, arrays)`, but forward mode works too.

    `vjp(params, arrays, names)` returns the result, and a pullback to the gradients of the named
    arrays. The JVP is the transposed pullback, which reverse mode transposes back to a kernel.
    The cotangent of an integer result is None.
    """
    differentiable = jax.custom_jvp(forward, nondiff_argnums=(0,))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def transpose_pullback(params: Any, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
        nonzero_tangents = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        result, pullback = vjp(params, primals[0], tuple(nonzero_tangents))
        inexact = jax.tree.map(lambda leaf: leaf if _is_inexact(leaf) else None, result)
        transposed = jax.linear_transpose(pullback, inexact)(nonzero_tangents)
        remaining = iter(jax.tree.leaves(transposed))
        return result, jax.tree.map(
            lambda leaf: next(remaining) if _is_inexact(leaf) else zero_from_primal(leaf, True),
            result,
        )

    return differentiable


def _is_inexact(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def name_residual[T](arrays: T, name: str) -> T:
    """Lets a `jax.checkpoint` policy save `arrays` by `name`."""
    return jax.tree.map(lambda array: checkpoint_name(array, name), arrays)


def compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[Array], list[Array]]:
    nonzero_tangents = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    custom_impl = call.definition.differentiable_impl

    def run(differentiated: dict[int, Array]) -> list[Array]:
        arguments = [differentiated.get(i, each) for i, each in enumerate(primals)]
        if custom_impl:
            return list(custom_impl(call.params, *call.unflatten(arguments)))
        return call.run_xla_impl(*arguments)

    outputs, output_tangents = jax.jvp(
        run, ({i: primals[i] for i in nonzero_tangents},), (nonzero_tangents,)
    )
    return outputs if custom_impl else call.bind(*primals), output_tangents


def compute_transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Array | None]:
    leaves, linear = call.split(arguments)
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * (len(leaves) + len(linear))
    transposed = dataclasses.replace(call, is_transposed=not call.is_transposed)
    return [
        *[None] * len(leaves),
        *transposed.bind(*leaves, *map(ad.instantiate_zeros, cotangents)),
    ]
