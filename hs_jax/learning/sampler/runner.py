"""The engine's device side: its own copy of the weights, its caches, and a few fixed step shapes."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from hs_jax.core.settings import EngineSettings
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.layer import Layer, rotations
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.weights import RECURRENT, weight_table
from hs_jax.learning.sampler.attention import Cache, cache_axes, stored_dtype
from hs_jax.learning.sampler.inputs import state_plan, step_draws, step_inputs, with_images
from hs_jax.learning.sampler.job import Span
from hs_jax.learning.sampler.kernels import SamplerKernels
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.portable_reader import PAGES_PER_BLOCK
from hs_jax.learning.sampler.recurrence import Slots
from hs_jax.learning.sampler.room import room_for, slot_shapes
from hs_jax.learning.sampler.routes import RouteLog
from hs_jax.learning.sampler.shapes import Shape, draw_sizes, step_shapes
from hs_jax.learning.sampler.step import Draws, Program, StepInputs, Weights, compile_step, sample_step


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
        routes: bool = False,
    ) -> None:
        a, platform = architecture, mesh.devices.flat[0].platform
        self._architecture, self._mesh = a, mesh
        self._dtype, self._cache_dtype = dtype, stored_dtype(dtype, platform)
        self.room = room_for(a, settings, dtype, max_tokens)
        self._route_log = RouteLog(self.room.pages, a.layers, a.experts.per_token) if routes and a.experts else None
        # A GPU is done with a layer before Python has launched the next. Elsewhere one layer is quicker to compile.
        per_launch, in_turn = a.layers if platform == "gpu" else 1, platform == "cpu" or settings.deterministic
        records = self._route_log is not None
        self._program = Program(a, mesh, valid_ids, kernels, per_launch, in_turn, records, settings.deterministic)
        self._weights: Weights | None = None
        self._caches: list[Cache | Slots] = []
        self.shapes = step_shapes(settings, platform, dtype, recurrent=a.recurrence is not None)
        self._draw_sizes = draw_sizes(self.shapes)
        self._tokens_run, self._room_run = Counter[str](), Counter[str]()
        self._table_width = math.ceil(max_tokens / PAGE_TOKENS / PAGES_PER_BLOCK) * PAGES_PER_BLOCK

    def load(self, decoder: Decoder) -> None:
        """Takes a copy of the weights, never an alias: the trainer donates its buffers."""
        self._weights, self._caches = None, []  # Freed first, so that two copies never exist.
        table, named, rotates = weight_table(self._architecture), decoder.named_weights(), rotations(self._architecture)

        def copy(weight: jax.Array, axes: Sequence[str | None]) -> jax.Array:
            sharding = sharding_for(self._mesh, axes, weight.shape)
            return jax.device_put(weight.astype(self._dtype), sharding, may_alias=False)

        def layer(number: int) -> Layer:
            parts = {
                name.removeprefix(RECURRENT): copy(named[name][w.layers.index(number)], w.axes[1:])
                for name, w in table.items()
                if number in w.layers
            }
            jax.block_until_ready(parts)  # So that the slices of only one layer are alive.
            return Layer(parts, None if rotates is None else rotates[number])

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
        """The shapes compile side by side, and then each runs once."""
        weights, self._caches = self._weights, self._caches or self._empty_caches()
        assert weights is not None

        def compile_shape(shape: Shape) -> None:
            compile_step(self._program, weights, self._caches, *self._inputs([], shape, shape.singles))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_shape, self.shapes))
        for shape in self.shapes:
            self._run([], shape, shape.singles)

    def _run(self, spans: Sequence[Span], shape: Shape, draws: int) -> tuple[list[int], list[float]]:
        # Taken out first: the step donates them, so after a failed step the next one starts new ones.
        caches, self._caches = self._caches or self._empty_caches(), []
        assert self._weights is not None
        caches, drawn = sample_step(self._program, self._weights, caches, *self._inputs(spans, shape, draws))
        drawn = jax.device_get(drawn)
        tokens, logprobs = drawn.tokens.tolist(), drawn.logprobs.tolist()
        if spans and not all(map(math.isfinite, logprobs)):
            raise FloatingPointError("The model's logits are not finite.")
        if spans and self._route_log:
            self._route_log.note(spans, np.concatenate(drawn.routes).swapaxes(0, 1))
        self._caches = caches
        return tokens, logprobs

    def _empty_caches(self) -> list[Cache | Slots]:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self._abstract_caches())

    def _abstract_caches(self) -> list[Cache | Slots]:
        a = self._architecture

        def array(dtype: DTypeLike, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding_for(self._mesh, cache_axes(len(shape)), shape))

        def of_layer(layer: int) -> Cache | Slots:
            if a.recurrence and layer not in a.attention_layers:
                return Slots(*(array(jnp.float32, self.room.slots, *shape) for shape in slot_shapes(a.recurrence)))
            shape = (self.room.pages, a.kv_heads, PAGE_TOKENS, a.head_width)
            return Cache(*(array(self._cache_dtype, *shape) for _ in Cache._fields))

        return list(map(of_layer, range(a.layers)))

    def _inputs(self, spans: Sequence[Span], shape: Shape, draws: int) -> tuple[StepInputs, Draws]:
        inputs = with_images(spans, step_inputs(spans, shape, self._draw_sizes[-1], self._table_width))
        if recurrence := self._architecture.recurrence:
            inputs = inputs._replace(states=state_plan(spans, inputs, self.room.slots, recurrence.taps))
        return inputs, step_draws(spans, draws)
