"""The engine's device side: its own copy of the weights, the KV cache, and a few fixed step shapes."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from hs_jax.core.errors import UserError
from hs_jax.core.settings import EngineSettings
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.sampler.attention import CACHE_AXES, Cache, stored_dtype
from hs_jax.learning.sampler.batcher import Span
from hs_jax.learning.sampler.inputs import step_draws, step_inputs
from hs_jax.learning.sampler.kernels import SamplerKernels
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.portable_reader import PAGES_PER_BLOCK
from hs_jax.learning.sampler.shapes import Shape, draw_sizes, step_shapes
from hs_jax.learning.sampler.step import Draws, Named, Program, StepInputs, Weights, sample_step


class Runner:
    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        settings: EngineSettings,
        dtype: jnp.dtype,
        valid_ids: int,
        max_tokens: int,
        kernels: SamplerKernels,
    ) -> None:
        platform = mesh.devices.flat[0].platform
        self._architecture, self._mesh = architecture, mesh
        self._dtype, self._cache_dtype = dtype, stored_dtype(dtype, platform)
        # A GPU is done with a layer before Python has launched the next. Elsewhere one layer is quicker to compile.
        self._program = Program(architecture, mesh, valid_ids, kernels, architecture.layers if platform == "gpu" else 1)
        self._weights: Weights | None = None
        self._caches: list[Cache] = []
        self.shapes = step_shapes(settings, platform, dtype)
        self._draw_sizes = draw_sizes(self.shapes)
        self._tokens_run, self._room_run = Counter[str](), Counter[str]()

        sequence_pages = math.ceil(max_tokens / PAGE_TOKENS)
        self._table_width = math.ceil(sequence_pages / PAGES_PER_BLOCK) * PAGES_PER_BLOCK
        self._page_shape = (architecture.kv_heads, PAGE_TOKENS, architecture.head_width)
        page_gb = 2 * architecture.layers * math.prod(self._page_shape) * dtype.itemsize / 2**30
        # Twice what a full batch can hold leaves room for the episodes that are between two turns.
        self.pages = min(int(settings.cache_gb / page_gb), 2 * settings.max_batch * sequence_pages + 1)
        if self.pages <= sequence_pages:
            raise UserError(
                f"engine.cache_gb={settings.cache_gb:g} cannot hold one sequence of {max_tokens} tokens. Raise it "
                f"to {math.ceil((sequence_pages + 1) * page_gb * 100) / 100}, or lower rollout.max_response_tokens."
            )

    def load(self, decoder: Decoder) -> None:
        """Takes a copy of the weights, never an alias: the trainer donates its buffers."""
        self._weights, self._caches = None, []  # Freed first, so that two copies never exist.
        table, named = weight_table(self._architecture), decoder.named_weights()

        def copy(weight: jax.Array, axes: Sequence[str | None]) -> jax.Array:
            sharding = sharding_for(self._mesh, axes, weight.shape)
            return jax.device_put(weight.astype(self._dtype), sharding, may_alias=False)

        def layer(index: int) -> Named:
            parts = {name: copy(named[name][index], w.axes[1:]) for name, w in table.items() if w.stacked}
            return jax.block_until_ready(parts)  # So that the slices of only one layer are alive.

        outer = {name: copy(named[name], w.axes) for name, w in table.items() if not w.stacked}
        self._weights = Weights(list(map(layer, range(self._architecture.layers))), jax.block_until_ready(outer))

    def run(self, spans: Sequence[Span]) -> tuple[list[int], list[float]]:
        """For each span that draws, the token that follows it and its log-probability."""
        lengths, drawing = [span.length for span in spans], sum(span.draws for span in spans)
        shape = next(shape for shape in self.shapes if shape.holds(lengths))
        kind = "prefill" if max(lengths) > 1 else "decode"
        self._tokens_run[kind] += sum(lengths)
        self._room_run[kind] += shape.tokens
        tokens, logprobs = self._run(spans, shape, next(size for size in self._draw_sizes if size >= drawing))
        return tokens[:drawing], logprobs[:drawing]

    def fill(self) -> dict[str, float]:
        return {kind: self._tokens_run[kind] / room for kind, room in self._room_run.items()}

    def compile(self) -> None:
        for shape in self.shapes:
            self._run([], shape, shape.singles)

    def _run(self, spans: Sequence[Span], shape: Shape, draws: int) -> tuple[list[int], list[float]]:
        # Taken out first: the step donates them, so after a failed step the next one starts new ones.
        caches, self._caches = self._caches or self._empty_caches(), []
        assert self._weights is not None
        caches, *drawn = sample_step(self._program, self._weights, caches, *self._inputs(spans, shape, draws))
        tokens, logprobs = (array.tolist() for array in jax.device_get(drawn))
        if spans and not all(map(math.isfinite, logprobs)):
            raise FloatingPointError("The model's logits are not finite.")
        self._caches = caches
        return tokens, logprobs

    def _empty_caches(self) -> list[Cache]:
        shape = (self.pages, *self._page_shape)
        sharding = sharding_for(self._mesh, CACHE_AXES, shape)
        zeros = functools.partial(jnp.zeros, shape, self._cache_dtype, device=sharding)
        return [Cache(zeros(), zeros()) for _ in range(self._architecture.layers)]

    def _inputs(self, spans: Sequence[Span], shape: Shape, draws: int) -> tuple[StepInputs, Draws]:
        return step_inputs(spans, shape, self._draw_sizes[-1], self._table_width), step_draws(spans, draws)
