"""A fixture for attention in pure JAX and in each kernel family."""

import functools

import jax
import pytest

import jaxsoftmax
from jaxsoftmax._ops.attention import kernel_selection


@pytest.fixture(params=["xla", "sm80", "sm90"])
def attention_variant(request):
    return request.param


@pytest.fixture
def attention(attention_variant, monkeypatch):
    """With a kernel family, a call fails unless it gets the fused kernels or has hooks.

    Split keys run the same kernel in both families.
    """
    find_fallback = kernel_selection.find_fallback
    choose_kernel_family = kernel_selection.choose_kernel_family

    def reject_fallback(*arguments):
        fallback = find_fallback(*arguments)
        if fallback and "bytes of shared memory" in fallback.reason:
            pytest.skip(fallback.reason)
        assert fallback is None

    def force_family(params, device):
        if attention_variant == "sm80":
            return "sm80"
        if device.compute_capability != 90 or params.logit_dtype.itemsize != 2:
            pytest.skip("the sm90 kernels need a Hopper GPU and 16 bits")
        assert choose_kernel_family(params, device) == "sm90"
        return "sm90"

    monkeypatch.setattr(kernel_selection, "find_fallback", reject_fallback)
    monkeypatch.setattr(kernel_selection, "choose_kernel_family", force_family)
    if attention_variant == "xla":
        yield functools.partial(jaxsoftmax.dot_product_attention, implementation="xla")
        return
    jax.clear_caches()  # Eager calls would share executables between the families.
    yield functools.partial(jaxsoftmax.dot_product_attention, implementation="cuda")
    jax.clear_caches()
