"""Arguments, baseline and memory traffic of logsumexp and cross-entropy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.suites.rowwise.cases import Case

OPS = ("logsumexp", "loss")
IGNORE_INDEX = -100


def get_output_type(case: Case) -> jax.ShapeDtypeStruct:
    dtype = jnp.promote_types(case.dtype, "float32") if case.op == "loss" else case.dtype
    return jax.ShapeDtypeStruct(np.delete(case.shape, case.axis).tolist(), dtype)


def make_array_arguments(case: Case) -> dict[str, Array]:
    padding_count = min(47, case.column_count // 2) if case.variant == "padded" else 0
    class_count, shape = case.column_count - padding_count, get_output_type(case).shape
    labels = jax.random.randint(jax.random.key(1), shape, 0, class_count, np.int32)
    if case.variant == "half ignored":
        labels = jnp.where(labels % 2, IGNORE_INDEX, labels)
    arrays = {"labels": labels} if case.op == "loss" else {}
    return arrays | ({"where": case.make_column_indices() < class_count} if padding_count else {})


def get_static_arguments(case: Case) -> dict[str, Any]:
    return {
        "smoothing and z-loss": {"label_smoothing": 0.1, "z_loss": 1e-4},
        "softcap": {"softcap": 30.0},
    }.get(case.variant, {})


def compute_baseline(case: Case, x: Array, arguments: dict[str, Any]) -> Array:
    where = arguments.get("where")
    if case.op == "logsumexp":
        return jax.nn.logsumexp(x, case.axis, where=where)
    x, labels = x.astype(jnp.promote_types(x.dtype, np.float32)), arguments["labels"]
    if softcap := arguments.get("softcap"):
        x = softcap * jnp.tanh(x / softcap)
    loss = optax.softmax_cross_entropy_with_integer_labels(x, labels, case.axis, where)
    if smoothing := arguments.get("label_smoothing"):
        lse = jax.nn.logsumexp(x, case.axis)
        loss += smoothing * (lse - x.mean(case.axis) - loss) + arguments["z_loss"] * lse**2
    return jnp.where(labels == IGNORE_INDEX, 0, loss) if case.variant == "half ignored" else loss


def compute_traffic(case: Case) -> tuple[float, float]:
    """Returns the minimum forward and backward memory traffic, in multiples of `case.nbytes`."""
    if case.variant != "half ignored":
        return 1.0, 2.0
    read_fraction = float((make_array_arguments(case)["labels"] != IGNORE_INDEX).mean())
    return read_fraction, 1 + read_fraction
