"""Kernels on Auto meshes: the programs compiled for several GPUs, and the persistent cache."""

import gc
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_values
from tests.helpers.inputs import make_normal
from tests.helpers.meshes import enable_cpu_partitioning
from tests.helpers.operators import cross_entropy

CACHED_PROGRAM = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import jaxsoftmax
from tests.helpers.meshes import enable_cpu_partitioning

enable_cpu_partitioning()
x = jax.numpy.zeros((4, 8))
x = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a")))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
step = jax.jit(jax.value_and_grad(lambda x: getattr(jaxsoftmax, sys.argv[2])(x).sum()))
assert "CustomSPMDPartitioning" in step.lower(x).as_text()
print(round(float(step(x)[0])), "/jax/compilation_cache/cache_hits" in events)
"""


def compile_program(function, *arguments, **options):
    """Returns the element count of each kernel's first operand, and the collectives."""
    text = jax.jit(function, **options).lower(*arguments).compile().as_text()
    kernels = re.findall(
        r'target="jaxsoftmax_\w+", operand_layout_constraints=\{\w+\[([\d,]+)\]', text
    )
    collectives = re.findall(r" (all-[a-z]+|collective-[a-z]+|reduce-scatter)[a-z-]*\(", text)
    return [np.prod(list(map(int, each.split(",")))) for each in kernels], set(collectives)


def compute_loss_gradient(x):
    labels = np.zeros(x.shape[:2], np.int32)
    return jax.grad(lambda x: cross_entropy(jaxsoftmax.softmax(x), labels).sum())(x)


@pytest.fixture
def mesh(create_target_gpus):
    return jax.sharding.Mesh(np.reshape(create_target_gpus(4), (2, 2)), ("a", "b"))


@pytest.mark.parametrize("source", ["argument", "in_shardings", "set_mesh", "mixed axis types"])
@pytest.mark.parametrize(
    ("spec", "kernel_count", "collectives"),
    [(P(("a", "b")), 4, set()), (P("a", None, "b"), 6, {"all-reduce"})],
)
def test_kernels_get_the_shards(mesh, source, spec, kernel_count, collectives):
    if source == "mixed axis types":
        mesh = mesh.update(axis_types=(AxisType.Explicit, AxisType.Auto))
    sharding, x = jax.NamedSharding(mesh, spec), jax.ShapeDtypeStruct((8, 64, 50304), jnp.bfloat16)
    if source == "in_shardings":
        actual = compile_program(compute_loss_gradient, x, in_shardings=sharding)
    elif source == "argument":
        actual = compile_program(compute_loss_gradient, x.update(sharding=sharding))
    else:
        with jax.set_mesh(mesh):
            actual = compile_program(compute_loss_gradient, x.update(sharding=sharding))
    assert actual == ([x.size // 4] * kernel_count, collectives)


def test_uneven_shards_are_not_gathered(mesh):
    def step(x):
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P("a", None, "b")))
        return jaxsoftmax.logsumexp(x, -1).sum()

    x = jax.ShapeDtypeStruct((7, 64, 50257), np.float32, sharding=jax.NamedSharding(mesh, P()))
    assert compile_program(step, x) == ([4 * 64 * 25129], {"all-reduce"})


@pytest.mark.parametrize("spec", [P("b"), P(("b", "a"))], ids=str)
def test_sharding_of_a_small_operand_does_not_move_the_logits(mesh, spec):
    sharding = jax.NamedSharding(mesh, P(("a", "b")))
    x = jax.ShapeDtypeStruct((8, 64, 50304), "float32", sharding=sharding)
    labels = jax.ShapeDtypeStruct((8, 64), "int32", sharding=jax.NamedSharding(mesh, spec))
    step = jax.jit(jax.grad(lambda x, labels: cross_entropy(x, labels).mean()))
    compiled = step.lower(x, labels).compile()
    assert compiled.output_shardings.is_equivalent_to(sharding, 3)
    assert not re.search(r"50304\].* (all-|collective-)[a-z-]+\(", compiled.as_text())


@pytest.mark.parametrize(("dtype", "axis"), [("float64", 2), ("float32", (1, 2))])
def test_unsupported_calls_fall_back(mesh, dtype, axis):
    x = jax.ShapeDtypeStruct(
        (8, 64, 50304), dtype, sharding=jax.NamedSharding(mesh, P("a", None, "b"))
    )
    assert compile_program(lambda x: jaxsoftmax.softmax(x, axis, lengths=9), x) == (
        [],
        {"all-reduce"},
    )


def test_second_process_hits_the_persistent_cache(tmp_path):
    def run_process(name):
        command = [sys.executable, "-c", CACHED_PROGRAM, str(tmp_path), name]
        options = {
            "env": os.environ | {"JAX_PLATFORMS": "cpu"},
            "cwd": pathlib.Path(__file__).parents[2],
        }
        return subprocess.check_output(command, text=True, **options).split()

    assert run_process("softmax") == ["4", "False"]
    assert run_process("softmax") == ["4", "True"]
    assert run_process("log_softmax") == ["-67", "False"]


def test_callback_outlives_a_later_equal_lowering(monkeypatch):
    enable_cpu_partitioning(monkeypatch.setattr)
    x = make_normal((4, 9))
    sharded = jax.device_put(
        x, jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "a"), P("a"))
    )
    first, second = (jax.jit(lambda x: jaxsoftmax.softmax(x)).lower(sharded) for _ in range(2))
    del second
    jax.clear_caches()
    gc.collect()
    assert_values(first.compile()(sharded), reference.softmax(x))
