"""Runs a function together with its derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers.inputs import make_normal

X = make_normal((3, 6))
WEIGHTS = make_normal((3, 6), seed=1)


def run_vjp(function, x, cotangent):
    result, pullback = jax.vjp(function, x)
    return result, pullback(cotangent)[0]


def run_with_gradients(function, x, cotangent, constants=(), slice_runner=None, **options):
    """Returns the result, and the gradient of each input not in `constants`, from one program.

    Arrays in `options` are traced. A `slice_runner` compiles each pass as a separate program.
    """
    arrays = {name: each for name, each in options.items() if isinstance(each, np.ndarray)}
    static = {name: each for name, each in options.items() if name not in arrays}
    arrays["x"] = x
    names = {"x", "scale", "bias", "sink", "targets"} & {*arrays} - {*constants}
    differentiated = {name: arrays.pop(name) for name in names}

    def run_forward(arrays, differentiated):
        operands = arrays | differentiated
        return function(operands.pop("x"), **operands, **static)

    def linearize(arrays, differentiated):
        return jax.vjp(functools.partial(run_forward, arrays), differentiated)

    def run_passes(arrays, differentiated, cotangent):
        return run_vjp(functools.partial(run_forward, arrays), differentiated, cotangent)

    if slice_runner is None:
        result, gradients = jax.jit(run_passes)(arrays, differentiated, cotangent)
    else:
        result = slice_runner(run_forward, arrays, differentiated)
        _, pullback = jax.jit(linearize)(arrays, differentiated)
        (gradients,) = slice_runner(lambda pullback, g: pullback(g), pullback, cotangent)
    for name, array in differentiated.items():
        assert gradients[name].dtype == array.dtype
    return result, gradients


def make_loss(f):
    return lambda x: jnp.sum(jnp.sin(f(x)) * WEIGHTS)


def make_scan(f):
    return lambda x: jax.lax.scan(lambda carry, _: (carry + f(carry), None), x, length=3)[0]


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(make_loss(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (WEIGHTS,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](WEIGHTS),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(make_loss(f)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(make_loss(f))),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(make_loss(f))),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(make_loss(f))),
    "third order": lambda f: jax.grad(lambda x: jnp.sum(jax.hessian(make_loss(f))(x) ** 2)),
    "remat": lambda f: jax.grad(make_loss(jax.checkpoint(f))),
    "scan": lambda f: jax.grad(make_loss(make_scan(f))),
    "hessian of scan": lambda f: jax.hessian(make_loss(make_scan(f))),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(make_loss(f)))(jnp.stack([x, 2 * x])),
    "grad of vmap": lambda f: jax.grad(lambda x: make_loss(jax.vmap(f))(jnp.stack([x, 2 * x]))),
}
