"""Fine-tunes DistilGPT2 on packed documents, and generates text through Flax's key-value cache.

Install with `pip install ".[examples]"`. The first run downloads about 350 MB.

DistilGPT2 (https://huggingface.co/distilbert/distilgpt2) is by Hugging Face, distilled from
OpenAI's GPT-2, and is under the Apache License 2.0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxsoftmax

MODEL_NAME = "distilbert/distilgpt2"
VOCABULARY_SIZE, MAX_LENGTH, WIDTH, HEAD_COUNT, LAYER_COUNT = 50257, 1024, 768, 12, 6
END_OF_TEXT_ID = 50256
IGNORE_INDEX = -100  # The default ignore_index of linear_cross_entropy.
DOCUMENTS = [
    "The softmax function turns a vector of logits into probabilities that sum to one.",
    "A causal mask stops each token from attending to the tokens that follow it.",
    "Packing puts several short documents in one row, so little of the batch is padding.",
    "The cache stores the keys and values of earlier tokens.",
    "A lower temperature makes the most likely token more likely.",
    "A tied embedding is also the output projection.",
]


class Decoder(nn.Module):
    """GPT-2 without its output projection, which `linear_cross_entropy` applies in chunks."""

    attention_fn: Callable[..., Array] = jaxsoftmax.make_attention_fn(is_causal=True)
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: Array, positions: Array, mask: Array | None = None) -> Array:
        # The submodule names follow the checkpoint.
        layer_norm = functools.partial(nn.LayerNorm, epsilon=1e-5)
        x = nn.Embed(VOCABULARY_SIZE, WIDTH, name="wte")(tokens)
        x += nn.Embed(MAX_LENGTH, WIDTH, name="wpe")(positions)
        for index in range(LAYER_COUNT):
            attention = nn.MultiHeadDotProductAttention(
                HEAD_COUNT, attention_fn=self.attention_fn, decode=self.decode, name=f"attn_{index}"
            )
            x += attention(layer_norm(name=f"ln_1_{index}")(x), mask=mask)
            hidden = nn.Dense(4 * WIDTH, name=f"c_fc_{index}")(layer_norm(name=f"ln_2_{index}")(x))
            x += nn.Dense(WIDTH, name=f"c_proj_{index}")(nn.gelu(hidden))
        return layer_norm(name="ln_f")(x)


def load_parameters() -> Any:
    """Downloads the checkpoint and converts it to the parameter tree of `Decoder`."""
    tensors = load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))

    def get_layer(name: str, weight_name: str = "kernel") -> dict[str, np.ndarray]:
        prefix = f"transformer.{name}"
        return {weight_name: tensors[f"{prefix}.weight"], "bias": tensors[f"{prefix}.bias"]}

    layers = {name: {"embedding": tensors[f"transformer.{name}.weight"]} for name in ("wte", "wpe")}
    layers["ln_f"] = get_layer("ln_f", "scale")
    for index in range(LAYER_COUNT):
        for name in ("ln_1", "ln_2"):
            layers[f"{name}_{index}"] = get_layer(f"h.{index}.{name}", "scale")
        for name in ("c_fc", "c_proj"):
            layers[f"{name}_{index}"] = get_layer(f"h.{index}.mlp.{name}")
        # The checkpoint concatenates the three input projections, and has no head axis.
        fused, out = get_layer(f"h.{index}.attn.c_attn"), get_layer(f"h.{index}.attn.c_proj")
        for offset, name in enumerate(("query", "key", "value")):
            layers[f"attn_{index}/{name}"] = {
                "kernel": fused["kernel"].reshape(WIDTH, 3, HEAD_COUNT, -1)[:, offset],
                "bias": fused["bias"].reshape(3, HEAD_COUNT, -1)[offset],
            }
        layers[f"attn_{index}/out"] = out | {"kernel": out["kernel"].reshape(HEAD_COUNT, -1, WIDTH)}
    return jax.device_put(unflatten_dict(layers, sep="/"))


class Batch(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray  # Restart at 0 in each document.
    segment_ids: np.ndarray  # 0 for padding.
    labels: np.ndarray  # IGNORE_INDEX for padding and the last token of each document.


def pack_documents(documents: list[list[int]], length: int) -> Batch:
    """Packs `documents` in order into rows of `length` tokens, and ends each with end-of-text."""
    rows: list[list[tuple[int, int, int, int]]] = [[]]
    for segment_id, document in enumerate(documents, start=1):
        tokens = [*document, END_OF_TEXT_ID]
        if len(tokens) > length:
            raise ValueError(f"{length=} is less than the {len(tokens)} tokens of a document")
        if len(rows[-1]) + len(tokens) > length:
            rows.append([])
        for position, label in enumerate([*tokens[1:], IGNORE_INDEX]):
            rows[-1].append((tokens[position], position, segment_id, label))
    padded = [row + [(END_OF_TEXT_ID, 0, 0, IGNORE_INDEX)] * (length - len(row)) for row in rows]
    return Batch(*np.moveaxis(np.array(padded, np.int32), -1, 0))


def compute_loss(parameters: Any, batch: Batch) -> Array:
    mask = nn.make_attention_mask(batch.segment_ids, batch.segment_ids, jnp.equal)
    hidden = Decoder().apply({"params": parameters}, batch.tokens, batch.positions, mask)
    embedding = parameters["wte"]["embedding"]
    return jaxsoftmax.linear_cross_entropy(hidden, embedding.T, batch.labels, reduction="mean")


def train_model(parameters: Any, batch: Batch, step_count: int) -> tuple[Any, list[float]]:
    """Returns the fine-tuned parameters, and the loss before each step."""
    optimizer = optax.adam(2e-4)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def run_step(parameters: Any, optimizer_state: Any, batch: Batch) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, loss

    parameters = jax.tree.map(jnp.copy, parameters)  # Donation would delete the caller's arrays.
    optimizer_state, losses = optimizer.init(parameters), []
    for _ in range(step_count):
        parameters, optimizer_state, loss = run_step(parameters, optimizer_state, batch)
        losses.append(float(loss))
    return parameters, losses


@functools.partial(jax.jit, static_argnames="length")
def generate_tokens(
    parameters: Any, prompt: Array, key: Array, length: int, temperature: float
) -> Array:
    """Extends the 1-D `prompt` to `length` tokens. A `temperature` of 0 is greedy decoding."""
    model, tokens = Decoder(decode=True), jnp.pad(prompt, (0, length - prompt.size))
    # The input length in `init` sets the cache length. `jit` removes the unused initializers.
    cache = model.init(key, tokens, jnp.arange(length))["cache"]

    def decode_token(state: tuple[Array, Any], position: Array) -> tuple[tuple[Array, Any], None]:
        tokens, cache = state
        variables, token = {"params": parameters, "cache": cache}, tokens[position]
        hidden, updated = model.apply(variables, token[None], position[None], mutable="cache")
        logits = parameters["wte"]["embedding"] @ hidden[0]
        sampled = jaxsoftmax.sample_tokens(
            jax.random.fold_in(key, position), logits, temperature=temperature, top_p=0.9
        )
        # Flax's cache takes one token per call, so the prompt also passes through this loop.
        next_token = jnp.select(
            [position + 1 < prompt.size, token == END_OF_TEXT_ID],
            [tokens[position + 1], END_OF_TEXT_ID],
            sampled,
        )
        return (tokens.at[position + 1].set(next_token), updated["cache"]), None

    return jax.lax.scan(decode_token, (tokens, cache), jnp.arange(length - 1))[0][0]


def main() -> None:
    tokenizer, pretrained = Tokenizer.from_pretrained(MODEL_NAME).compile(), load_parameters()
    batch = pack_documents([tokenizer.encode(text).ids for text in DOCUMENTS], length=56)
    fine_tuned, losses = train_model(pretrained, batch, step_count=5)
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    prompt = jnp.array(tokenizer.encode("A causal mask").ids)
    for name, parameters in (("pretrained", pretrained), ("fine-tuned", fine_tuned)):
        for temperature in (0.0, 0.8):
            tokens = generate_tokens(parameters, prompt, jax.random.key(0), 20, temperature)
            print(f"{name}, {temperature=}: {tokenizer.decode(tokens.tolist())!r}")


if __name__ == "__main__":
    main()
