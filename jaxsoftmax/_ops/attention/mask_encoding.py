"""Encodes masks as the kernels read them: as bits, with a summary of each cell for tile skipping.

This is JAX code so that it fuses with the ops that build a mask, which then never reaches memory.
XLA also shares the result between the two passes, and among layers with the same mask.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import round_up
from jaxsoftmax._ops.attention.params import AttentionArrays
from jaxsoftmax._rowwise.masking import combine_masks

_WORD = np.iinfo(np.uint32)


def encode_masks(arrays: AttentionArrays) -> dict[str, Array]:
    """Returns arrays in the rank of the logits, by the names of the kernels' operands."""
    operands, key_masks = {}, []
    if (mask := arrays.mask) is not None and mask.shape[-2] > 1:
        operands["mask_bits"] = _pack_bits(mask)
        cells = split_into_cells(operands["mask_bits"], -2)
        operands["mask_any"] = jax.lax.reduce_or(cells, [cells.ndim - 2])
        operands["mask_all"] = jax.lax.reduce_and(cells, [cells.ndim - 2])
    else:
        key_masks.append(mask)
    if arrays.bias is not None and arrays.bias.shape[-2] == 1:
        key_masks.append(arrays.bias != -np.inf)
    if (key_mask := combine_masks(*key_masks)) is not None:
        operands["key_bits"] = _pack_bits(key_mask)
    if arrays.dropout_mask is not None:
        operands["dropout_bits"] = _pack_bits(arrays.dropout_mask)
    for name, ids, axis in (("query", arrays.query_ids, -2), ("key", arrays.key_ids, -1)):
        if ids is not None:
            cells = split_into_cells(ids, axis, mode="edge")
            operands |= {
                f"{name}_ids": ids,
                f"{name}_id_min": cells.min(axis),
                f"{name}_id_max": cells.max(axis),
            }
    return operands


def split_into_cells(array: Array, axis: int, mode: str = "constant") -> Array:
    """Pads the negative `axis`, and splits it so that it then indexes the elements of a cell."""
    cell_size = get_extension().attention.cell_size
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, round_up(array.shape[axis], cell_size) - array.shape[axis]
    shape = (*array.shape[:axis], -1, cell_size, *array.shape[array.ndim + axis + 1 :])
    return jnp.pad(array, widths, mode).reshape(shape)


def _pack_bits(mask: Array) -> Array:
    if mask.shape[-1] == 1:
        return mask * np.uint32(_WORD.max)
    bits = split_into_cells(mask, -1).reshape(*mask.shape[:-1], -1, _WORD.bits)
    shifts = jax.lax.broadcasted_iota(np.uint32, bits.shape, mask.ndim)
    return jax.lax.reduce_or(bits.astype(np.uint32) << shifts, [mask.ndim])
