"""PyTorch's FlexAttention as a peer. Its block mask is built beforehand, and is not timed."""

from jax import Array

from benchmarks.harness.timing import Call


def bind_flex_attention(softcap: float | None, is_training: bool, *inputs: Array | None) -> Call:
    """`inputs` are the query, key, value, optional bias, mask and cotangent, in JAX's layout."""
    import torch
    from torch.nn.attention import flex_attention as flex

    *primals, mask, cotangent = (None if x is None else torch.from_dlpack(x) for x in inputs)
    for primal in primals:
        primal.requires_grad_(is_training)
    query, key, value = (each.transpose(1, 2) for each in primals[:3])
    batch_size, _, length, _ = query.shape

    def transform_score(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score + primals[3][0, *indices[1:]] if len(primals) > 3 else score

    block_mask = None
    if mask is not None:
        mask = mask.expand(batch_size, 1, length, length)
        block_mask = flex.create_block_mask(
            lambda b, _, q, k: mask[b, 0, q, k], batch_size, None, length, length, mask.device
        )
    torch.compiler.reset()  # Avoids the recompilation limit, which falls back to eager.
    attend = torch.compile(flex.flex_attention, dynamic=False)

    def run_step() -> object:
        results = attend(query, key, value, transform_score, block_mask, enable_gqa=True)
        if is_training:
            results = torch.autograd.grad(results, primals, cotangent.transpose(1, 2))
        if query.is_cuda:
            torch.cuda.synchronize()
        return results

    return run_step
