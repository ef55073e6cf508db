"""Runs every kernel instantiation with all operands. `scripts/sanitize` runs this file."""

import jax
import numpy as np
import pytest

from tests.helpers.attention import assert_attention, check_attention, make_sequences
from tests.helpers.inputs import make_mask, make_normal


@pytest.mark.parametrize("attention_variant", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("head_dim", [24, 64, 128, 200])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "highest"])
@pytest.mark.parametrize("query_count", [150, 10])
def test_all_operands(attention, dtype, head_dim, query_count):
    dtype, precision = ("float32", "highest") if dtype == "highest" else (dtype, None)
    queries, keys = np.arange(query_count), np.arange(300)
    arguments = make_sequences((2,), (query_count, 300), (2, 1), (head_dim, head_dim), dtype) | {
        "precision": precision,
        "mask": make_mask((2, 1, query_count, 300)) & (queries % 9 != 0)[:, None],
        "bias": make_normal((2, query_count, 300), dtype),
        "segment_ids": (queries // 130, keys // 130),
        "key_value_seq_lengths": np.int32([300, 131]),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(0),
    }
    if query_count > 16:
        check_attention(attention, **arguments)
    else:  # Without derivatives, the kernel splits the keys.
        assert_attention((*attention(**arguments, return_residual=True), {}), arguments)
