"""The inputs and static parameters of the projection with loss, and the labels of their axes."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxsoftmax._core.definition import Labels
from jaxsoftmax._ops.row_statistics.params import StatisticsParams
from jaxsoftmax._rowwise.collectives import RowShards

PARAMETER_NAMES = ("kernel", "bias")
GRADIENT_NAMES = ("hidden", *PARAMETER_NAMES, "scale")  # The inputs that the logits depend on.
FEATURE_LABELS = ("feature", "kernel_feature")  # Two, so that neither takes the other's sharding.


class LinearInputs(NamedTuple):
    """All arrays start with any axes that vmap has added, on which the parameters broadcast."""

    hidden: Array  # [tokens..., features]
    kernel: Array  # [features, classes]
    labels: Array  # [tokens..., 1], like all arrays below except the bias. See `ClassLabels`.
    bias: Any = None  # [classes]
    scale: Any = None
    # If there are weights, the primitive also returns the weighted sum of the losses.
    weights: Any = None
    label_smoothing: Any = None
    z_loss: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearParams(StatisticsParams):
    """The inherited fields describe one chunk of logits, of shape [groups, tokens, classes]."""

    token_rank: int
    precision: jax.lax.PrecisionLike
    gradient_names: tuple[str, ...] = ()  # In the order of `GRADIENT_NAMES`.
    chunk_bytes: int = 2**27  # Pure JAX holds several float32 arrays of a chunk's shape.
    # Where a mesh splits the classes:
    class_shards: RowShards = RowShards()  # noqa: RUF009
    global_class_count: int | None = None


def get_axis_labels(name: str, shape: tuple[int, ...]) -> Labels:
    """Any `name` that is not an input stands for an array with one value for each token."""
    last_labels = {"hidden": ["feature"], "kernel": ["kernel_feature", "class"], "bias": ["class"]}
    labels = last_labels.get(name, [""])
    labels = [f"batch_{axis}" for axis in range(len(shape) - len(labels))] + labels
    return tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))
