"""Seeded random calls over all options, compared with the reference.

JAXSOFTMAX_RANDOM_CASES sets the number of seeds.
"""

import os

import jax
import numpy as np
import pytest

from tests.helpers.attention import assert_attention, check_attention, make_sequences
from tests.helpers.inputs import make_normal

SEEDS = range(int(os.environ.get("JAXSOFTMAX_RANDOM_CASES", "48")))


def choose(rng, *options):
    return options[rng.integers(len(options))]


def make_broadcast_shape(rng, shape):
    """Gives some dimensions size 1. The lengths are usually kept."""
    odds = [0.5] * (len(shape) - 2) + [0.75, 0.9]
    return tuple(size if rng.random() < p else 1 for size, p in zip(shape, odds, strict=True))


def make_block_mask(rng, shape):
    """Has empty, full and partial tiles, and queries with no key."""
    queries, keys = (np.arange(size) // choose(rng, 1, 37, 64, 128) for size in shape[-2:])
    blocks = rng.random((*shape[:-2], queries[-1] + 1, keys[-1] + 1)) < choose(rng, 0.3, 0.8)
    return blocks[..., queries[:, None], keys]


def make_arguments(seed, is_decoding=False):
    rng = np.random.default_rng(seed)
    batch = choose(rng, (), (2,), (3,), (2, 2), (2, 1, 2))
    lengths = [choose(rng, 1, 64, 128, 256, *rng.integers(2, 300, 6).tolist()) for _ in range(2)]
    lengths[1] = choose(rng, *lengths)
    if is_decoding:
        lengths = [choose(rng, 1, 1, 3, 16), choose(rng, 256, *rng.integers(65, 1500, 3).tolist())]
    heads = choose(rng, (1, 1), (2, 2), (3, 1), (4, 2), *[(12, 2)] * is_decoding)
    head_dim = choose(rng, 5, 8, 32, 40, 64, 64, 72, 128, 128, 136, 256)
    dtype = choose(rng, "bfloat16", "bfloat16", "float16", "float32", "float32")
    head_dims = head_dim, choose(rng, head_dim, head_dim, 20, 96)
    shape = (*batch, heads[0], *lengths)
    bias = make_normal(make_broadcast_shape(rng, shape), choose(rng, dtype, "float32"), seed, 2)
    mask = make_block_mask(rng, make_broadcast_shape(rng, shape))
    if rng.random() < 0.4:
        bias[~make_block_mask(rng, bias.shape)] = -np.inf
    ids = [rng.integers(-2, 2, (*batch, size), np.int32) for size in lengths]
    dropout = {"dropout_rng": jax.random.key(seed), "broadcast_dropout": choose(rng, True, False)}
    optional = [
        {"bias": bias},
        {"mask": mask.astype(choose(rng, bool, "float32", "int8"))},
        {"mask": mask},
        {"scale": choose(rng, 0.1, -0.1, np.array(0.07, "float32"), np.array(0, "float32"))},
        {"softcap": choose(rng, 1.5, 50.0)},
        {"sink": make_normal(heads[:1], seed=seed, scale=3)},
        {"is_causal": True},
        {"local_window_size": tuple(rng.integers(0, 150, 2).tolist())},
        {"query_offset": rng.integers(-40, 200, batch, np.int32)},
        {"segment_ids": tuple(map(choose(rng, np.sort, np.sort, np.asarray), ids))},
        {"query_seq_lengths": rng.integers(0, lengths[0] + 9, batch, np.int32)},
        {"key_value_seq_lengths": rng.integers(0, lengths[1] + 9, batch, np.int32)},
        {"fully_masked": "zeros"},
        dropout | {"dropout_rate": 0.25},
    ]
    arguments = make_sequences(batch, lengths, heads, head_dims, dtype, seed)
    arguments["precision"] = choose(rng, "default", "highest") if dtype == "float32" else None
    if lengths[0] == 1:
        arguments["query_offset"] = lengths[1] // 2
    density = choose(rng, 0.1, 0.25, 0.5)
    for options in optional:
        arguments |= options if rng.random() < density else {}
    return arguments


@pytest.mark.parametrize("seed", SEEDS)
def test_random_call(attention, seed):
    check_attention(attention, **make_arguments(seed))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_decoding_call(attention, seed):
    arguments = make_arguments(seed, is_decoding=True)
    run = jax.jit(lambda: attention(**arguments, return_residual=True))
    assert_attention((*run(), {}), arguments)
