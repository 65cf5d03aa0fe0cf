"""The sharded weights and optimiser, and all that is done to them. Each process has one, with its own shards."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hs_jax.acting.chat.template import load_template
from hs_jax.core.settings import Settings
from hs_jax.jobs.setup.checkpoints import Checkpoints
from hs_jax.jobs.setup.compile_cache import use_compile_cache
from hs_jax.jobs.setup.loading import architecture_of, load_weights, make_encoder
from hs_jax.jobs.setup.models import locate_model, start_of
from hs_jax.jobs.training.hosts.lockstep import is_leader, on_every_host, wait_for_all_hosts
from hs_jax.jobs.training.prepare import longest_row
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import Kernels
from hs_jax.learning.model.decoder import Decoder, compute_dtype, without_adapters
from hs_jax.learning.model.gather import gather_to_host
from hs_jax.learning.model.sharding import make_mesh, rows_per_batch
from hs_jax.learning.model.weights import LORA_B
from hs_jax.learning.update.batch import Batch
from hs_jax.learning.update.divergence import CriticWatch, PolicyWatch, fault_in_state, fault_in_weights
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.measures import WITNESS, Metrics
from hs_jax.learning.update.packing import bucket_sizes
from hs_jax.learning.update.rows import Rows, padding_rows, row_form
from hs_jax.learning.update.state import TrainState, initial_state, zeros_like
from hs_jax.learning.update.step import compile_ahead, critic_step, idle_step, policy_step, score, sequence_logprobs
from hs_jax.workdir.layout import Parent
from hs_jax.workdir.reader import StoredRun


class Learner:
    """It starts empty, because a follower learns what to train from the leader's `prepare`."""

    def __init__(self) -> None:
        self._states: dict[str, TrainState] = {}
        self._checkpoints: Checkpoints | None = None
        self._initial: Decoder | None = None
        self._samples_untrained = False

    @on_every_host
    def prepare(
        self,
        settings: Settings,
        workdir: StoredRun,
        kernels: Kernels,
        supervised: bool,
        free_bytes: int = 0,
        copy_of: Parent | None = None,
    ) -> None:
        """The leader measures `free_bytes`, so that every host compiles the same programs.

        With `copy_of`, the model is read from the workdir's own copy.
        """
        use_compile_cache(workdir)
        self._settings, self._workdir = settings, workdir
        self._model = start_of(workdir, settings.model.path, copy_of) if copy_of else locate_model(settings.model)
        self._dtype = compute_dtype(settings.model.dtype)
        architecture, template = architecture_of(self._model), load_template(self._model.folder)
        self.in_float32 = self._dtype == jnp.float32
        # Accelerators round their matmuls, and a mixture's route may flip.
        self.is_exact = self.in_float32 and jax.default_backend() == "cpu" and not architecture.experts
        self._mesh = make_mesh(settings.mesh, architecture, jax.devices())
        self.encoder = make_encoder(settings.model, self._model, workdir)
        updates = make_updates(
            settings, architecture, self._mesh, kernels, template.vocabulary_size, supervised, free_bytes
        )
        self._updates = {role: update._replace(encoder=self.encoder) for role, update in updates.items()}
        temperature = 1.0 if supervised else settings.rollout.temperature
        self._policy_watch = PolicyWatch(self._updates["policy"], template.vocabulary_size, temperature)
        self._critic_watch = CriticWatch(self._updates["critic"]) if "critic" in self._updates else None
        self._plain = Policy(self._mesh, self._dtype, "none", 1.0, architecture.vocabulary, kernels)
        self.buckets = bucket_sizes(longest_row(settings, template.context_tokens))
        self.rows_per_batch = rows_per_batch(self._mesh)
        self.row_form = row_form(architecture, settings.train.replay_routes and not supervised)

    @on_every_host
    def copy_start(self, parent: Parent) -> None:
        """Writes the model's weights into the workdir, and reads them from there from now on."""
        weights = self._untrained(jnp.float32).named_weights()
        with contextlib.closing(Checkpoints(self._workdir.start, self._settings.checkpoint)) as copy:
            copy.save_weights(parent.step, weights)
        self._model = start_of(self._workdir, self._model.path, parent)

    @on_every_host
    def start(self, step: int) -> Any:
        """From the checkpoint of `step`, whose stream state it returns, or for step 0 from the model."""
        settings = self._settings
        self._checkpoints = Checkpoints(self._workdir.checkpoints, settings.checkpoint)
        if settings.loss.kl and not settings.lora.rank:
            self._initial = self._untrained(self._dtype)
        like = {role: update.state for role, update in self._updates.items()}
        if step:
            self._states, stream_state = self._checkpoints.restore(step, like)
            return stream_state
        for role, state in like.items():
            base = self._untrained(self._dtype if settings.lora.rank else jnp.float32)
            self._states[role] = initial_state(base, state, settings.seed)
        return None

    @on_every_host
    def compile(self) -> None:
        """For every row length, what `values` and `train` can come to need."""
        train, reference = self._settings.train, self._reference()
        with_old = {train.epochs > 1, train.epochs > 1 or train.minibatches > 1}  # In the first update, and later.
        policy, critic = self._states["policy"].params, self._states.get("critic")
        scored = [policy] * bool(any(with_old) or critic) + [reference] * (reference is not None)
        for length in self.buckets:
            rows = padding_rows(self.rows_per_batch, length, self.row_form)
            column = rows.targets.weight
            filled = rows._replace(reference_logprob=None if reference is None else column)
            trained = [filled._replace(old_logprob=column if old else None) for old in with_old]
            compile_ahead(self._updates["policy"], policy, rows, scored, trained)
            if critic:
                compile_ahead(
                    self._updates["critic"], critic.params, rows._replace(routes=None), [critic.params], [rows]
                )
        wait_for_all_hosts()  # One may take longer than a collective would wait.

    @on_every_host
    def values(self, micro_batches: Sequence[Rows]) -> list[np.ndarray]:
        return [score(self._updates["critic"], self._states["critic"].params, rows) for rows in micro_batches]

    @on_every_host
    def train(self, step: int, batches: Sequence[Batch]) -> Metrics:
        settings, states, updates = self._settings, self._states, self._updates
        metrics: Metrics = {}
        if self._critic_watch:
            self._critic_watch.see(batches)
            states["critic"], metrics = critic_step(updates["critic"], states["critic"], batches, settings.train.epochs)
            if step <= settings.ppo.critic_warmup_steps:
                return idle_step(updates["policy"], states["policy"].params, batches) | metrics
        states["policy"], policy_metrics = policy_step(
            updates["policy"], states["policy"], batches, settings.train.epochs, self._reference()
        )
        self._policy_watch.see(policy_metrics.pop(WITNESS, None))
        return policy_metrics | metrics

    @on_every_host
    def faults(self, *, thorough: bool) -> dict[str, str]:
        """What shows that a model has diverged, by its role. To be thorough costs a micro-batch."""
        faults = {}
        for role, state in self._states.items():
            watch = self._critic_watch if role == "critic" and self._critic_watch else self._policy_watch
            faults[role] = (
                (fault_in_state(state) or watch.fault(state.params)) if thorough else fault_in_weights(state.params)
            )
        return {role: fault for role, fault in faults.items() if fault}

    @on_every_host
    def policy_for_sampling(self, *, untrained: bool = False) -> Decoder | None:
        """Plain weights that process 0 can read alone. They are valid until the next update."""
        self._samples_untrained = untrained
        decoder = without_adapters(self._sampled_policy(), self._dtype)
        return gather_to_host(decoder, self._dtype, is_leader()) if jax.process_count() > 1 else decoder

    @on_every_host
    def score_sequence(self, tokens: Sequence[int]) -> list[float]:
        """Under the last `policy_for_sampling`, at temperature 1 and over the whole head."""
        return sequence_logprobs(self._sampled_policy(), tokens, self._updates["policy"], self._plain, self.buckets[0])

    @on_every_host
    def save(self, step: int, stream_state: Any, protected: Collection[int] = ()) -> None:
        assert self._checkpoints is not None
        self._checkpoints.save(step, self._states, stream_state, protected)

    def close(self) -> None:
        """Waits for the checkpoint in progress."""
        if self._checkpoints:
            self._checkpoints.close()

    def _sampled_policy(self) -> Decoder:
        return self._untrained(self._dtype) if self._samples_untrained else self._states["policy"].params

    def _untrained(self, dtype: jnp.dtype | type) -> Decoder:
        decoder = load_weights(self._model, self._mesh, dtype)
        wait_for_all_hosts()  # One may download for longer than a collective or Orbax would wait.
        return decoder

    def _reference(self) -> Decoder | None:
        if not (self._settings.loss.kl and self._settings.lora.rank):
            return self._initial
        params = self._states["policy"].params  # Without its adapters it is the initial policy, at no cost in memory.
        return params.with_weights(zeros_like({n: w for n, w in params.named_weights().items() if n.endswith(LORA_B)}))
