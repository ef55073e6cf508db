"""Whole attention with its gradients and mask preprocessing, beside each peer that takes it."""

import contextlib
import importlib.util
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark, run_vjp
from benchmarks.suites.flex_attention import bind_flex_attention
from benchmarks.suites.inputs import make_normal_arrays
from benchmarks.suites.optional_peers import import_tokamax

WINDOW_SIZE = 1024


class Case(NamedTuple):
    mask_kind: str
    shape: tuple[int, int, int, int, int]  # Batch size, length, heads, key heads and head_dim.
    dtype: str = "bfloat16"
    has_bias: bool = False
    softcap: float | None = None
    dropout_rate: float = 0.0

    def __str__(self) -> str:
        options = [f"{name}={x}" for name, x in [*self._asdict().items()][3:] if x]
        return ", ".join([self.mask_kind, "x".join(map(str, self.shape)), self.dtype, *options])

    def make_inputs(self) -> tuple[Any, ...]:
        """Returns the differentiated arrays, the mask and the cotangent."""
        batch_size, length, heads, key_heads, head_dim = self.shape
        query, key = ((batch_size, length, count, head_dim) for count in (heads, key_heads))
        bias = [(1, heads, length, length)] * self.has_bias
        *arrays, cotangent = make_normal_arrays(self.dtype, query, key, key, *bias, query)
        return *arrays, make_mask(self.mask_kind, batch_size, length), cotangent


CASES = [
    Case("causal", (4, 2048, 16, 16, 64)),
    Case("causal", (4, 2048, 16, 16, 128)),
    Case("causal", (2, 8192, 16, 4, 128)),
    Case("packed", (2, 8192, 16, 4, 128)),
    Case("packed", (8, 1024, 12, 12, 64)),
    Case("padding", (32, 512, 12, 12, 64)),
    Case("window", (2, 8192, 8, 4, 256), softcap=50.0),
    Case("keys", (16, 512, 12, 12, 64), has_bias=True),
    Case("keys", (128, 256, 8, 8, 32), has_bias=True),
    Case("no mask", (64, 197, 12, 12, 64)),
    Case("causal", (8, 1024, 12, 12, 64), "float32"),
    Case("padding", (32, 512, 12, 12, 64), dropout_rate=0.1),
    Case("no mask", (4, 4096, 16, 16, 128)),
]
CPU_CASES = [
    Case("causal", (4, 512, 8, 8, 64), "float32"),
    Case("causal", (2, 512, 8, 2, 64), "float32"),
    Case("packed", (2, 512, 8, 8, 64)),
    Case("padding", (8, 128, 4, 4, 32), "float32"),
    Case("keys", (4, 256, 8, 8, 32), "float32", has_bias=True),
    Case("no mask", (8, 197, 12, 12, 64), "float32"),
]


def generate_random_cases(count: int = 30) -> Iterator[Case]:
    generator = random.Random(0)
    for _ in range(count):
        length = int(2 ** generator.uniform(7, 12.5)) // 2 * 2
        heads, group_size = generator.choice([4, 8, 12, 16]), generator.choice([1, 1, 4])
        batch_size = max(1, int(2 ** generator.uniform(24, 29)) // (heads * length**2))
        head_dim = generator.choice([32, 64, 64, 80, 128, 128, 256])
        yield Case(
            generator.choice(["causal", "packed", "padding", "keys", "window", "no mask"]),
            (min(batch_size, 256), length, heads, heads // group_size, head_dim),
            generator.choice(["bfloat16", "bfloat16", "float16", "float32"]),
        )


def make_sequence_ids(batch_size: int, length: int) -> tuple[Array, Array]:
    """Returns the ids of packed documents, and the valid tokens of padded sequences.

    The documents have 1/32 to 1/4 of the length, and the sequences from 1/4.
    """
    generator, positions = np.random.default_rng(0), jnp.arange(length)
    is_valid = positions < generator.integers(length // 4, length + 1, (batch_size, 1))
    ends = generator.integers(length // 32, length // 4 + 1, (batch_size, 32)).cumsum(-1)
    return (positions[:, None] >= ends[:, None]).sum(-1), is_valid


def make_mask(kind: str, batch_size: int, length: int) -> Array | None:
    (ids, is_valid), positions = make_sequence_ids(batch_size, length), jnp.arange(length)
    causal = nn.make_causal_mask(ids, dtype=bool)
    return {
        "no mask": None,
        "causal": causal,
        "window": causal & (positions[:, None] - positions < WINDOW_SIZE),
        "packed": causal & nn.make_attention_mask(ids, ids, jnp.equal, dtype=bool),
        "padding": nn.make_attention_mask(is_valid, is_valid, dtype=bool),
        "keys": is_valid[:, None, None],
    }[kind]


def make_training_step(attend: Callable[..., Array]) -> Callable[..., Any]:
    """Returns a step that takes the differentiated inputs, then a mask and the cotangent."""
    return lambda *args: run_vjp(partial(attend, mask=args[-2]), args[:-2], args[-1])


def make_forward_step(attend: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: attend(*args[:-2], mask=args[-2])


def run_linen_attention(query: Array, *arrays: Array, **options: Any) -> Array:
    """linen has no grouped heads."""
    key, value = (each.repeat(query.shape[-2] // each.shape[-2], -2) for each in arrays[:2])
    return nn.dot_product_attention(query, key, value, *arrays[2:], **options)


def run_jax_attention(*arrays: Array, mask: Array | None, **options: Any) -> Array:
    """Broadcasts the mask over the queries, as cuDNN requires."""
    if mask is not None:
        shape = (*mask.shape[:2], arrays[0].shape[1], arrays[1].shape[1])
        options["mask"] = jnp.broadcast_to(mask.astype(bool), shape)
    return jax.nn.dot_product_attention(*arrays, **options)


def find_tokamax_peers(case: Case) -> dict[str, Callable[..., Array]]:
    """Returns the implementations that accept `case`, if tokamax is installed."""
    if case.dropout_rate or not (tokamax := import_tokamax()):
        return {}
    peers, input_types = {}, jax.eval_shape(case.make_inputs)
    for name in ("mosaic", "triton"):
        options = {"logits_soft_cap": case.softcap, "implementation": name}
        attend = partial(tokamax.dot_product_attention, **options)
        with contextlib.suppress(NotImplementedError):
            jax.eval_shape(make_training_step(attend), *input_types)
            peers[f"tokamax, {name}"] = attend
    return peers


def find_causal_flag_peers(case: Case) -> dict[str, Callable[..., Array]]:
    """These take a flag in place of the dense mask."""
    functions = {
        "jaxsoftmax": jaxsoftmax.dot_product_attention,
        "cuDNN": partial(jax.nn.dot_product_attention, implementation="cudnn"),
    }
    if case.shape[-1] in (64, 128) and importlib.util.find_spec("flash_attn3_jax"):
        functions["FlashAttention-3"] = importlib.import_module("flash_attn3_jax").flash_mha
    return {
        f"{name}, causal flag": lambda *arrays, mask, attend=attend: attend(*arrays, is_causal=True)
        for name, attend in functions.items()
    }


def make_benchmark(case: Case, is_training: bool = True) -> StepBenchmark:
    dropout = {"dropout_rate": case.dropout_rate, "dropout_rng": jax.random.key(0)}
    functions = {
        "jaxsoftmax": partial(jaxsoftmax.dot_product_attention, softcap=case.softcap, **dropout),
        "baseline": partial(run_linen_attention, **dropout),  # Omits the softcap.
    } | find_tokamax_peers(case)
    _, length, _, _, head_dim = case.shape
    is_gpu, is_plain = jax.default_backend() == "gpu", not case.softcap and not case.dropout_rate
    if is_gpu and is_plain and case.dtype != "float32" and length % 2 == 0 and head_dim <= 128:
        functions["cuDNN"] = partial(run_jax_attention, implementation="cudnn")
        if case.mask_kind == "causal":
            functions |= find_causal_flag_peers(case)
    external_peers = {}
    if is_gpu and not case.dropout_rate and importlib.util.find_spec("torch"):
        external_peers["FlexAttention"] = partial(bind_flex_attention, case.softcap, is_training)
    make_step = make_training_step if is_training else make_forward_step
    steps = {name: make_step(attend) for name, attend in functions.items()}
    return StepBenchmark(str(case), case.make_inputs, steps, external_peers)


GROUPS = {
    "attention": lambda: map(make_benchmark, CASES),
    "attention_forward": lambda: (make_benchmark(case, is_training=False) for case in CASES),
    "attention_cpu": lambda: map(make_benchmark, CPU_CASES),
    "random_attention": lambda: map(make_benchmark, generate_random_cases()),
}
