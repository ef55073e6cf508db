"""Every process lowers a step to the same program, which the persistent cache needs for a hit."""

import os
import pathlib
import subprocess
import sys

import pytest

PROGRAM = """
import jax, jax.numpy as jnp, jaxsoftmax

def compute_loss(x, bias, vector, kernel, ids):
    options = {"scale": vector[0], "sink": vector, "segment_ids": ids, "mask": bias > 0}
    hidden = jaxsoftmax.dot_product_attention(x, x, x, bias, **options)[:, :, 0]
    logits = hidden @ kernel
    options = {"scale": vector[1], "bias": kernel[0], "z_loss": vector[2], "weights": x[..., 0, 0]}
    losses = [
        jaxsoftmax.linear_cross_entropy(hidden, kernel, ids, **options),
        jaxsoftmax.softmax(logits, scale=vector[3], bias=kernel[1], sink=vector[4]),
        jaxsoftmax.softmax_kl_divergence(logits, -logits, scale=vector[5]),
        jaxsoftmax.filter_logits(logits, top_k=5, top_p=0.9, temperature=vector[6]),
    ]
    return sum(each.sum() for each in losses)

shapes = (8, 512, 8, 64), (8, 512, 512), (8,), (64, 32000)
arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
step = jax.jit(jax.value_and_grad(compute_loss, range(len(arrays))))
traced = step.trace(*arrays, jax.ShapeDtypeStruct((8, 512), jnp.int32))
print(traced.lower(lowering_platforms=("cuda",)).as_text())
"""


@pytest.mark.usefixtures("extension")
def test_program_does_not_depend_on_the_hash_seed():
    def lower_step(seed):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": seed}
        command, root = [sys.executable, "-c", PROGRAM], pathlib.Path(__file__).parents[2]
        return subprocess.check_output(command, text=True, env=environment, cwd=root)

    (text,) = {lower_step(seed) for seed in ("1", "2", "3")}
    for target in ("attention_grad", "row_statistics_grad", "softmax", "sampling"):
        assert f"@jaxsoftmax_{target}(" in text
