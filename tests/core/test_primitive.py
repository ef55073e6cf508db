"""A new operator gets every transformation from its definition, and the layers stay separate."""

import ast
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from jaxsoftmax._core.autodiff import define_custom_vjp
from jaxsoftmax._core.definition import ArrayType, Fallback, PrimitiveDefinition, Signature
from jaxsoftmax._core.primitive import define_primitive
from tests.helpers.assertions import assert_derivatives_close
from tests.helpers.inputs import make_normal
from tests.helpers.meshes import enable_cpu_partitioning
from tests.helpers.transformations import TRANSFORMATIONS

KEYS = make_normal((6, 6), seed=2)


class ScoreParams(NamedTuple):
    op: str = "scores"
    logit_dtype: np.dtype = np.dtype("float32")
    implementation: str | None = None


def compute_scores(_, query, key):
    return [jnp.tanh(jnp.einsum("...qd,...kd->...qk", query, key))]


def compute_query_gradient(_, query, key, cotangent):
    return list(jax.vjp(lambda query: compute_scores(_, query, key)[0], query)[1](cotangent))


def get_forward_signature(params, query, _):
    batch = tuple(f"batch_{axis}" for axis in range(query.ndim - 2))
    inputs = [(*batch, "query", "feature"), (*batch, "key", "feature")]
    return Signature(inputs, [ArrayType((*batch, "query", "key"), params.logit_dtype)])


def get_backward_signature(params, *avals):
    forward = get_forward_signature(params, *avals)
    gradient = ArrayType(forward.inputs[0], params.logit_dtype)
    return forward._replace(outputs=[gradient], cotangents=forward.outputs)


bind_forward, bind_backward = (
    define_primitive(PrimitiveDefinition(*fields, lambda *_: Fallback("no kernel")))
    for fields in (
        ("scores", "forward", get_forward_signature, compute_scores),
        ("scores_grad", "backward", get_backward_signature, compute_query_gradient),
    )
)


def compute_vjp(params, arrays, _=None):
    def pull_back(cotangent):
        return {"query": bind_backward(params, arrays["query"], KEYS, cotangents=[cotangent])[0]}

    return bind_forward(params, arrays["query"], KEYS)[0], pull_back


scores = define_custom_vjp(lambda *arguments: compute_vjp(*arguments)[0], compute_vjp)


@pytest.mark.parametrize("name", ["grad", "jvp", "hessian", "vmap of grad", "grad of vmap"])
def test_transformations(name):
    transform, x = TRANSFORMATIONS[name], make_normal((3, 6), scale=0.2)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(transform(lambda x: scores(ScoreParams(), {"query": x})))(x)
        assert_derivatives_close(actual, transform(lambda x: compute_scores(None, x, KEYS)[0])(x))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [("a", "b"), ("b", "a"), (("b", "a"), None)], ids=str)
def test_dimensions_of_equal_size_are_sharded_by_label(monkeypatch, axis_type, specs):
    enable_cpu_partitioning(monkeypatch.setattr)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    arrays = list(make_normal((2, 8, 8)))
    sharded = jax.device_put(arrays, [jax.NamedSharding(mesh, P(spec)) for spec in specs])
    compiled = jax.jit(lambda *x: bind_forward(ScoreParams(), *x)[0]).lower(*sharded).compile()
    assert "all-" not in compiled.as_text()
    assert compiled.output_shardings.is_equivalent_to(jax.NamedSharding(mesh, P(*specs)), 2)
    np.testing.assert_allclose(compiled(*sharded), np.tanh(arrays[0] @ arrays[1].T), atol=1e-5)


def test_layers_import_only_downward():
    root, layers = pathlib.Path(jaxsoftmax.__file__).parent, ["_core", "_rowwise", "_ops"]
    for index, layer in enumerate(layers):
        for file in (root / layer).rglob("*.py"):
            nodes = ast.walk(ast.parse(file.read_text()))
            for module in (node.module for node in nodes if isinstance(node, ast.ImportFrom)):
                package, *path = module.split(".")
                assert package != "jaxsoftmax" or path[0] in layers[: index + 1], (file, module)
                is_extension_api = package == "jax" and path[:1] not in (
                    [],
                    ["typing"],
                    ["custom_derivatives"],
                )
                assert layer == "_core" or not is_extension_api, (file, module)
