"""The sampler's programs on abstract inputs, to compile for devices that are only described."""

import functools

import jax

from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.sampler.attention import CACHE_AXES, Cache
from hs_jax.learning.sampler.kernels import configured_kernels
from hs_jax.learning.sampler.runner import Runner
from hs_jax.learning.sampler.step import Weights, sample_step


def trace_sampler(architecture, settings, mesh, *, dtype, max_tokens, fused=True):
    """By name, which ends in the size of the step."""
    kernels = configured_kernels(mesh.devices.flat[0].platform, dtype, settings.deterministic, fused)
    runner, traced = Runner(architecture, mesh, settings, dtype, architecture.vocabulary, max_tokens, kernels), {}

    def launch(size, function, *arguments):
        program = traced[f"{function.__name__}_{size}"] = function.trace(*arguments)
        return jax.tree.map(lambda out: abstract(out.shape, [None] * out.ndim, out.dtype), program.out_info)

    def abstract(shape, axes, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding_for(mesh, axes, shape))

    table, layers = weight_table(architecture), architecture.layers
    layer = {name: abstract(w.shape[1:], w.axes[1:]) for name, w in table.items() if w.stacked}
    weights = Weights([layer] * layers, {name: abstract(w.shape, w.axes) for name, w in table.items() if not w.stacked})
    pages = abstract((runner.pages, *runner._page_shape), CACHE_AXES, runner._cache_dtype)
    for shape in runner.shapes:
        inputs, caches = runner._inputs([], shape, shape.singles), [Cache(pages, pages)] * layers
        sample_step(runner._program, weights, caches, *inputs, functools.partial(launch, shape.tokens))
    return traced
