"""The general kernel's row schedule visits each row once, and indexes every operand correctly."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsoftmax._rowwise.indexing import schedule_rows
from jaxsoftmax._rowwise.params import Operands


def compute_scheduled_indices(axes, row_count):
    remainder = np.arange(row_count)
    indices = np.zeros((row_count, len(Operands._fields) + 2), int)
    for axis in axes:
        remainder, coordinate = np.divmod(remainder, axis.size)
        indices += coordinate[:, None] * axis.strides
    assert not remainder.any()
    return indices.T


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 12), st.booleans(), st.booleans()), min_size=1, max_size=4),
    st.sampled_from([1, 1000, 9001, 10**6]),
)
def test_any_broadcast_pattern(axes, column_count):
    shape = tuple(size for size, _, _ in axes)
    mask, bias = ([axis[0] if axis[field] else 1 for axis in axes] for field in (1, 2))
    logits, mask_type, bias_type = (
        jax.ShapeDtypeStruct((*each, column_count), np.float32) for each in (shape, mask, bias)
    )
    order = schedule_rows(logits, Operands(mask=mask_type, bias=bias_type), len(shape) - 1)
    mask_index, _, _, bias_index, _, row, query = compute_scheduled_indices(order, np.prod(shape))
    assert sorted(row) == list(range(np.prod(shape)))
    np.testing.assert_array_equal(query, row % shape[-1])
    for actual, sizes in ((mask_index, mask), (bias_index, bias)):
        expected = np.broadcast_to(np.arange(np.prod(sizes)).reshape(sizes), shape)
        np.testing.assert_array_equal(actual, expected.ravel()[row])


def test_heads_with_the_same_mask_are_scheduled_together():
    logits = jax.ShapeDtypeStruct((2, 8, 4096, 4096), np.float32)
    mask = jax.ShapeDtypeStruct((2, 1, 4096, 4096), bool)
    order = schedule_rows(logits, Operands(mask), None)
    mask_index, *_ = compute_scheduled_indices(order, 2 * 8 * 4096)
    schedule_indices = np.flatnonzero(mask_index == 1234)
    assert len(schedule_indices) == 8
    assert np.ptp(schedule_indices) < 256
