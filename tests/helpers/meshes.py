"""Runs the GPU's partitioning on virtual CPU devices."""

from jaxsoftmax._core import lowering
from jaxsoftmax._core.definition import Fallback
from jaxsoftmax._core.device import PORTABLE_DEVICE


def enable_cpu_partitioning(set_attribute=setattr):
    """Calls on an Auto mesh then take the partitioning callback, and pure JAX on each shard."""
    select = lowering._select

    def select_without_kernels(context, call, _, is_sharded):
        return select(context, call, True, True) if is_sharded else Fallback("runs on a CPU")

    set_attribute(lowering, "get_device", lambda _: PORTABLE_DEVICE)
    set_attribute(lowering, "_select", select_without_kernels)
