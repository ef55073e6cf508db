"""PyTorch's projections with a mean loss, as peers. They get the kernel in their own layout."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from benchmarks.harness.timing import Call

type Loss = Callable[[Any, Any, Any], Any]  # (hidden, [classes, features] weight, labels)


def _create_compiled_loss() -> Loss:
    import torch

    torch.compiler.reset()  # Avoids the recompilation limit, which falls back to eager.
    return torch.compile(
        lambda x, weight, y: torch.nn.functional.cross_entropy((x @ weight.T).float(), y),
        dynamic=False,
    )


def _create_liger_loss() -> Loss:
    import torch
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)
    return lambda hidden, weight, labels: loss(weight, hidden, labels)


def _create_cut_loss() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, filter_eps=None)  # By default it drops small gradients.


def _bind_loss(create_loss: Callable[[], Loss], *inputs: Array) -> Call:
    import torch

    hidden, kernel, labels = map(torch.from_dlpack, inputs[:3])
    primals = hidden.requires_grad_(), kernel.T.contiguous().requires_grad_()
    compute_loss, labels = create_loss(), labels.long()

    def run_step() -> object:
        gradients = torch.autograd.grad(compute_loss(*primals, labels), primals)
        if hidden.is_cuda:
            torch.cuda.synchronize()
        return gradients

    return run_step


def find_torch_losses() -> dict[str, Callable[..., Call]]:
    """Returns the installed peers. Each takes the hidden states, the kernel and the labels."""
    peers = {
        "torch.compile": ("torch", _create_compiled_loss),
        "Liger": ("liger_kernel", _create_liger_loss),
        "cut-cross-entropy": ("cut_cross_entropy", _create_cut_loss),
    }
    return {
        name: partial(_bind_loss, create_loss)
        for name, (module, create_loss) in peers.items()
        if importlib.util.find_spec(module)
    }
