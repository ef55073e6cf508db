"""A few queries against a long cache, whose keys the kernel splits among blocks."""

import jax
import numpy as np
import pytest

from tests.helpers.attention import assert_attention, make_sequences
from tests.helpers.inputs import NAN

LENGTHS = np.int32([700, 37, 1])


@pytest.mark.parametrize("query_count", [1, 4])
@pytest.mark.parametrize("uses_mask", [False, True])
def test_unfilled_slots_may_hold_nan(attention, query_count, uses_mask):
    arguments = make_sequences((3,), (query_count, 1000), (8, 2), (64, 64), "bfloat16")
    is_filled = np.arange(1000) < LENGTHS[:, None]
    arguments |= (
        {"mask": is_filled[:, None, None]} if uses_mask else {"key_value_seq_lengths": LENGTHS}
    )
    arguments |= {"is_causal": True, "query_offset": np.maximum(LENGTHS - query_count, 0)}
    caches = {name: arguments[name].copy() for name in ("key", "value")}
    for cache in caches.values():
        cache[~is_filled] = NAN
    assert_attention((*attention(**arguments | caches, return_residual=True), {}), arguments)


@pytest.mark.parametrize("key_count", [100, 600, 5000])
def test_sink_counts_once_for_any_number_of_splits(attention, key_count):
    query, values = np.zeros((1, 1, 8), np.float32), np.ones((key_count, 1, 8), np.float32)
    mask = np.isin(np.arange(key_count), [0, 1, key_count - 1])
    output = attention(query, values, values, mask=mask, sink=np.zeros(1, np.float32))
    np.testing.assert_allclose(output, 0.75, rtol=1e-6)


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_query_with_no_key_averages_all_splits(attention, option):
    values = np.broadcast_to(np.arange(900, dtype=np.float32)[:, None, None], (900, 1, 8))
    operands = {"mask": np.zeros(900, bool), "bias": np.full(900, np.finfo(np.float32).min)}
    with jax.default_matmul_precision("highest"):
        output = attention(values[:1], values, values, **{option: operands[option]})
    np.testing.assert_allclose(output, 449.5, rtol=1e-5)


def test_outputs_of_splits_that_cancel(attention):
    arguments = make_sequences((), (1, 512), (2, 2), (32, 32), "bfloat16")
    offsets = np.where(np.arange(512) // 64 % 2, 8, -8)[:, None, None]
    arguments["query"][:], arguments["value"][:] = 0, arguments["value"] + offsets
    with jax.numpy_rank_promotion("raise"):
        results = attention(**arguments, mask=np.ones(512, bool), return_residual=True)
    assert_attention((*results, {}), arguments)


def test_additive_mask_gives_nan(attention):
    arguments = make_sequences((2,), (1, 600), (2, 1), (8, 8))
    mask = np.ones((2, 1, 1, 600), np.float32)
    mask[0] = np.where(np.arange(600) < 9, 0, -1e9)
    output = attention(**arguments, mask=mask)
    assert np.isnan(output[0]).all() and np.isfinite(output[1]).all()
