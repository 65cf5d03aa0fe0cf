"""The sampler's programs on abstract inputs, to compile for devices that are only described."""

import functools

import jax

from hs_jax.learning.model.layer import Layer
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.weights import RECURRENT, weight_table
from hs_jax.learning.sampler.kernels import configured_kernels
from hs_jax.learning.sampler.runner import Runner
from hs_jax.learning.sampler.step import Weights, jitted, sample_step


def trace_sampler(architecture, settings, mesh, *, dtype, max_tokens, fused=True):
    """By name, which ends in the size of the step."""
    kernels = configured_kernels(mesh.devices.flat[0].platform, dtype, settings.deterministic, fused)
    runner = Runner(architecture, mesh, settings, dtype, architecture.vocabulary, max_tokens, kernels, routes=True)
    traced = {}

    def launch(size, function, *arguments):
        program = jitted(function, mesh, settings.deterministic).trace(*arguments)
        traced[f"{function.__name__}_{size}"] = program
        return jax.tree.map(lambda out: abstract(out.shape, [None] * out.ndim, out.dtype), program.out_info)

    def abstract(shape, axes, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding_for(mesh, axes, shape))

    def layer(number):
        own = {name.removeprefix(RECURRENT): w for name, w in table.items() if number in w.layers}
        return Layer({name: abstract(w.shape[1:], w.axes[1:]) for name, w in own.items()})

    table = weight_table(architecture)
    outer = {name: abstract(w.shape, w.axes) for name, w in table.items() if not w.stacked}
    weights = Weights(list(map(layer, range(architecture.layers))), outer)
    for shape in runner.shapes:
        inputs, caches = runner._inputs([], shape, shape.singles), runner._abstract_caches()
        sample_step(runner._program, weights, caches, *inputs, functools.partial(launch, shape.tokens))
    return traced
