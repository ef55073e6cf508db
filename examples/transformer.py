"""Trains a small transformer twice: with Flax's attention and optax's loss, then jaxsoftmax's.

Both runs start from the same parameters and use the same batches, so their losses should agree.
The task is to continue a repeating pattern of tokens, in sequences of different lengths. Each batch
is sharded over all devices.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxsoftmax

VOCABULARY_SIZE = 64
PADDING_ID = 0
PATTERN_LENGTH = 8


class Transformer(nn.Module):
    attention_fn: Callable[..., Array]
    dtype: Any
    width: int = 128
    head_count: int = 4
    layer_count: int = 2

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        is_token = tokens != PADDING_ID
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(is_token, is_token)
        )
        x = nn.Embed(VOCABULARY_SIZE, self.width, dtype=self.dtype)(tokens)
        x += nn.Embed(tokens.shape[1], self.width, dtype=self.dtype)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layer_count):
            attention = nn.MultiHeadDotProductAttention(
                self.head_count, dtype=self.dtype, attention_fn=self.attention_fn
            )
            x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
            hidden = nn.Dense(4 * self.width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
            x += nn.Dense(self.width, dtype=self.dtype)(nn.gelu(hidden))
        return nn.Dense(VOCABULARY_SIZE)(nn.LayerNorm()(x))


class TrainingResult(NamedTuple):
    losses: list[float]
    median_step_ms: float


def make_batches(step_count: int, batch_size: int, length: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    patterns = rng.integers(
        PADDING_ID + 1, VOCABULARY_SIZE, (step_count, batch_size, PATTERN_LENGTH)
    )
    lengths = rng.integers(length // 2, length + 2, (step_count, batch_size, 1))
    positions = np.arange(length + 1)
    return np.where(positions < lengths, patterns[..., positions % PATTERN_LENGTH], PADDING_ID)


def compute_baseline_loss(logits: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(labels == PADDING_ID, 0, losses)


def compute_jaxsoftmax_loss(logits: Array, labels: Array) -> Array:
    return jaxsoftmax.softmax_cross_entropy_with_integer_labels(
        logits, labels, ignore_index=PADDING_ID
    )


def train_model(
    model: Transformer, loss_fn: Callable[[Array, Array], Array], batches: np.ndarray
) -> TrainingResult:
    optimizer = optax.adam(1e-3)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    def compute_mean_loss(parameters: Any, tokens: Array) -> Array:
        logits, labels = model.apply(parameters, tokens[:, :-1]), tokens[:, 1:]
        loss_sum, token_count = loss_fn(logits, labels).sum(), (labels != PADDING_ID).sum()
        return jax.lax.psum(loss_sum, "data") / jax.lax.psum(token_count, "data")

    @jax.jit
    def run_step(parameters: Any, optimizer_state: Any, tokens: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(compute_mean_loss)(parameters, tokens)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, loss

    parameters = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    parameters, optimizer_state = jax.device_put(
        (parameters, optimizer.init(parameters)), jax.NamedSharding(mesh, jax.P())
    )
    losses, step_seconds = [], []
    for tokens in jax.device_put(list(batches), jax.NamedSharding(mesh, jax.P("data"))):
        start = time.perf_counter()
        parameters, optimizer_state, loss = jax.block_until_ready(
            run_step(parameters, optimizer_state, tokens)
        )
        step_seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    return TrainingResult(losses, 1e3 * statistics.median(step_seconds))


def main(argv: list[str] | None = None) -> tuple[TrainingResult, TrainingResult]:
    is_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16, help="sequences on each device")
    parser.add_argument("--length", type=int, default=2048 if is_gpu else 64)
    parser.add_argument("--dtype", default="bfloat16" if is_gpu else "float32")
    arguments = parser.parse_args(argv)

    batches = make_batches(arguments.steps, arguments.batch * jax.device_count(), arguments.length)
    baseline, accelerated = (
        train_model(Transformer(attention_fn, jnp.dtype(arguments.dtype)), loss_fn, batches)
        for attention_fn, loss_fn in (
            (nn.dot_product_attention, compute_baseline_loss),
            (jaxsoftmax.dot_product_attention, compute_jaxsoftmax_loss),
        )
    )
    print(f"{'step':>9}  {'baseline':>8}  {'jaxsoftmax':>10}")
    for step in np.unique(np.linspace(0, arguments.steps - 1, 11, dtype=int)):
        print(f"{step + 1:>9}  {baseline.losses[step]:>8.4f}  {accelerated.losses[step]:>10.4f}")
    print(f"  ms/step  {baseline.median_step_ms:>8.2f}  {accelerated.median_step_ms:>10.2f}")
    return baseline, accelerated


if __name__ == "__main__":
    main()
