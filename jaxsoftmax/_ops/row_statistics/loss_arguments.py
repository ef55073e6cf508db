"""Checks and converts the arguments that several losses have: labels, term weights and `where`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.validation import INT32_MAX, convert_to_array, is_broadcastable
from jaxsoftmax._ops.row_statistics.loss_terms import MAX_WEIGHTS, LossWeights
from jaxsoftmax._ops.row_statistics.params import ABSENT_LABEL, IGNORED_LABEL
from jaxsoftmax._rowwise.canonicalize import resolve_axes


class ClassLabels(NamedTuple):
    indices: Array
    is_ignored: Array
    is_class: Array

    def renumber(self) -> Array:
        """Returns the indices, with `IGNORED_LABEL` and `ABSENT_LABEL` for all other values."""
        columns = jnp.where(self.is_class, self.indices, ABSENT_LABEL)
        return jnp.where(self.is_ignored, IGNORED_LABEL, columns)


def check_ignore_index(labels: ArrayLike, ignore_index: int | None) -> tuple[ArrayLike, int | None]:
    """Returns both, after renumbering host labels that JAX would truncate to 32 bits."""
    if not isinstance(index := validation.unwrap_scalar(ignore_index), int | None):
        raise TypeError(f"ignore_index must be a static int or None, got {ignore_index!r}")
    if not validation.would_wrap(labels):
        return labels, index
    wide = np.asarray(labels)
    narrow = np.where((wide >= 0) & (wide <= INT32_MAX), wide.astype(np.int32), ABSENT_LABEL)
    return np.where(wide == index, IGNORED_LABEL, narrow), IGNORED_LABEL


def classify_labels(labels: Array, ignore_index: int | None, class_count: int) -> ClassLabels:
    indices = validation.convert_to_indices("labels", labels)
    if not jax.export.is_symbolic_dim(class_count) and class_count > jnp.iinfo(indices.dtype).max:
        raise ValueError(
            f"labels must be int64 for {class_count} classes, got dtype {labels.dtype}"
        )
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:  # It must not wrap.
        is_ignored = jnp.zeros_like(labels, bool)
    else:
        is_ignored = labels == np.array(ignore_index, labels.dtype)
    return ClassLabels(indices, is_ignored, (indices >= 0) & (indices < class_count))


def check_loss_weights(label_smoothing: ArrayLike, z_loss: ArrayLike) -> LossWeights:
    values = label_smoothing, z_loss
    return LossWeights(*map(_check_weight, LossWeights._fields, values, MAX_WEIGHTS))


def _check_weight(name: str, value: Any, maximum: float) -> Any:
    """Returns None for a static 0. A traced value outside the range later gives a NaN loss."""
    if validation.is_traced(value):
        if value.ndim != 0 or jnp.iscomplexobj(value):
            raise TypeError(f"{name} must be a real scalar, got {jax.typeof(value)}")
        return value
    if not 0 <= (number := validation.check_number(name, value)) <= maximum:
        raise ValueError(f"{name} must be from 0 to {maximum:.3g}, got {value!r}")
    return number or None


def remove_axes(shape: tuple[int, ...], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def expand_row_mask(
    where: ArrayLike | None, shape: tuple[int, ...], named_axes: tuple[int, ...] | None
) -> Array | None:
    """Inserts the class axes into a `where` that has one entry for each row of `shape`."""
    if where is None:
        return None
    where = convert_to_array("where", where)
    if where.ndim != (0 if named_axes is None else len(shape) - len(named_axes)):
        return where
    row_mask = jnp.expand_dims(where, resolve_axes(named_axes, len(shape)))
    class_mask = jax.lax.broadcast_to_rank(where, len(shape))

    if not is_broadcastable(row_mask.shape, shape):
        return where
    if class_mask.shape != row_mask.shape and is_broadcastable(class_mask.shape, shape):
        raise ValueError(
            f"where of shape {where.shape} is ambiguous with logits of shape {shape}: "
            f"reshape it to {row_mask.shape} to mask rows, or to {class_mask.shape} to mask classes"
        )
    return row_mask
