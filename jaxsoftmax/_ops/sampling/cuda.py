"""`filter_logits` and `sample_tokens` as an FFI call of the kernel in cuda/sampling/."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.device import Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.validation import INT32_MAX
from jaxsoftmax._ops.sampling import xla
from jaxsoftmax._ops.sampling.params import SamplingInputs, SamplingParams
from jaxsoftmax._ops.sampling.selection import get_tolerance, mask_logits
from jaxsoftmax._rowwise.kernel_call import check_index_limit
from jaxsoftmax._rowwise.launch_config import choose_cluster_size, get_shared_memory_budget
from jaxsoftmax._rowwise.masking import build_iota

# In the order of the RowArrays in cuda/sampling/params.h.
_OPERANDS = "temperature", "top_k", "top_p", "min_p", "noise"
# An estimate of the row length under which a block is mostly idle. The choice of the path must not
# depend on the row count, or else a row's rounding would depend on the batch.
_MIN_UNFILTERED_CLASS_COUNT = 2048


def select_kernel(params: SamplingParams, device: Device, inputs: Any) -> Kernel | Fallback:
    constants, logits = get_extension().sampling, inputs.logits
    row_count, class_count = math.prod(logits.shape[:-1]), logits.shape[-1]
    if logits.dtype.name not in ("float16", "bfloat16", "float32"):
        return Fallback(f"there is no sampling kernel for {logits.dtype}")
    if fallback := check_index_limit(
        constants.max_class_count, class_count=class_count
    ) or check_index_limit(INT32_MAX // device.max_cluster_size, row_count=row_count):
        return fallback
    is_short = class_count < _MIN_UNFILTERED_CLASS_COUNT
    if not params.implementation and is_short and inputs.top_k is None and inputs.top_p is None:
        return Fallback(f"without top_k or top_p, {class_count} classes are too few for the kernel")

    budget_bytes = get_shared_memory_budget(
        device, constants.blocks_per_sm, constants.static_shared_bytes
    )
    cluster_size = choose_cluster_size(
        row_count,
        class_count * logits.dtype.itemsize,
        budget_bytes,
        device,
        constants.blocks_per_sm,
    )
    run = _run_filter if inputs.noise is None else _run_sample
    config = {"cluster_size": np.int32(cluster_size), "shared_budget_bytes": np.int32(budget_bytes)}
    name = f"radix select {'cluster' if cluster_size > 1 else 'block'}"
    return Kernel(name, functools.partial(run, config))


def _run_sample(config: dict[str, Any], inputs: SamplingInputs) -> Sequence[Array]:
    return _launch(config, inputs._replace(logits=mask_logits(inputs)))


def _run_filter(config: dict[str, Any], inputs: SamplingInputs) -> list[Array]:
    """The kernel finds the end of the kept set, so XLA can fuse the rest into its consumer."""
    logits = mask_logits(inputs)
    last_tie, threshold = _launch(config, inputs._replace(logits=logits))
    columns = build_iota(logits.shape, (logits.ndim - 1,))
    is_kept = jnp.where(columns <= last_tie, logits >= threshold, logits > threshold)
    return [xla.drop_logits(inputs._replace(logits=logits), is_kept, jnp.isnan(threshold))]


def _launch(config: dict[str, Any], inputs: SamplingInputs) -> Sequence[Array]:
    *batch_shape, class_count = inputs.logits.shape
    arguments, operand_mask = [inputs.logits.reshape(-1, class_count)], 0
    for index, name in enumerate(_OPERANDS):
        if (array := getattr(inputs, name)) is not None:
            if array.size > array.shape[-1]:
                array = jnp.broadcast_to(array, (*batch_shape, array.shape[-1]))
            arguments.append(array)
            operand_mask |= 1 << index
    result_types = [jax.ShapeDtypeStruct((*batch_shape, 1), each) for each in ("int32", "float32")]
    return jax.ffi.ffi_call("jaxsoftmax_sampling", result_types)(
        *arguments,
        operand_mask=np.int32(operand_mask),
        segment_size=np.int32(xla.get_segment_size(class_count)),
        tolerance=np.float32(get_tolerance(np.dtype(np.float32))),
        **config,
    )
