import jax


def has_gpu():
    return jax.default_backend() == "gpu"


def jit_as_cuda_graph(function):
    options = {"xla_gpu_graph_min_graph_size": 1} if has_gpu() else {}
    return jax.jit(function, compiler_options=options)
