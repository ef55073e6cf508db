"""The `jax.jit` around the body of each public function."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def jit_always(*static_argnums: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `jax.jit`, but also under `jax.disable_jit`.

    The jit keeps an eager call from tracing the derivative rules again. Run op by op, the body
    would also expose its NaN and infinite constants to `jax.debug_nans` and `jax.debug_infs`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with jax.disable_jit(False):
                return jitted(*args, **kwargs)

        return call

    return decorate
