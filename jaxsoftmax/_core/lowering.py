"""Chooses between a kernel and pure JAX, once the platform and the device are known."""

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.interpreters import mlir

from jaxsoftmax._core.auto_partitioning import lower_on_auto_mesh
from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.device import Device, get_device
from jaxsoftmax._core.partitioning import get_explicit_mesh_axes, run_on_explicit_mesh

# `explain` sets this to a function of the call, its avals and the selection, which returns the
# function to lower in place of the call.
lowering_override = contextvars.ContextVar[Callable[..., Any] | None]("override", default=None)


def lower_call(
    context: mlir.LoweringRuleContext, *arguments: Any, call: Call, platform: str | None
) -> Any:
    def lower(function: Callable[..., Any]) -> Any:
        return mlir.lower_fun(function, multiple_results=True)(context, *arguments)

    avals, params, is_cuda = context.avals_in, call.params, platform == "cuda"
    is_sharded = _may_be_partitioned(context.module_context.axis_context)
    fallback = _get_static_fallback(call, avals)
    if (
        is_sharded
        and not fallback
        and (mesh_axes := get_explicit_mesh_axes(call, avals)) is not None
    ):
        labels = [each for each in call.get_signature(avals).unsharded_labels if mesh_axes[each]]
        if not labels:
            return lower(functools.partial(run_on_explicit_mesh, call, mesh_axes))
        fallback = Fallback(f"the kernels need {labels} unsharded, got {avals[0]}")

    override = lowering_override.get()
    if call.definition.is_composite:  # Its inner calls select the kernels, and report to `explain`.
        if is_sharded and not (fallback or override or _check_auto_mesh(context, call)):
            device = get_device(context.module_context.backend) if is_cuda else None
            return lower_on_auto_mesh(context, call, device, *arguments)
    else:
        selection = fallback or _select(context, call, is_cuda, is_sharded)
        if override:
            return lower(override(call, avals, selection))
        if isinstance(selection, Device):
            return lower_on_auto_mesh(context, call, selection, *arguments)
        if isinstance(selection, Kernel):
            return lower(lambda *arrays: selection.cuda_impl(*call.unflatten(arrays)))
        if selection.is_unsupported and params.implementation == "cuda":
            raise ValueError(
                f"implementation='cuda' cannot run this {params.op}: {selection.reason}"
            )
    tune = call.definition.tune_xla_impl.get(platform or "")
    if tune and not is_sharded and not call.is_transposed:
        call = dataclasses.replace(call, params=tune(params, *call.unflatten(avals)))
    return lower(call.run_xla_impl)


def _get_static_fallback(call: Call, avals: Sequence[Any]) -> Fallback | None:
    """Returns the reason for pure JAX that holds on every device, if there is one."""
    if call.is_transposed:
        return Fallback("forward mode has no kernel", is_unsupported=False)
    if isinstance(call.definition.select_kernel, Fallback):
        return call.definition.select_kernel
    if call.params.implementation == "xla" and not call.definition.is_composite:
        return Fallback("implementation is 'xla'")
    if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        return Fallback(f"kernels need a static shape, got {avals[0].shape}")
    return None


def _select(
    context: mlir.LoweringRuleContext, call: Call, is_cuda: bool, is_sharded: bool
) -> Kernel | Fallback | Device:
    """A `Device` defers the selection to each shard of an Auto mesh."""
    module, avals = context.module_context, cast(Sequence[Any], context.avals_in)
    is_exported, is_default = module.lowering_parameters.for_export, not call.params.implementation
    if not is_cuda:
        return Fallback("the platform is not CUDA")
    if isinstance(device := get_device(None if is_exported else module.backend), str):
        if is_default:
            _warn_once(device)
        return Fallback(device)
    if any(0 in aval.shape for aval in avals):
        return Fallback("the array is empty", is_unsupported=False)
    if is_exported and is_default:
        return Fallback("an exported program has to run where jaxsoftmax is not installed")
    if not is_sharded:
        assert callable(call.definition.select_kernel)
        return call.definition.select_kernel(call.params, device, *call.unflatten(avals))
    return _check_auto_mesh(context, call) or device


def _check_auto_mesh(context: mlir.LoweringRuleContext, call: Call) -> Fallback | None:
    """Returns the reason that XLA cannot call back to partition `call`, if there is one."""
    module, avals = context.module_context, cast(Sequence[Any], context.avals_in)
    is_optional = call.params.implementation != "cuda"
    if isinstance(module.axis_context, mlir.SPMDAxisContext):
        return Fallback("the shard_map leaves Auto axes of the mesh to XLA")
    if module.lowering_parameters.for_export or module.backend is None:
        return Fallback(
            "an exported or abstract program cannot partition a kernel over an Auto mesh"
        )
    signature = call.get_signature(avals)
    if is_optional and (labels := signature.unsharded_labels) and not signature.allows_gather:
        return Fallback(f"the kernels need {list(labels)} unsharded, and XLA may shard them")
    if is_optional and any(aval.dtype.itemsize >= 8 for aval in avals):
        # XLA may call back after a `jax.enable_x64` context has exited.
        return Fallback("64-bit arrays cannot be partitioned over an Auto mesh")
    return None


def _may_be_partitioned(axis_context: Any) -> bool:
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape
        return any(sizes[name] > 1 for name in sizes if name not in axis_context.manual_axes)
    return axis_context.num_devices > 1


# Python clears its own registry of shown warnings whenever any library changes the filters.
@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jaxsoftmax is using pure JAX on this GPU: {reason}", stacklevel=1)
