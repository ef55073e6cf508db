"""The timed implementations. Each compiles a case, then binds inputs to one call per pass."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import run_vjp
from benchmarks.harness.timing import Call, make_blocking_call
from benchmarks.suites.rowwise import cross_entropy, softmax
from benchmarks.suites.rowwise.cases import Case

type Inputs = tuple[Array, Array, dict[str, Array]]  # Logits, cotangent and array arguments.
type BindInputs = Callable[[Inputs], dict[str, Call]]


def get_operator_module(case: Case) -> ModuleType:
    """Returns the module that defines the arguments, baseline and traffic of `case.op`."""
    return cross_entropy if case.op in cross_entropy.OPS else softmax


def make_inputs(case: Case, noise: Array) -> Inputs:
    module = get_operator_module(case)
    logits = noise[: math.prod(case.shape)].reshape(case.shape).astype(case.dtype)
    output_type = module.get_output_type(case)
    cotangent = noise[-output_type.size :].reshape(output_type.shape).astype(output_type.dtype)
    return logits, cotangent, module.make_array_arguments(case)


def _run_jaxsoftmax(case: Case, logits: Array, arguments: dict[str, Any], **options: str) -> Array:
    name = "softmax_cross_entropy_with_integer_labels" if case.op == "loss" else case.op
    op = partial(getattr(jaxsoftmax, name), **arguments, **options)
    if case.is_split:
        return jax.vmap(partial(op, axis_name="shard"), axis_name="shard")(logits)
    return op(logits, axis=case.axis)


def _run_baseline(case: Case, logits: Array, arguments: dict[str, Any]) -> Array:
    return get_operator_module(case).compute_baseline(case, logits, arguments)


def _compile_jax(op: Callable[..., Array], case: Case, input_types: Any) -> BindInputs:
    def run_forward(logits: Array, _: Array, arrays: dict[str, Array]) -> Array:
        return op(case, logits, arrays | get_operator_module(case).get_static_arguments(case))

    def run_both(logits: Array, cotangent: Array, arrays: dict[str, Array]) -> Any:
        return run_vjp(lambda x: run_forward(x, cotangent, arrays), [logits], cotangent)

    passes = {"forward": run_forward, "both": run_both}
    compiled = {name: jax.jit(run).lower(*input_types).compile() for name, run in passes.items()}
    return lambda inputs: {name: make_blocking_call(compiled[name], inputs) for name in passes}


def _compile_torch(case: Case, _: Any, *, use_compiler: bool) -> BindInputs:
    is_basic = case.axis == -1 and len(case.shape) == 2 and not case.variant
    if case.options or case.is_split or (case.op in cross_entropy.OPS and not is_basic):
        raise ValueError(f"no PyTorch implementation supports {case}")

    def bind_inputs(inputs: Inputs) -> dict[str, Call]:
        import torch

        def run_op(x: torch.Tensor) -> torch.Tensor:
            if case.op == "loss":
                return torch.nn.functional.cross_entropy(x.float(), labels, reduction="none")
            x = softmax.fill_masked_logits(torch, case, x, arguments, device=x.device)
            return getattr(torch, case.op)(x, case.axis)

        def add_synchronization(call: Call) -> Call:
            return lambda: (call(), x.is_cuda and torch.cuda.synchronize())

        x, cotangent, arrays = jax.tree.map(torch.from_dlpack, inputs)
        arguments = arrays | softmax.get_static_arguments(case)
        labels = arrays["labels"].long() if case.op == "loss" else None
        if use_compiler:
            torch.compiler.reset()  # Avoids the recompilation limit, which falls back to eager.
        run = torch.compile(run_op, dynamic=False) if use_compiler else run_op
        x.requires_grad_()
        return {
            "forward": add_synchronization(lambda: run(x)),
            "both": add_synchronization(lambda: torch.autograd.grad(run(x), x, cotangent)),
        }

    return bind_inputs


IMPLEMENTATIONS: dict[str, Callable[[Case, Any], BindInputs]] = {
    "jaxsoftmax": partial(_compile_jax, _run_jaxsoftmax),
    "kernel": partial(_compile_jax, partial(_run_jaxsoftmax, implementation="cuda")),
    "fallback": partial(_compile_jax, partial(_run_jaxsoftmax, implementation="xla")),
    "xla": partial(_compile_jax, _run_baseline),
    "torch": partial(_compile_torch, use_compiler=False),
    "torch.compile": partial(_compile_torch, use_compiler=True),
}


def get_default_names(group: str) -> list[str]:
    """torch.compile takes seconds per case, so only the groups with few cases include PyTorch."""
    is_small = group in ("rows", "log", "few_rows", "masked", "inner_axis", "loss")
    use_torch = is_small and importlib.util.find_spec("torch")
    return ["jaxsoftmax", "xla", *(["torch", "torch.compile"] if use_torch else [])]
