import jax
import jax.numpy as jnp
import numpy as np


class SliceRunner:
    """Calls a function on slices of larger buffers, and writes its results into slices of others.

    XLA passes a slice to a custom call without a copy if its size is a multiple of 256 bytes.
    """

    PADDING = 16

    def __init__(self, seed, uses_scan=False, offsets=(1, 3, 5, 7)):
        self.rng, self.uses_scan = np.random.default_rng(seed), uses_scan
        self.offsets = offsets  # In elements. Each array gets one at random.
        self.programs = []  # The compiled HLO of each call.

    def __call__(self, function, *arguments):
        inputs, input_tree = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
        outputs, output_tree = jax.tree.flatten(jax.eval_shape(function, *arguments))
        input_offsets, output_offsets = (list(map(self._draw_offset, x)) for x in (inputs, outputs))
        step_count = 2 if self.uses_scan else 1

        def get_start(step, array, offset):
            return step * (array.size + self.PADDING) + offset

        def run_step(step, sources, destinations):
            slices = [
                jax.lax.dynamic_slice_in_dim(source, get_start(step, array, offset), array.size)
                for source, array, offset in zip(sources, inputs, input_offsets, strict=True)
            ]
            shaped = [each.reshape(x.shape) for each, x in zip(slices, inputs, strict=True)]
            results = jax.tree.leaves(function(*input_tree.unflatten(shaped)))
            return [
                jax.lax.dynamic_update_slice(buffer, each.ravel(), [get_start(step, each, offset)])
                for buffer, each, offset in zip(destinations, results, output_offsets, strict=True)
            ]

        def run_steps(sources, destinations):
            if not self.uses_scan:
                return run_step(0, sources, destinations)
            # With static bounds, this is a scan whose offsets follow the induction variable.
            return jax.lax.fori_loop(
                0, step_count, lambda step, carry: run_step(step, sources, carry), destinations
            )

        def pad_array(array, offset, value):
            padded = np.full(array.size + self.PADDING, value).astype(array.dtype)
            padded[offset : offset + array.size] = np.ravel(array)
            return np.tile(padded, step_count)

        sources = [
            pad_array(array, offset, np.nan if jnp.issubdtype(array.dtype, jnp.floating) else 1)
            for array, offset in zip(inputs, input_offsets, strict=True)
        ]
        destinations = [pad_array(np.full(each.shape, 7, each.dtype), 0, 7) for each in outputs]
        compiled = jax.jit(run_steps).lower(sources, destinations).compile()
        self.programs.append(compiled.as_text())
        results = []
        buffers = jax.device_get(compiled(sources, destinations))
        for buffer, output, offset in zip(buffers, outputs, output_offsets, strict=True):
            results.append(buffer[offset : offset + output.size].reshape(output.shape))
            # Every step wrote the same result, and left the padding unchanged.
            expected = pad_array(results[-1], offset, 7)
            np.testing.assert_array_equal(np.float64(buffer), np.float64(expected))
        return output_tree.unflatten(results)

    def _draw_offset(self, _):
        return int(self.rng.choice(self.offsets))
