"""The sizes from which pure JAX takes the forms that suit XLA's CPU backend.

XLA gives YNNPACK each large reduction with the arithmetic around it. Such a fusion has one result,
and holds neither a select nor an op on a small array. What it cannot hold is stored in memory.
"""

import math

MIN_FUSED_SIZE = 4096  # XLA's own limit, in the elements of an op.
# On smaller arrays a branch costs more than it saves.
MIN_SPECULATIVE_SIZE = 2**15
# Most arrays of shorter rows have a row that one logit dominates.
MIN_UNDOMINATED_COLUMN_COUNT = 32
# Each row of a reduction has an overhead that a few columns do not amortize.
MAX_UNROLLED_COLUMN_COUNT = 8
# On a shorter last axis, each op in a fusion costs more than a select outside it.
MIN_VECTORIZED_AXIS_SIZE = 16


def is_statically_large(shape: tuple[int, ...], min_size: int) -> bool:
    """Returns whether `shape` has no symbolic size and at least `min_size` elements."""
    return all(isinstance(size, int) for size in shape) and math.prod(shape) >= min_size
