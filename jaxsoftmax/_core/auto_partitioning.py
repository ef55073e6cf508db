"""Partitioning on Auto meshes, where XLA picks the shardings while it compiles and calls back."""

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Labels
from jaxsoftmax._core.extension import get_extension, get_load_error
from jaxsoftmax._core.partitioning import MeshAxes, get_shardings, run_on_shard


def lower_on_auto_mesh(
    context: mlir.LoweringRuleContext, call: Call, device: Hashable, *arguments: Any
) -> Any:
    """`device` identifies the hardware for which each shard selects its kernels."""
    module: Any = context.module_context
    avals: Sequence[Any] = context.avals_in
    # Collectives refer to devices by their index in the program, so any devices will do.
    devices = tuple(module.backend.devices()[: module.axis_context.num_devices])

    def partition(_: Any, argument_types: Any, __: Any) -> tuple[Any, Any, Any, Any]:
        mesh, mesh_axes = _infer_mesh(call, avals, argument_types, devices)
        argument_shardings, output_shardings = get_shardings(call, avals, mesh, mesh_axes)

        def run(*arrays: Any) -> Any:
            # The caller's mesh would put sharding constraints into the per-shard program.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return run_on_shard(call, avals, mesh_axes, *arrays)

        return mesh, run, output_shardings, tuple(argument_shardings)

    partitioned = custom_partitioning(lambda *arrays: call.bind(*arrays))
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],
        decode_shardings=False,
        sharding_rule=_format_sharding_rule(call, avals),
    )
    # Everything that determines the callback's result.
    identity = call, avals, device, len(devices), _hash_package(), module.platforms
    key = hashlib.sha256(repr(identity).encode()).hexdigest()

    def run_partitioned(*arrays: Any) -> Any:
        # JAX can be told to leave callback keys out of its cache key, but not metadata.
        with set_xla_metadata(jaxsoftmax=key):
            return partitioned(*arrays)

    # JAX supplies the devices only if it has seen custom_partitioning in the jaxpr.
    axis_context = dataclasses.replace(
        module.axis_context, device_assignment=devices, abstract_mesh=None
    )
    context = context.replace(module_context=module.replace(axis_context=axis_context))
    outputs = mlir.lower_fun(run_partitioned, multiple_results=True)(context, *arguments)
    _rekey_callback(module, key)
    return outputs


def _rekey_callback(module: Any, key: str) -> None:
    """Registers the callback just lowered under `key`, in place of its address.

    The address differs between processes, so the program would miss the persistent compilation
    cache. This is the package's only use of a private JAX name.
    """
    from jax._src.custom_partitioning import _sharding_callbacks

    for operation in ir.InsertionPoint.current.block:
        attributes: Any = operation.attributes
        if "backend_config" in attributes and key in str(attributes["mhlo.frontend_attributes"]):
            callback = _sharding_callbacks[attributes["backend_config"].value.encode()]
            # A callback made for Shardy cannot serve GSPMD.
            new_key = f"{key}-{'shardy' if 'sdy.sharding_rule' in attributes else 'gspmd'}"
            # The table holds weak references, and an equivalent callback may already be there.
            module.add_keepalive(_sharding_callbacks.setdefault(new_key.encode(), callback))
            attributes["backend_config"] = ir.StringAttr.get(new_key)


@functools.cache
def _hash_package() -> str:
    """A cached executable holds launch configurations, which another version may not accept."""
    package = pathlib.Path(__file__).parents[1]
    files = sorted(package.rglob("*.py"))
    if not get_load_error():
        files.append(pathlib.Path(get_extension().__file__))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _format_sharding_rule(call: Call, avals: Sequence[Any]) -> str:
    """In Shardy's einsum notation. Each dimension without a label gets a factor of its own."""

    def format_arrays(arrays: Sequence[Labels], prefix: str) -> str:
        return ", ".join(
            " ".join(label or f"{prefix}{index}_{axis}" for axis, label in enumerate(labels))
            for index, labels in enumerate(arrays)
        )

    signature, arguments = call.get_signature(avals), call.get_argument_labels(avals)
    outputs = [output.labels for output in signature.outputs]
    # Shardy would resolve a conflict with a small operand by resharding the large ones.
    seen: set[str | None] = set()
    for index, labels in enumerate([*arguments]):
        if index in signature.broadcast_inputs or {*labels} - {None} < {*arguments[0]} - {None}:
            arguments[index] = tuple(None if label in seen else label for label in labels)
        seen.update(labels)
    return f"{format_arrays(arguments, 'argument')} -> {format_arrays(outputs, 'output')}"


def _infer_mesh(
    call: Call, avals: Sequence[Any], argument_types: Sequence[Any], devices: Sequence[Any]
) -> tuple[jax.sharding.Mesh, MeshAxes]:
    """Builds a mesh that expresses XLA's shardings, since a program need not name its own.

    Any result is valid: XLA reshards the arguments where the result differs from its choice.
    """
    device_count = len(devices)

    def get_shard_indices(index: int, axis: int) -> list[int]:
        # Every shard count divides this shape.
        slices = argument_types[index].sharding.devices_indices_map(
            (device_count,) * avals[index].ndim
        )
        return [slices[device][axis].start or 0 for device in devices]

    unsharded = call.get_signature(avals).unsharded_labels
    starts = call.map_labels(avals, get_shard_indices)
    starts |= {label: [0] * device_count for label in unsharded}
    table = np.array([*starts.values()], int).reshape(len(starts), device_count).T
    # From the minor mesh axis up, each axis is the longest run of equal steps through the table.
    sizes: dict[str, int] = {}
    steps: dict[str, list[tuple[int, str]]] = {label: [] for label in starts}
    stride = 1
    while stride < device_count:
        rows, name = table[::stride], f"jaxsoftmax_{len(sizes)}"
        is_linear = (rows == np.outer(range(len(rows)), rows[1])).all(1).cumprod()
        divisors = [size for size in range(2, is_linear.sum() + 1) if len(rows) % size == 0]
        sizes[name] = max(divisors, default=len(rows))
        if divisors and rows[1].any():
            column = np.flatnonzero(rows[1])[0]
            steps[[*starts][column]].append((-rows[1][column], name))
        stride *= sizes[name]
    mesh = jax.sharding.Mesh(np.reshape(devices, [*sizes.values()][::-1]), [*sizes][::-1])
    return mesh, {label: tuple(name for _, name in sorted(each)) for label, each in steps.items()}
