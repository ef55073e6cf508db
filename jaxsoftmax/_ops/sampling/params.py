"""The inputs and static parameters of `filter_logits` and `sample_tokens`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxsoftmax._core.definition import Implementation


class SamplingInputs(NamedTuple):
    """All have the rank of the logits. The parameters have size 1 on the last axis."""

    logits: Array
    temperature: Array
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    mask: Any = None
    # For `sample_tokens`, standard exponential variates: one for each segment of adjacent tokens,
    # and then one for each token of a segment.
    noise: Any = None


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    op: str
    logit_dtype: np.dtype
    implementation: Implementation
