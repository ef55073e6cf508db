"""The DistilGPT2 example matches stock Flax and optax. The first run downloads the checkpoint."""

import pathlib
import runpy
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

EXAMPLE_PATH = pathlib.Path(__file__).parents[2] / "examples/language_model.py"
example = types.SimpleNamespace(**runpy.run_path(str(EXAMPLE_PATH)))
SEQUENCE_LENGTH = 20  # Shared by the unpacked inputs, so that they compile once.


@pytest.fixture(autouse=True)
def use_highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def parameters():
    return example.load_parameters()


@pytest.fixture(scope="module")
def tokenizer():
    return example.Tokenizer.from_pretrained(example.MODEL_NAME).compile()


@pytest.fixture(scope="module")
def batch(tokenizer):
    return example.pack_documents([tokenizer.encode(text).ids for text in example.DOCUMENTS], 56)


def compute_logits(model, parameters, tokens, positions, mask):
    hidden = model.apply({"params": parameters}, tokens, positions, mask)
    return hidden @ parameters["wte"]["embedding"].T


@jax.jit
def compute_baseline_logits(parameters, tokens, positions, mask=None):
    mask = nn.combine_masks(mask, nn.make_causal_mask(tokens))
    model = example.Decoder(attention_fn=nn.dot_product_attention)
    return compute_logits(model, parameters, tokens, positions, mask)


def make_segment_mask(batch):
    return batch.segment_ids[:, None, :, None] == batch.segment_ids[:, None, None, :]


def generate_text(parameters, tokenizer, prompt, temperature=0.0, seed=0):
    prompt, key = jnp.array(tokenizer.encode(prompt).ids), jax.random.key(seed)
    tokens = example.generate_tokens(parameters, prompt, key, SEQUENCE_LENGTH, temperature)
    return tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


def test_packing_restarts_positions_and_ignores_labels_at_document_ends():
    batch, end = example.pack_documents([[5, 6], [7], [8, 9]], 5), example.END_OF_TEXT_ID
    assert batch.tokens.tolist() == [[5, 6, end, 7, end], [8, 9, end, end, end]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 0, 0]]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 2, 2], [3, 3, 3, 0, 0]]
    assert batch.labels.tolist() == [[6, end, -100, end, -100], [9, end, -100, -100, -100]]


def test_packing_rejects_a_document_longer_than_a_row():
    with pytest.raises(ValueError, match="length=2 is less than the 3 tokens"):
        example.pack_documents([[5, 6]], 2)


def test_logits_match_linen_attention(parameters, batch):
    arguments = parameters, batch.tokens, batch.positions, make_segment_mask(batch)
    actual = jax.jit(compute_logits, static_argnums=0)(example.Decoder(), *arguments)
    expected = compute_baseline_logits(*arguments)
    np.testing.assert_allclose(actual, expected, atol=1e-3, equal_nan=False)


def test_packed_loss_matches_optax_on_separate_documents(parameters, tokenizer, batch):
    losses = []
    for text in example.DOCUMENTS:
        document = tokenizer.encode(text).ids
        tokens = np.full(SEQUENCE_LENGTH, example.END_OF_TEXT_ID, np.int32)
        tokens[: len(document)] = document
        logits = compute_baseline_logits(parameters, tokens, np.arange(tokens.size))
        token_losses = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])
        losses.extend(np.asarray(token_losses)[: len(document)])
    actual = jax.jit(example.compute_loss)(parameters, batch)
    np.testing.assert_allclose(actual, np.mean(losses), rtol=1e-5, equal_nan=False)


def test_greedy_tokens_through_the_cache_match_uncached_linen_attention(parameters, tokenizer):
    prompt = tokenizer.encode("A causal mask").ids
    actual = example.generate_tokens(
        parameters, jnp.array(prompt), jax.random.key(0), SEQUENCE_LENGTH, 0.0
    )
    expected = np.pad(np.int32(prompt), (0, SEQUENCE_LENGTH - len(prompt)))
    for position in range(len(prompt), SEQUENCE_LENGTH):
        logits = compute_baseline_logits(parameters, expected, np.arange(SEQUENCE_LENGTH))
        expected[position] = np.asarray(logits)[position - 1].argmax()
    np.testing.assert_array_equal(actual, expected)


def test_sampled_text_depends_on_the_key(parameters, tokenizer):
    first, second = (
        generate_text(parameters, tokenizer, "A causal mask", 0.8, seed) for seed in (0, 1)
    )
    assert first != second


def test_pretrained_weights_predict_common_english(parameters, tokenizer):
    text = "The President of the United States of America lives in the White House in Washington."
    tokens = np.int32(tokenizer.encode(text).ids)
    tokens, label_count = np.pad(tokens, (0, SEQUENCE_LENGTH - tokens.size)), tokens.size - 1
    logits = compute_baseline_logits(parameters, tokens, np.arange(tokens.size))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])
    assert losses[:label_count].mean() < 2.5  # Measured: 2.32. A uniform distribution: 10.8.


def test_fine_tuning_reduces_the_loss_and_memorizes_a_document(parameters, tokenizer, batch):
    fine_tuned, losses = example.train_model(parameters, batch, step_count=5)
    assert (np.diff(losses) < 0).all()
    assert losses[-1] < losses[0] / 3
    document = example.DOCUMENTS[1]
    padding_count = SEQUENCE_LENGTH - len(tokenizer.encode(document).ids)
    expected = document + "<|endoftext|>" * padding_count
    assert generate_text(fine_tuned, tokenizer, "A causal mask") == expected
