"""The limits of the GPU that a program is lowered for."""

import functools
from typing import Any, NamedTuple

from jaxsoftmax._core.extension import get_extension, get_load_error, parse_version
from jaxsoftmax._core.integer_math import KB


class Device(NamedTuple):
    sm_count: int
    shared_memory_bytes: int  # Of one SM.
    max_cluster_size: int  # In blocks; 1 without thread block clusters.
    compute_capability: int  # Of the hardware, such as 90 or 120; 80 if the GPUs differ.


# A launch configuration for this device runs on every supported GPU.
PORTABLE_DEVICE = Device(8, 100 * KB, max_cluster_size=1, compute_capability=80)
RESERVED_SHARED_BYTES = 1 * KB  # The driver's part of each block's shared memory.
_PORTABLE_CLUSTER_SIZE = 8  # CUDA guarantees this size wherever there are clusters.


@functools.cache
def get_device(backend: Any) -> Device | str:
    """Returns the limits of `backend`'s GPUs, or the reason that no kernel can run on them.

    Without a GPU backend, the program may later run on any supported GPU.
    """
    if load_error := get_load_error():
        return load_error
    if backend is None or backend.platform != "gpu":
        return PORTABLE_DEVICE
    try:
        # A compile-only backend has no local devices.
        devices = [_query_device(gpu) for gpu in backend.local_devices() or backend.devices()]
    except RuntimeError as error:
        return (
            f"its CUDA kernels cannot run here ({error}). They need an Ampere or newer GPU that "
            "CUDAARCHS covered in the build, and a driver for the build's CUDA version"
        )
    # One lowering serves every local GPU, so it takes the minimum of each limit.
    common = Device(*map(min, zip(*devices, strict=True)))
    if any(each.compute_capability != common.compute_capability for each in devices):
        # A newer GPU can lack instructions of an older one, such as wgmma.
        return common._replace(compute_capability=PORTABLE_DEVICE.compute_capability)
    return common


def _query_device(gpu: Any) -> Device:
    if gpu.local_hardware_id is not None:
        limits = get_extension().query_device(gpu.local_hardware_id)
        return Device(*(getattr(limits, name) for name in Device._fields))
    # Ahead-of-time compilation has only a description of the target.
    major, minor = parse_version(gpu.compute_capability)
    if 10 * major + minor < PORTABLE_DEVICE.compute_capability:
        raise RuntimeError(f"the target has compute capability {gpu.compute_capability}")
    return Device(
        gpu.core_count,
        gpu.shared_memory_per_block_optin + RESERVED_SHARED_BYTES,
        _PORTABLE_CLUSTER_SIZE if major >= 9 and get_extension().has_cluster_code else 1,
        10 * major + minor,
    )
