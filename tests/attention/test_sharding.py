"""Attention on meshes: its values on virtual CPUs, and its programs for several GPUs."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from tests.helpers.attention import assert_attention, make_sequences, run_attention
from tests.helpers.inputs import make_mask, make_normal
from tests.helpers.meshes import enable_cpu_partitioning

# Of the query, and of the key and value.
SPECS = {
    "batch": (P(("a", "b")), P(("a", "b"))),
    "batch and heads": (P("a", None, "b"), P("a", None, "b")),
    "more shards than key heads": (P(None, None, ("a", "b")), P()),
    "positions": (P("a", "b"), P("a", "b")),
    "only keys": (P(), P("b", None, "a")),
}


@pytest.fixture(autouse=True)
def partition_on_cpus(monkeypatch):
    enable_cpu_partitioning(monkeypatch.setattr)


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def make_arguments(batch_size, length, head_counts):
    heads = head_counts[0]
    return make_sequences((batch_size,), (length, length), head_counts, (8, 8)) | {
        "bias": make_normal((1, heads, length, length)),
        "mask": make_mask((batch_size, 1, length, length)),
        "scale": np.array(0.3, "float32"),
        "query_seq_lengths": np.arange(batch_size, dtype=np.int32) + length - 3,
        "is_causal": True,
        "precision": "highest",
    }


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", SPECS)
def test_values_and_gradients(axis_type, name):
    arguments, mesh = (
        make_arguments(4, 32, (8, 2)) | {"sink": make_normal((8,))},
        make_mesh(axis_type),
    )
    specs = dict(zip(("query", "key", "value"), (*SPECS[name], SPECS[name][1]), strict=True))
    with jax.set_mesh(mesh):
        sharded = {name: jax.device_put(arguments[name], spec) for name, spec in specs.items()}
        results = run_attention(jaxsoftmax.dot_product_attention, **arguments | sharded)
    assert_attention(results, arguments)


@pytest.mark.parametrize("spec", [P("a", "b"), P("a", None, "b")], ids=str)
def test_uneven_shards(spec):
    arguments = make_arguments(3, 33, (3, 1))

    def attend(query, **options):
        # The logarithm makes XLA's padding of the shards NaN or infinite.
        sharding = jax.NamedSharding(make_mesh(AxisType.Auto), spec)
        query = jax.numpy.log(jax.lax.with_sharding_constraint(jax.numpy.exp(query), sharding))
        return jaxsoftmax.dot_product_attention(query, **options)

    assert_attention(run_attention(attend, **arguments), arguments)


def test_shard_map_sums_the_gradient_of_a_replicated_bias():
    arguments = make_arguments(4, 8, (2, 2))

    def attend(query, key, value, mask, query_seq_lengths, bias, scale, **options):
        def run(query, key, value, mask, lengths, bias, scale):
            return jaxsoftmax.dot_product_attention(
                query, key, value, bias, mask, query_seq_lengths=lengths, scale=scale, **options
            )

        shard = functools.partial(jax.shard_map, mesh=make_mesh(AxisType.Auto), out_specs=P("a"))
        specs = (P("a"),) * 5 + (P(), P())
        return shard(run, in_specs=specs)(query, key, value, mask, query_seq_lengths, bias, scale)

    assert_attention(run_attention(attend, **arguments), arguments)
