"""Whole training steps and a generation loop, which differ only in attention, loss and sampler."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark
from benchmarks.suites.attention import make_sequence_ids, run_jax_attention
from benchmarks.suites.linear_cross_entropy import compute_stock_losses
from benchmarks.suites.sampling import TEMPERATURE, sample_with_stock_jax

GENERATED_TOKEN_COUNT = 32
PATCH_SIZE = 16 * 16 * 3


class Case(NamedTuple):
    kind: str  # "decoder", "BERT", "ViT" or "generation".
    batch_size: int
    length: int
    width: int
    head_count: int
    class_count: int
    layer_count: int
    dtype: str = "bfloat16"  # Of the activations. Trained parameters are float32.
    is_scanned: bool = False  # Whether the layers are a scan with rematerialization.

    def __str__(self) -> str:
        layout = "{}, batch {}, length {}, width {}, {} heads, {} classes, {} layers, {}"
        return layout.format(*self) + ", scan and remat" * self.is_scanned


CASES = [
    Case("decoder", 16, 1024, 768, 12, 50257, 12),
    Case("decoder", 1, 8192, 1024, 8, 32000, 8),
    Case("decoder", 4, 2048, 512, 8, 30522, 6, "float32"),
    Case("decoder", 4, 4096, 1024, 8, 32000, 12, is_scanned=True),
    Case("ViT", 128, 197, 768, 12, 1000, 12),
    Case("BERT", 32, 512, 768, 12, 30522, 12),
    Case("generation", 16, 4096, 1024, 8, 151936, 8),
]


class Library(NamedTuple):
    attention_fn: Callable[..., Array]
    compute_loss: Callable[[Array, Array, Array], Array]  # (hidden, kernel, labels)
    sample_tokens: Callable[..., Array]


def _compute_stock_loss(hidden: Array, kernel: Array, labels: Array) -> Array:
    return compute_stock_losses(hidden, kernel, labels).mean()


def _run_cudnn(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    return run_jax_attention(query, key, value, mask=mask, implementation="cudnn")


LIBRARIES = {
    "jaxsoftmax": Library(
        jaxsoftmax.dot_product_attention,
        partial(jaxsoftmax.linear_cross_entropy, reduction="mean"),
        partial(jaxsoftmax.sample_tokens, temperature=TEMPERATURE),
    ),
    "baseline": Library(nn.dot_product_attention, _compute_stock_loss, sample_with_stock_jax),
    "cuDNN": Library(_run_cudnn, _compute_stock_loss, sample_with_stock_jax),
}


class Layer(nn.Module):
    case: Case
    attention_fn: Callable[..., Array]

    @nn.compact
    def __call__(self, x: Array, mask: Array | None) -> tuple[Array, None]:
        case, dtype = self.case, self.case.dtype
        attention = nn.MultiHeadDotProductAttention(
            case.head_count,
            dtype,
            attention_fn=self.attention_fn,
            dropout_rate=0.1 * (case.kind == "BERT"),
            deterministic=case.kind != "BERT",
            decode=case.kind == "generation",
        )
        x += attention(nn.RMSNorm(dtype=dtype)(x), mask=mask)
        hidden = nn.Dense(4 * case.width, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))
        return x + nn.Dense(case.width, dtype=dtype)(nn.gelu(hidden)), None


class Transformer(nn.Module):
    """Returns the last hidden states and the output kernel, which is the tied embedding."""

    case: Case
    attention_fn: Callable[..., Array]

    @nn.compact
    def __call__(self, inputs: Array, mask: Array | None) -> tuple[Array, Array]:
        case = self.case
        embed = nn.Embed(case.class_count, case.width, case.dtype)
        x = nn.Dense(case.width, dtype=case.dtype)(inputs) if case.kind == "ViT" else embed(inputs)
        if case.is_scanned:
            x, _ = nn.scan(
                nn.remat(Layer, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=case.layer_count,
            )(case, self.attention_fn)(x, mask)
        else:
            for _ in range(case.layer_count):
                x, _ = Layer(case, self.attention_fn)(x, mask)
        x = nn.RMSNorm(dtype=case.dtype)(x[:, 0] if case.kind == "ViT" else x)
        return x, embed.embedding.astype(case.dtype).T


def _make_inputs(case: Case) -> tuple[Any, ...]:
    """Returns the variables, inputs, labels, document ids, valid tokens and a random key."""
    key, shape = jax.random.key(0), (case.batch_size, case.length)
    inputs = labels = jax.random.randint(key, shape, 0, case.class_count)
    if case.kind == "ViT":
        inputs, labels = jax.random.normal(key, (*shape, PATCH_SIZE), case.dtype), labels[:, 0]
    variables = Transformer(case, jaxsoftmax.dot_product_attention).init(key, inputs, None)
    if case.kind == "generation":
        variables["params"] = optax.tree.cast(variables["params"], case.dtype)
        # The caches start a quarter full.
        variables["cache"] = jax.tree.map(
            lambda x: x if x.ndim else x + case.length // 4, variables["cache"]
        )
    return variables, inputs, labels, *make_sequence_ids(*shape), key


def _train(case: Case, library: Library, variables: Any, *arrays: Array) -> Any:
    inputs, labels, ids, is_valid, key = arrays

    def compute_loss(variables: Any) -> Array:
        mask = None
        if case.kind == "decoder":
            is_same_document = nn.make_attention_mask(ids, ids, jnp.equal)
            mask = nn.combine_masks(is_same_document, nn.make_causal_mask(ids))
        elif case.kind == "BERT":
            mask = nn.make_attention_mask(is_valid, is_valid)
        model = Transformer(case, library.attention_fn)
        return library.compute_loss(
            *model.apply(variables, inputs, mask, rngs={"dropout": key}), labels
        )

    return jax.value_and_grad(compute_loss)(variables)


def _generate(case: Case, library: Library, variables: Any, inputs: Array, *others: Array) -> Array:
    """Each library pays for one copy of the caches, which are not donated."""

    def run_step(state: tuple[Any, Array], key: Array) -> tuple[Any, Array]:
        cache, tokens = state
        (hidden, kernel), cache = Transformer(case, library.attention_fn).apply(
            variables | cache, tokens, None, mutable="cache"
        )
        tokens = library.sample_tokens(key, hidden @ kernel, top_p=0.9)
        return (cache, tokens), tokens

    keys = jax.random.split(others[-1], GENERATED_TOKEN_COUNT)
    return jax.lax.scan(run_step, ({"cache": variables["cache"]}, inputs[:, :1]), keys)[1]


def generate_benchmarks() -> Iterator[StepBenchmark]:
    for case in CASES:
        run = _generate if case.kind == "generation" else _train
        # jax.nn's cuDNN path takes neither dropout nor float32.
        has_cudnn = case.kind != "BERT" and case.dtype != "float32"
        steps = {
            name: partial(run, case, library)
            for name, library in LIBRARIES.items()
            if has_cudnn or name != "cuDNN"
        }
        yield StepBenchmark(str(case), partial(_make_inputs, case), steps)


GROUPS = {"whole_models": generate_benchmarks}
