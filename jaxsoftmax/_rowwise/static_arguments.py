"""Checks the arguments that are not arrays, and makes them hashable."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.validation import AxisName

type Axis = int | Sequence[int] | None
type WindowSize = int | tuple[int, int] | None

_FLOAT32 = np.finfo(np.float32)


class StaticArguments(NamedTuple):
    op: str
    axes: tuple[int, ...] | None  # As named: unsorted, and possibly negative.
    softcap: float | None
    min_logit: float | None
    is_causal: bool
    window_size: tuple[int, int] | None
    dtype: np.dtype | None
    axis_names: tuple[Hashable, ...]
    implementation: Implementation


def check_static_arguments(
    *,
    op: str,
    axis: Axis,
    softcap: float | None = None,
    min_logit: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName,
    implementation: Implementation,
) -> StaticArguments:
    return StaticArguments(
        op,
        None if axis is None else _check_axis(axis),
        None if softcap is None else _check_softcap(softcap),
        None if min_logit is None else _check_min_logit(min_logit),
        validation.check_flag("is_causal", is_causal),
        None if local_window_size is None else _check_window_size(local_window_size),
        validation.check_dtype(dtype),
        validation.check_axis_name(axis_name),
        validation.check_implementation(implementation),
    )


def _check_axis(axis: Any) -> tuple[int, ...]:
    try:
        is_sequence = isinstance(axis, Iterable) and np.ndim(axis) > 0  # type: ignore[arg-type]
        return tuple(map(operator.index, axis if is_sequence else (axis,)))
    except TypeError:
        raise TypeError(
            f"axis must be a static int, a sequence of them, or None, got {axis!r}"
        ) from None


def _check_softcap(softcap: float) -> float:
    # Both the cap and its inverse must be normal numbers.
    smallest = float(_FLOAT32.tiny)
    if not smallest <= validation.check_number("softcap", softcap) <= 1 / smallest:
        raise ValueError(f"softcap must be positive and finite in float32, got {softcap!r}")
    return float(softcap)


def _check_min_logit(min_logit: float) -> float:
    if not validation.check_number("min_logit", min_logit) <= float(_FLOAT32.max):
        raise ValueError(f"min_logit must be at most the largest float32, got {min_logit!r}")
    return float(min_logit)


def _check_window_size(size: Any) -> tuple[int, int]:
    try:
        left, right = map(operator.index, size if isinstance(size, tuple | list) else [size] * 2)
    except (TypeError, ValueError):
        raise TypeError(
            f"local_window_size must be a static int or a pair of them, got {size!r}"
        ) from None
    if min(left, right) < 0:
        raise ValueError(f"local_window_size must not be negative, got {size!r}")
    return left, right
