"""The example transformer has the same decreasing loss with the baseline and with jaxsoftmax."""

import pathlib
import runpy

import jax
import numpy as np


def test_loss_decreases_and_matches_the_baseline():
    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/transformer.py"))
    with jax.default_matmul_precision("highest"):
        arguments = ["--steps=20", "--batch=4", "--length=32", "--dtype=float32"]
        baseline, actual = example["main"](arguments)
    np.testing.assert_allclose(actual.losses, baseline.losses, rtol=1e-3)
    assert actual.losses[-1] < actual.losses[0] - 0.2
