"""Runs a primitive on each shard of its arguments. XLA would all-gather those of a custom call."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.arrays import broadcast_against, upcast
from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Labels, Shard

type MeshAxes = Mapping[str, tuple[Hashable, ...]]  # By label.


def get_shardings(
    call: Call, avals: Sequence[Any], mesh: Any, mesh_axes: MeshAxes
) -> tuple[list[jax.NamedSharding], list[jax.NamedSharding]]:
    """Returns the shardings of the arguments and of the outputs."""
    output_labels = [output.labels for output in call.get_signature(avals).outputs]
    arguments, outputs = (
        [
            jax.NamedSharding(
                mesh, jax.P(*((label and mesh_axes[label]) or None for label in each))
            )
            for each in arrays
        ]
        for arrays in (call.get_argument_labels(avals), output_labels)
    )
    return arguments, outputs


def run_on_shard(
    call: Call, global_avals: Sequence[Any], mesh_axes: MeshAxes, *arguments: Array
) -> list[Array]:
    sizes = call.map_labels(global_avals, lambda index, axis: global_avals[index].shape[axis])
    shard, signature = Shard(mesh_axes, sizes), call.get_signature(global_avals)
    if signature.is_summed:
        clear = functools.partial(_clear_padding, shard)
        arguments = tuple(map(clear, arguments, call.get_argument_labels(global_avals)))
    if run := call.definition.run_on_shard:
        outputs = list(run(call.params, shard, *call.unflatten(arguments)))
    else:
        outputs = call.bind(*arguments)
    for index, (labels, _) in enumerate(signature.outputs if signature.is_summed else ()):
        if names := sum((mesh_axes[label] for label in sizes if label not in labels), ()):
            outputs[index] = jax.lax.psum(upcast(outputs[index]), names).astype(
                outputs[index].dtype
            )
    return outputs


def _clear_padding(shard: Shard, array: Array, labels: Labels) -> Array:
    """Zeroes the elements that XLA appends where the mesh does not divide a dimension."""
    for axis, label in enumerate(labels):
        if label and (is_valid := shard.find_unpadded(label, array.shape, axis)) is not None:
            array = jnp.where(is_valid, array, jnp.zeros_like(array))
    return array


def unify_types(
    arrays: Mapping[str, Array], labels: Mapping[str, Labels], unsharded_labels: Sequence[str]
) -> dict[str, Array]:
    """Gives dimensions with the same label the same Explicit sharding: the first that is given.

    In a `shard_map`, also makes all arrays vary over the same mesh axes. JAX transposes both
    conversions, so each gradient gets the type of its original array.
    """
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    specs: dict[str | None, Any] = dict.fromkeys((None, *unsharded_labels))
    used_axes: set[Hashable] = set()
    for name, each in types.items():
        for label, spec in zip(labels[name], each.sharding.spec, strict=True):
            if spec and label not in specs and used_axes.isdisjoint(get_spec_axes(spec)):
                specs[label] = spec
                used_axes.update(get_spec_axes(spec))
    meshes = [each.sharding.mesh for each in types.values() if any(each.sharding.spec)]
    scalars = [jnp.zeros_like(array, bool, shape=()) for array in arrays.values()]

    def convert_array(name: str, array: Array) -> Array:
        if meshes:
            spec = jax.P(*map(specs.get, labels[name]))
            array = jax.reshard(array, jax.NamedSharding(meshes[0], spec))
        return broadcast_against(array, *scalars)

    return {name: convert_array(name, array) for name, array in arrays.items()}


def get_spec_axes(entry: Any) -> tuple[Hashable, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def get_explicit_mesh_axes(call: Call, avals: Sequence[Any]) -> MeshAxes | None:
    """Reads the sharding from the types, or returns None if XLA may shard the arguments further."""
    mesh = avals[0].sharding.mesh
    if not mesh.explicit_axes or any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        return None
    entries = call.map_labels(avals, lambda index, axis: avals[index].sharding.spec[axis])
    return {label: get_spec_axes(entry) for label, entry in entries.items()}


def run_on_explicit_mesh(call: Call, mesh_axes: MeshAxes, *arguments: Array) -> list[Array]:
    avals = [jax.typeof(each) for each in arguments]
    mesh = avals[0].sharding.mesh
    argument_shardings, output_shardings = get_shardings(call, avals, mesh, mesh_axes)
    return jax.shard_map(
        functools.partial(run_on_shard, call, avals, mesh_axes),
        mesh=mesh,
        in_specs=tuple(each.spec for each in argument_shardings),
        out_specs=[each.spec for each in output_shardings],
        axis_names={*mesh.axis_names} - {*mesh.manual_axes},
        check_vma=False,
    )(*jax.reshard(list(arguments), argument_shardings))
