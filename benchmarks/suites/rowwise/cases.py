"""The row-wise problems to time, in named groups. Random groups have fixed seeds."""

import math
import random
from collections.abc import Callable, Iterator
from itertools import chain, product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

DTYPES = ("float16", "bfloat16", "float32")
OP_CHOICES = ("softmax", "softmax", "log_softmax")  # softmax is sampled twice as often.
MB = 2**20
SMALL, LARGE = (1024, 128 * MB), (128 * MB, 512 * MB)  # Ranges of array sizes, in bytes.


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    op: str = "softmax"
    variant: str = ""  # A named set of arguments, defined in softmax.py or cross_entropy.py.
    axis: int | tuple[int, ...] = -1
    is_split: bool = False  # Whether the first reduced axis is the axis of a named vmap.
    options: tuple[str, ...] = ()  # Individual arguments from softmax.py, instead of a variant.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def column_count(self) -> int:
        return math.prod(self.get_shape(row_size=1))

    def get_shape(self, row_size: int = 0, column_size: int = 0) -> tuple[int, ...]:
        """Returns `shape` with non-reduced axes of `row_size`, or reduced axes of `column_size`."""
        axes = np.ravel(self.axis) % len(self.shape)
        overrides = (column_size if axis in axes else row_size for axis in range(len(self.shape)))
        return tuple(override or size for override, size in zip(overrides, self.shape, strict=True))

    def make_column_indices(self) -> Array:
        return jnp.arange(self.column_count, dtype=np.int32).reshape(self.get_shape(row_size=1))


def _make_sized_case(nbytes: int, column_count: int, dtype: str, op: str) -> Case:
    row_count = math.ceil(nbytes / column_count / jnp.dtype(dtype).itemsize)
    return Case((row_count, column_count), dtype, op)


def _sample_log_uniform(generator: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** generator.random())


def _generate_rows() -> Iterator[Case]:
    column_counts = (8, 64, 197, 512, 1000, 2048, 8192, 32000, 50257, 128256, 262144)
    for column_count, dtype in product(column_counts, DTYPES[1:]):
        yield Case((2**27 // column_count, column_count), dtype)


def _generate_log_softmax() -> Iterator[Case]:
    yield Case((8192, 32000), "bfloat16", "log_softmax")
    yield Case((2048, 128256), "bfloat16", "log_softmax")
    yield Case((2048, 50257), "float32", "log_softmax")


def _generate_few_rows() -> Iterator[Case]:
    shapes = product((1, 4, 8, 16, 64), (128256, 151936, 262144))
    yield from (Case(shape, dtype) for shape, dtype in product(shapes, DTYPES[1:]))
    yield from (Case((1, 2**24), dtype) for dtype in DTYPES)


def _generate_masked() -> Iterator[Case]:
    yield Case((4, 16, 2048, 2048), "bfloat16", variant="causal")
    yield Case((1, 8, 8192, 8192), "bfloat16", variant="causal")
    yield Case((8, 12, 1024, 1024), "float32", variant="causal")
    yield Case((4, 16, 2048, 2048), "bfloat16", variant="dense")
    yield Case((4, 16, 2048, 2048), "bfloat16", variant="flags")
    yield Case((32, 12, 512, 512), "bfloat16", variant="padding")
    yield Case((32, 12, 512, 512), "float32", variant="padding")
    yield Case((1, 8, 8192, 8192), "bfloat16", variant="window")
    yield Case((16, 12, 1024, 1024), "bfloat16", variant="bias")
    yield Case((4, 16, 2048, 2048), "bfloat16", variant="softcap")
    yield Case((128, 12, 197, 197), "bfloat16", variant="padding")
    yield Case((128, 12, 197, 197), "bfloat16", variant="bias")


def _generate_extremes() -> Iterator[Case]:
    """The row lengths at which the kernels are least efficient, on 128 MB arrays."""
    for arguments in product((9, 127, 2049, 262143), DTYPES, ("softmax", "log_softmax")):
        yield _make_sized_case(128 * MB, *arguments)


def _generate_inner_axis() -> Iterator[Case]:
    shapes = (16, 21, 512, 512), (32, 150, 128, 128), (64, 4096, 512), (8192, 8192), (1048576, 64)
    for shape, dtype in product(shapes, DTYPES[1:]):
        yield Case(shape, dtype, axis=0 if len(shape) == 2 else 1)


def _generate_inner_masked() -> Iterator[Case]:
    shapes = (16, 21, 262144), (32, 150, 16641), (64, 2048, 512)
    for shape, dtype, variant in product(shapes, DTYPES[1:], ("16 valid", "mask", "mask and bias")):
        yield Case(shape, dtype, variant=variant, axis=1)


def _generate_blocked() -> Iterator[Case]:
    """Image channels and matrix columns, stored in blocks of 16."""
    images = (21, (16,), (512, 512)), (150, (32,), (128, 128)), (1000, (32,), (56, 56))
    matrices = (200, (), (524288,)), (3600, (), (32768,))
    for (valid_count, leading, trailing), dtype in product(images + matrices, DTYPES[1:]):
        shape = (*leading, math.ceil(valid_count / 16), *trailing, 16)
        yield Case(shape, dtype, "softmax", f"{valid_count} valid", (len(leading), len(shape) - 1))


def _generate_losses(op: str = "loss") -> Iterator[Case]:
    for shape in ((8192, 32000), (8192, 50257), (4096, 128256), (2048, 262144)):
        yield Case(shape, "bfloat16", op)
    yield Case((4096, 50257), "float32", op)


def _generate_loss_options() -> Iterator[Case]:
    variants = ("smoothing and z-loss", "softcap", "half ignored", "padded")
    for case, variant in product(_generate_losses(), variants):
        if case.column_count in (50257, 128256):
            yield case._replace(variant=variant)


def _generate_shards() -> Iterator[Case]:
    """A sharded reduction axis, with a named vmap on one device simulating four devices."""
    for dtype, op in product(DTYPES[1:], ("softmax", "log_softmax")):
        yield Case((4, 1024, 32064), dtype, op, axis=(0, 2), is_split=True)


def _generate_tenfold() -> Iterator[Case]:
    """A typical shape, then ten times its row count and ten times its column count."""
    for op, shape in product(("softmax", "loss"), ((4096, 32000), (40960, 32000), (4096, 320000))):
        yield Case(shape, "bfloat16", op)


def _generate_cpu() -> Iterator[Case]:
    shapes = ((32, 10), (256, 1000), (65536, 8), (4096, 197), (2048, 2048), (64, 50257))
    for shape, op in product(shapes, ("softmax", "log_softmax", "loss")):
        yield Case(shape, "float32", op)


def _sample_rows(seed: int, case_count: int, size_range: tuple[int, int]) -> Iterator[Case]:
    generator = random.Random(seed)
    for index in range(case_count):
        nbytes = _sample_log_uniform(generator, *size_range)
        column_count = _sample_log_uniform(generator, 8, min(262144, nbytes // 4))
        if index % 4 == 0:  # Powers of two are common in models, and XLA's best case.
            column_count = 2 ** int(math.log2(column_count))
        op = generator.choice(OP_CHOICES)
        yield _make_sized_case(nbytes, column_count, DTYPES[index % 3], op)


def _sample_masked() -> Iterator[Case]:
    generator = random.Random(3)
    variants = ("causal", "dense", "padding", "bias", "softcap")
    for index, (variant, dtype) in enumerate(2 * list(product(variants, DTYPES))):
        length = _sample_log_uniform(generator, 128, 4096)
        if index % 2:
            length -= length % 64
        shape = (generator.choice((4, 8, 12)), length, length)
        batch_size = math.ceil(_sample_log_uniform(generator, *LARGE) / Case(shape, dtype).nbytes)
        yield Case((batch_size, *shape), dtype, variant=variant)


def _sample_inner_axis(seed: int, case_count: int, size_range: tuple[int, int]) -> Iterator[Case]:
    generator = random.Random(seed)
    for index in range(case_count):
        dtype = DTYPES[index % 3]
        element_count = _sample_log_uniform(generator, *size_range) // jnp.dtype(dtype).itemsize
        column_count = _sample_log_uniform(generator, 2, min(65536, element_count // 4))
        inner_size = _sample_log_uniform(generator, 2, min(2**18, element_count // column_count))
        if index % 2:
            inner_size = 2 ** int(math.log2(inner_size))
        shape = (math.ceil(element_count / column_count / inner_size), column_count, inner_size)
        yield Case(shape, dtype, generator.choice(OP_CHOICES), axis=1)


def _sample_reductions(
    seed: int, counts: tuple[int, int], sizes: tuple[int, int]
) -> Iterator[Case]:
    """Loss and logsumexp cases: `counts[0]` over the last axis, then `counts[1]` over axis 1."""
    last_axis_cases = _sample_rows(seed, counts[0], sizes)
    for case in chain(last_axis_cases, _sample_inner_axis(seed + 1, counts[1], sizes)):
        yield case._replace(op="loss" if case.op == "softmax" else "logsumexp")


def sample_case(generator: random.Random, min_bytes: int, max_bytes: int) -> Case:
    """Samples the op, dtype, layout and options."""

    def sample_dimension(limit: int) -> int:
        size = _sample_log_uniform(generator, 2, max(2, limit))
        return generator.choice((size, 2 ** int(math.log2(size))))

    op = generator.choice((*OP_CHOICES, "logsumexp", "loss"))
    (dtype,) = generator.choices((*DTYPES, "float64"), (2, 4, 4, 1))
    nbytes = _sample_log_uniform(generator, min_bytes, max_bytes)
    element_count = nbytes // jnp.dtype(dtype).itemsize
    column_count = sample_dimension(min(262144, element_count // 2))
    row_count = element_count // column_count
    inner_size, block_size = sample_dimension(row_count), 2 ** generator.randint(2, 5)
    layouts: list[tuple[tuple[int, ...], Any]] = [
        ((row_count // inner_size, inner_size, column_count), -1),
        ((row_count // inner_size, column_count, inner_size), 1),
        ((row_count // inner_size, column_count // block_size, inner_size, block_size), (1, 3)),
    ]
    ((shape, axis),) = generator.choices(layouts, (6, 3, column_count >= 2 * block_size))
    case = Case(shape, dtype, op, axis=axis)
    if generator.random() < 0.5:
        return case
    if op in ("logsumexp", "loss"):
        variants = ("padded", "smoothing and z-loss", "softcap", "half ignored")
        return case._replace(variant=generator.choice(variants[: 1 if op == "logsumexp" else 4]))
    names = ["where", "shared where", "scale", "softcap", "bias", "min_logit", "lengths", "sink"]
    names += ["is_causal"] * (axis == -1) + ["dtype"] * (dtype in DTYPES[:2])
    return case._replace(options=tuple(sorted(generator.sample(names, generator.randint(1, 3)))))


def _sample_all(seed: int, max_bytes: int) -> Iterator[Case]:
    generator = random.Random(seed)
    return (sample_case(generator, 1024, max_bytes) for _ in range(240))


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "rows": _generate_rows,
    "log": _generate_log_softmax,
    "few_rows": _generate_few_rows,
    "masked": _generate_masked,
    "random_masked": _sample_masked,
    "extremes": _generate_extremes,
    "random_large": lambda: _sample_rows(1, 48, LARGE),
    "random_small": lambda: _sample_rows(2, 96, SMALL),
    "inner_axis": _generate_inner_axis,
    "inner_masked": _generate_inner_masked,
    "blocked": _generate_blocked,
    "random_inner": lambda: _sample_inner_axis(4, 48, (128 * MB, 384 * MB)),
    "random_inner_small": lambda: _sample_inner_axis(5, 48, SMALL),
    "loss": _generate_losses,
    "loss_options": _generate_loss_options,
    "logsumexp": lambda: _generate_losses("logsumexp"),
    "random_reductions": lambda: _sample_reductions(6, (24, 12), LARGE),
    "random_reductions_small": lambda: _sample_reductions(8, (27, 9), SMALL),
    "shards": _generate_shards,
    "tenfold": _generate_tenfold,
    "random_all": lambda: _sample_all(10, 2048 * MB),
    "cpu": _generate_cpu,
    "random_cpu": lambda: _sample_all(11, 64 * MB),
}
