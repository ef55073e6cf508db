"""Inspects the StableHLO of a function that is lowered for CUDA."""

import re

import jax


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def get_ffi_targets(function, *arguments):
    return re.findall(r"custom_call @jaxsoftmax_(\w+)", lower_for_cuda(function, *arguments))


def find_ffi_lines(module_text):
    return [line for line in module_text.splitlines() if "custom_call @jaxsoftmax" in line]
