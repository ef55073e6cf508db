"""Reports which kernel each op in a function gets, by lowering the function."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir

from jaxsoftmax._core.call import Call
from jaxsoftmax._core.definition import Fallback, Kernel
from jaxsoftmax._core.lowering import lowering_override

_MARKER = "jaxsoftmax_explained"
_DEFERRED = "chosen for each shard when XLA compiles"
_ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Step(NamedTuple):
    """One pass of one op."""

    op: str
    direction: str
    shape: tuple[int, ...]
    dtype: str
    kernel: str | None
    reason: str | None  # Why there is no kernel.

    def __str__(self) -> str:
        outcome = f"CUDA kernel, {self.kernel}" if self.kernel else f"no kernel: {self.reason}"
        if self.kernel == _DEFERRED:
            outcome = f"CUDA kernel or pure JAX, {_DEFERRED}"
        return f"{self.op} {self.direction} {self.dtype}{list(self.shape)}: {outcome}"


class Explanation(tuple[Step, ...]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jaxsoftmax ops"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel each jaxsoftmax op in `jax.jit(fn)(*args, **kwargs)` runs, or why none.

    Nothing is compiled or run. Arrays may be given as `jax.ShapeDtypeStruct`, and arguments that
    are not arrays are static.

    Returns:
        A tuple that prints as a line for each pass, in program order. Its items have the fields
        `op`, `direction`, `shape`, `dtype`, `kernel` and `reason`.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAY_TYPES)}

    def call_on_arrays(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            tree, (traced.get(i, leaf) for i, leaf in enumerate(leaves))
        )
        return fn(*args, **kwargs)

    steps: list[Step] = []

    # JAX lowers equal calls once, so each leaves a marker, and the markers are counted afterwards.
    def create_marker(call: Call, avals: Any, selection: Any) -> Callable[..., Any]:
        steps.append(_describe_call(call, avals[0], selection))
        return jax.ffi.ffi_call(f"{_MARKER}{len(steps) - 1}", call.get_output_avals(avals))

    traced = jax.jit(call_on_arrays).trace(arrays)
    token = lowering_override.set(create_marker)
    try:
        module = traced.lower().compiler_ir()
    finally:
        lowering_override.reset(token)
    functions = ir.SymbolTable(module.operation)
    return Explanation(steps[index] for index in _find_markers(functions["main"], functions))


def _describe_call(call: Call, aval: Any, selection: Any) -> Step:
    kernel, reason = _DEFERRED, None
    if isinstance(selection, Kernel):
        kernel = selection.name
    elif isinstance(selection, Fallback):
        reason = selection.reason
    direction = "tangent" if call.is_transposed else call.definition.direction
    return Step(
        call.params.op,
        direction,
        aval.shape,
        call.params.logit_dtype.name,
        None if reason else kernel,
        reason,
    )


def _find_markers(operation: Any, functions: Any) -> Iterator[int]:
    attributes = operation.attributes
    if "callee" in attributes:
        yield from _find_markers(functions[attributes["callee"].value], functions)
    elif "call_target_name" in attributes:
        target = attributes["call_target_name"].value
        if target.startswith(_MARKER):
            yield int(target.removeprefix(_MARKER))
    for block in itertools.chain.from_iterable(operation.regions):
        for inner in block:
            yield from _find_markers(inner, functions)
