"""Seeded random problems for the row operators, and an error bound that fits all of them."""

import itertools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.assertions import GRADIENT_BOUNDS, assert_gradient
from tests.helpers.inputs import DTYPES, INF, NAN, get_row_shape, sum_to_shape
from tests.helpers.kernel_variants import list_runnable_variants
from tests.helpers.slice_runner import SliceRunner
from tests.helpers.transformations import run_with_gradients

SEEDS = range(int(os.environ.get("JAXSOFTMAX_RANDOM_CASES", "48")))


class RandomCase:
    """The layout and dtypes of one call, and generators of compatible random arguments."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape, self.axes = self._draw_layout()
        self.slice_runner = None
        if self.draw_bool(1 / 3):
            offsets = 0, 0, 0, 1, 2, 3, 4, 5, 8, 15
            self.slice_runner = SliceRunner(seed, self.draw_bool(0.5), offsets)
            self.shape = self._make_sliceable(self.shape)
        self.column_count = math.prod(self.shape[axis] for axis in self.axes)
        self.row_shape = get_row_shape(self.shape, self.axes)
        self.dtype = self.choose(*DTYPES, "bfloat16", "float32")
        self.result_dtype = self.choose(*DTYPES) if self.draw_bool(0.25) else self.dtype
        self.uses_x64 = "float64" in (self.dtype, self.result_dtype) or self.draw_bool(0.1)
        self.compute_dtype = "float64" if self.dtype == "float64" else "float32"

    def run_passes(self, function, x, g, constants=(), **options):
        with jax.enable_x64(self.uses_x64):
            return run_with_gradients(function, x, g, constants, self.slice_runner, **options)

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def choose(self, *values):
        return values[self.rng.integers(len(values))]

    def draw_subset(self, probability, options):
        return {name: value for name, value in options.items() if self.draw_bool(probability)}

    def _draw_layout(self):
        rank = self.choose(1, 2, 2, 3, 3, 4, 4, 5, 6)
        axes = self.choose(
            [rank - 1],
            [rank - 1],
            [self.rng.integers(rank)],
            self.rng.permutation(rank)[: self.rng.integers(1, rank + 1)],
        )
        is_reduced = np.isin(range(rank), axes)
        size_bits = self.rng.uniform(16, 20) if self.draw_bool(0.15) else self.rng.uniform(4, 16)
        column_bits = min(size_bits, 16.7) * (1 if is_reduced.all() else self.rng.random() ** 0.7)
        bits = np.zeros(rank)
        for group, total in ((is_reduced, column_bits), (~is_reduced, size_bits - column_bits)):
            bits[group] = total * self.rng.dirichlet(np.ones(group.sum()))
        return tuple(map(self._draw_size, bits)), tuple(map(int, axes))

    def _make_sliceable(self, shape):
        """Rounds one axis up, so that XLA passes slices of this size without a copy."""
        axis = self.choose(np.argmax(shape), self.rng.integers(len(shape)))
        if math.prod(shape) // shape[axis] > 2**13:
            axis = np.argmax(shape)
        unit = 256 // math.gcd(256, math.prod(shape) // shape[axis])
        return tuple(size + (-size % unit) * int(i == axis) for i, size in enumerate(shape))

    def _draw_size(self, bits):
        size, power = round(2**bits), 2 ** round(bits)
        sizes = size, size, size - size % 8 or size, power, power + self.choose(-1, 1) or 1
        return self.choose(*sizes)

    def draw_axis(self):
        """Returns a random `axis` argument that is equivalent to `axes`."""
        rank = len(self.shape)
        if self.axes == tuple(range(rank)) and self.draw_bool(0.5):
            return None
        axes = tuple(axis - self.choose(0, rank) for axis in self.axes)
        return axes[0] if len(axes) == 1 else axes

    def draw_shape(self, shape, may_drop_axes=False):
        """Returns a random shape that broadcasts to `shape`."""
        probability = self.choose(0.3, 0.7, 1)
        shape = tuple(size if self.draw_bool(probability) else 1 for size in shape)
        while may_drop_axes and shape[:1] == (1,) and self.draw_bool(0.7):
            shape = shape[1:]
        return shape

    def draw_normal(self, shape, dtype, scale=1):
        return np.array(scale * self.rng.standard_normal(shape), jnp.dtype(dtype))

    def draw_mask(self):
        shape = self.draw_shape(self.shape, may_drop_axes=True)
        valid_fraction = self.choose(0.05, 0.7, 0.7, 0.98)
        is_valid = self.rng.random(shape) < valid_fraction
        # Also mask entire slices, as padding does.
        is_valid = is_valid & (self.rng.random(self.draw_shape(shape)) < self.choose(0.8, 1))
        return np.array(is_valid, self.choose(bool, bool, bool, np.float32))

    def draw_logits(self, where, max_magnitude=INF):
        """The logits may have size 1 on axes where `where` has the full size."""
        shape = self.shape
        if where is not None and self.draw_bool(0.1):
            mask_shape = np.broadcast_shapes(where.shape, (1,) * len(shape))
            shape = tuple(np.where(np.equal(mask_shape, shape), self.draw_shape(shape), shape))
        x = self.draw_normal(shape, self.dtype, self.choose(0.1, 1, 3))
        limits = jnp.finfo(self.dtype)
        if self.draw_bool(0.2):
            sign = self.choose(-1, 1)
            magnitude = min(self.choose(3e8, INF, INF), max_magnitude, float(limits.max))
            self.scatter_value(x, sign * magnitude)
        for value in (NAN, INF, -INF, -INF):
            if self.draw_bool(0.1):
                self.scatter_value(x, value)
        return x

    def scatter_value(self, array, value):
        """Writes `value` to about two elements, one entire row, or 90% of one row."""
        row_shape = self.row_shape[len(self.shape) - array.ndim :]
        rows = np.zeros(np.minimum(array.shape, row_shape), bool)
        rows.flat[self.rng.integers(rows.size)] = True
        noise = self.rng.random(array.shape)
        masks = noise < 2 / (array.size + 2), rows | (noise < 0), rows & (noise < 0.9)
        array[self.choose(*masks)] = value

    def corrupt_masked(self, is_valid, *arrays):
        """Fills the masked elements of random `arrays` with NaN or infinity."""
        for array in arrays:
            if self.draw_bool(0.5):
                array[sum_to_shape(array.shape, is_valid) == 0] = self.choose(NAN, INF, -INF)

    def draw_softmax_options(self):
        rank = len(self.shape)
        scale = self.rng.uniform(0.2, 1.5, self.draw_shape(self.row_shape, may_drop_axes=True))
        scale = np.array(scale, self.compute_dtype)
        lengths = self.rng.integers(-1, self.column_count + 3, self.draw_shape(self.row_shape))
        bias_shape = self.draw_shape(self.shape, may_drop_axes=True)
        bias = self.draw_normal(bias_shape, self.choose(self.dtype, self.compute_dtype))
        sink = self.draw_normal(self.draw_shape(self.row_shape), self.compute_dtype, scale=3)
        for array in (bias, sink):
            if self.draw_bool(0.2):
                self.scatter_value(array, self.choose(-INF, -INF, INF, NAN))
        options = {
            "where": self.draw_mask(),
            "scale": self.choose(0.3, scale, np.array(-scale)),
            "softcap": self.choose(0.5, 4.0, 50.0),
            "bias": bias,
            "min_logit": self.choose(-4.0, -1.0, 0.25),
            "lengths": self.choose(
                int(lengths.max()), lengths.astype(self.draw_integer_dtype()), lengths
            ),
            "sink": self.choose(0.5, sink, sink),
            "fully_masked": "uniform",
        }
        if rank > 1 and self.axes == (rank - 1,):
            left, right = (int(self.column_count ** self.rng.random()) - 1 for _ in range(2))
            options |= {"is_causal": True, "local_window_size": self.choose(left, (left, right))}
        return self.draw_subset(self.choose(0, 0.15, 0.3, 0.3, 0.7), options)

    def draw_integer_dtype(self):
        return "int16" if self.column_count < 2**14 and self.draw_bool(0.3) else "int32"

    def draw_labels(self, ignore_index):
        shape = self.choose(*[self.row_shape] * 3, self.draw_shape(self.row_shape))
        labels = self.rng.integers(0, self.column_count, shape)
        for value in (ignore_index, -1, self.column_count):
            if value is not None and self.draw_bool(0.4):
                labels[self.rng.random(labels.shape) < 0.15] = value
        return labels.astype(self.choose("int64", self.draw_integer_dtype()))


def parametrize_seeds(seeds, fixture, variant_names):
    """Pairs each seed with one of `variant_names` that supports its layout."""

    def choose_variant(seed):
        case = RandomCase(seed)
        is_reduced = [axis in case.axes for axis, size in enumerate(case.shape) if size != 1]
        # Kernels reduce at most two groups of adjacent axes.
        group_count = sum(key for key, _ in itertools.groupby(is_reduced))
        return case.choose(*list_runnable_variants(variant_names, group_count <= 2))

    cases = [(seed, choose_variant(seed)) for seed in seeds]
    return pytest.mark.parametrize(("seed", fixture), cases, indirect=[fixture])


def assert_gradient_within_rounding(actual, expected, terms, is_valid, *intermediates):
    """Bounds each element's error by the magnitude of its terms, which allows for cancellation.

    `expected` and `terms` are the values before the sum over broadcast axes.
    """
    limits = [jnp.finfo(array.dtype) for array in (actual, *intermediates)]
    # Up to four roundings to 16 bits, or the errors of two probabilities.
    tolerance = 2 * max(
        float(each.eps) if each.bits == 16 else GRADIENT_BOUNDS[each.dtype.name] for each in limits
    )
    # float16 subnormals lose precision. Other dtypes flush them, also in intermediate values.
    atol = max(
        float(each.eps * each.tiny if each.dtype == np.float16 else 1e3 * each.tiny)
        for each in limits
    )
    is_used = sum_to_shape(terms.shape, is_valid) > 0
    max_error = np.where(is_used, tolerance * np.nan_to_num(terms, posinf=INF) + atol, 0)
    max_error = sum_to_shape(actual.shape, max_error)
    expected = sum_to_shape(actual.shape, expected)

    values = np.asarray(actual, np.float64)
    np.testing.assert_array_equal(np.isnan(values), np.isnan(expected))
    error = np.abs(values - expected)
    is_wrong = error > max_error
    assert not is_wrong.any(), f"got {values[is_wrong]}, expected {expected[is_wrong]}"

    # The documented norm bound applies only without dominant elements or heavy cancellation.
    bound = max(GRADIENT_BOUNDS[each.dtype.name] for each in limits)
    expected_norm = np.linalg.norm(np.nan_to_num(expected))
    if (
        max_error.max() < bound * expected_norm / 2
        and np.linalg.norm(max_error) < 3 * tolerance * expected_norm
    ):
        assert_gradient(actual, expected, bound)
