"""Every Python example in the README and the docs runs and gives the documented result."""

import doctest
import functools
import pathlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import make_normal

ROOT = pathlib.Path(__file__).parents[2]
# The README imports these itself, and the other pages assume them.
IMPORTS = {"jax": jax, "jnp": jnp, "jaxsoftmax": jaxsoftmax}


def collect_examples(language):
    """Yields a parameter for each section with `language` code blocks. Its ID is the anchor."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        sections, heading = {}, ""
        # Match every code fence, so that a comment inside one is not parsed as a heading.
        pattern = r"^#+ (?P<title>.+?)$|^```(?P<language>\w*)\n(?P<code>.*?)^```$"
        for match in re.finditer(pattern, page.read_text(), re.MULTILINE | re.DOTALL):
            if match["title"]:
                heading = match["title"].lower().replace(" ", "-")
            elif match["language"] == language:
                sections.setdefault(f"{page.name}#{heading}", []).append(match["code"])
        for name, blocks in sections.items():
            yield pytest.param(name, "\n".join(blocks), id=name)


def check_readme(example):
    logits = example.logits
    assert_values(example.masked, reference.softmax(logits, where=example.mask))
    expected = reference.softmax(logits, scale=0.125, is_causal=True, softcap=50)
    assert_values(example.causal, expected)
    assert_values(example.classes, reference.softmax(logits, 1))
    assert_values(example.losses, reference.cross_entropy(logits, example.labels)[0])
    check_linen_layer(example.layer)


def check_options(example):
    where = np.tri(16, dtype=bool) & (np.arange(16) < np.reshape(example.valid, (2, 1, 1, 1)))
    assert_values(example.weights, reference.softmax(example.logits, where=where, scale=0.125))


def check_loss(example):
    losses, _ = reference.cross_entropy(example.logits[:2], example.labels[:2], z_loss=1e-4)
    assert_values(example.loss, losses.mean())


def check_blocked_layouts(example):
    def unpack_rows(array, block_axis, column_count):
        rows = np.moveaxis(np.asarray(array), block_axis, -2)
        return rows.reshape(*rows.shape[:-2], -1)[..., :column_count]

    images, matrix = unpack_rows(example.images, 1, 21), unpack_rows(example.matrix, 0, 200)
    assert_values(unpack_rows(example.classes, 1, 21), reference.softmax(images))
    assert_values(unpack_rows(example.weights, 0, 200), reference.softmax(matrix))


def check_attention(example):
    check_linen_layer(example.linen_layer)
    x, nnx = make_normal((2, 5, 512)), example.nnx
    baseline = nnx.MultiHeadAttention(8, 512, decode=False, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(example.nnx_layer(x), baseline(x), atol=2e-5)


def check_bound_options(example):
    check_linen_layer(example.layer, mask=np.tri(5))


def check_linen_layer(layer, **baseline_options):
    x, baseline = make_normal((2, 5, 32)), type(layer)(layer.num_heads)
    expected, parameters = jax.jit(baseline.init_with_output)(
        jax.random.key(0), x, **baseline_options
    )
    np.testing.assert_allclose(jax.jit(layer.apply)(parameters, x), expected, atol=2e-5)


def check_sharded_vocabulary(example):
    logits, labels = make_normal((4, 10)), np.int32([0, 4, 5, 9])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))):
        shards = jax.device_put((logits, labels), (jax.P("data", "model"), jax.P("data")))
        losses = jax.jit(example.losses)(*shards)
    assert_values(losses, reference.cross_entropy(logits, labels)[0])


def check_pre_training(example):
    kernel, labels = example.embedding.astype("bfloat16").T, np.asarray(example.labels)
    weights = (labels != -100) / (labels != -100).sum()
    losses, _, gradient, _ = reference.linear_cross_entropy(
        example.hidden, kernel, labels, weights, z_loss=1e-4
    )
    np.testing.assert_allclose(example.loss, (losses * weights).sum(), rtol=1e-3)
    assert_gradient(example.gradients[0], gradient.T, 1e-2)


def check_policy_gradient(example):
    logits = np.float64(example.hidden) @ np.float64(example.kernel) / 0.8
    losses, _ = reference.cross_entropy(logits, example.tokens)
    expected = np.float64(example.advantages) * losses - 0.01 * reference.entropy(logits)[0]
    assert_values(example.loss, expected.mean(), log=True)


def check_distillation(example):
    divergences = reference.kl_divergence(example.student, example.teacher, scale=0.5)[0]
    assert_values(example.loss, 4 * divergences[:6].mean())


def check_sampling(example):
    np.testing.assert_array_equal(example.filtered > -np.inf, [[1, 1, 0, 0], [0, 0, 1, 1]])
    assert example.tokens[0] == example.log_probabilities[0] == 0
    assert example.tokens[1] in (2, 3)


CHECKS = {
    "README.md#jaxsoftmax": check_readme,
    "api.md#softmax-and-log_softmax": check_options,
    "api.md#softmax_cross_entropy_with_integer_labels": check_loss,
    "api.md#axes-and-layouts": check_blocked_layouts,
    "attention.md#attention": check_attention,
    "attention.md#options-in-a-layer": check_bound_options,
    "losses.md#pre-training": check_pre_training,
    "losses.md#policy-gradient": check_policy_gradient,
    "losses.md#distillation": check_distillation,
    "sampling.md#sampling": check_sampling,
    "sharding.md#a-sharded-softmax-axis": check_sharded_vocabulary,
}


def test_every_example_has_a_check_and_every_check_an_example():
    assert {example.id for example in collect_examples("python")} == CHECKS.keys()


@pytest.mark.parametrize(("name", "code"), list(collect_examples("python")))
def test_example(name, code):
    namespace = {} if name.startswith("README") else dict(IMPORTS)
    with jax.default_matmul_precision("highest"):
        exec(compile(code, name, "exec"), namespace)
        CHECKS[name](types.SimpleNamespace(**namespace))


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(("name", "code"), list(collect_examples("pycon")))
def test_transcript(name, code, monkeypatch):
    # The transcripts show what a GPU prints.
    lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("cuda",))
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    transcript = doctest.DocTestParser().get_doctest(code, dict(IMPORTS), name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(transcript)
    assert result.attempted and not result.failed
