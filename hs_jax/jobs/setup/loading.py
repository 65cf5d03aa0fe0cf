"""Puts a model's weights on devices, and chooses the kernels and the engine that run it."""

import contextlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.acting.chat.template import load_template
from hs_jax.acting.rollout.clock import LimitedEngine
from hs_jax.acting.sglang.client import TOKEN_VARIABLE, SglangClient
from hs_jax.acting.sglang.exports import Exports
from hs_jax.acting.sglang.fleet import Fleet
from hs_jax.acting.sglang.probe import PROBE_TEXT, Probe, Scorer
from hs_jax.acting.sglang.replica import Terms
from hs_jax.acting.sglang.routes import Routing
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.models import CARRIED, copy_description, find_model
from hs_jax.core.files.text import user_path
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import PolicyEngine
from hs_jax.core.settings import LoraSettings, MeshSettings, ModelSettings, Settings, split_list
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.messages import Message
from hs_jax.jobs.setup.checkpoints import Checkpoints
from hs_jax.jobs.setup.models import Model
from hs_jax.learning.kernels.choice import Kernels, checked_kernels, configured_kernels
from hs_jax.learning.model.architecture import Architecture, read_architecture, with_lora
from hs_jax.learning.model.decoder import Decoder, compute_dtype, without_adapters
from hs_jax.learning.model.huggingface import keep_carried, load_decoder, save_model
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.model.tensor_files import carries_tensors
from hs_jax.learning.sampler.engine import JaxEngine
from hs_jax.learning.sampler.room import advice_on_slots, room_for
from hs_jax.learning.update.divergence import fault_in_weights
from hs_jax.learning.update.state import abstract_state
from hs_jax.learning.vision.encoder import Encoder
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.writer import Workdir


def architecture_of(model: Model) -> Architecture:
    architecture, ids = read_architecture(model.folder), load_template(model.folder).vocabulary_size
    if ids > architecture.vocabulary:
        raise UserError(f"model.path: the tokenizer has {ids} ids, the model only {architecture.vocabulary}.")
    return architecture


def load_weights(model: Model, mesh: Mesh, dtype: jnp.dtype | type = jnp.float32) -> Decoder:
    """Plain weights: a run's adapters are merged."""
    decoder = _read_weights(model, mesh, dtype)
    if fault := fault_in_weights(decoder):
        which = f"Step {model.step} of {model.path}" if model.workdir else f"The model {model.path}"
        raise UserError(f"{which} has diverged or is damaged: {fault}. Use an earlier step of its training.")
    return decoder


def _read_weights(model: Model, mesh: Mesh, dtype: jnp.dtype | type) -> Decoder:
    if model.workdir is None:
        return load_decoder(find_model(model.path, weights=True), mesh, dtype)
    if model.copy_of:
        folder, lora = model.workdir.start, LoraSettings()
    else:
        folder, lora = model.workdir.checkpoints, LoraSettings(**model.workdir.read_record().config.get("lora", {}))
    architecture = with_lora(read_architecture(model.folder), lora)
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        weights = checkpoints.restore_weights(model.step, abstract_state(architecture, mesh))
    merged = without_adapters(Decoder(architecture, weights), jnp.dtype(dtype))
    return jax.tree.map(lambda weight: weight.astype(dtype), merged)


def copy_model_files(model: Model, target: Path) -> None:
    """All that an export needs besides the trained weights."""
    copy_description(model.folder, target)
    if carries_tensors(model.folder):
        keep_carried(model.folder if model.workdir else find_model(model.path, weights=True), target)


def make_encoder(settings: ModelSettings, model: Model, workdir: StoredRun) -> Encoder | None:
    """None for a model that does not see."""

    def find_weights() -> Path:
        if (workdir.model / CARRIED).exists():  # A run that resumes may not have the model's own files.
            return workdir.model
        return model.folder if model.workdir else find_model(model.path, weights=True)

    processor = model.template(settings).processor
    return Encoder(processor, find_weights, compute_dtype(settings.dtype)) if processor else None


def choose_kernels(settings: ModelSettings, model: Model) -> Kernels:
    configured = configured_kernels(settings, jax.default_backend())
    kernels, warnings = checked_kernels(configured, architecture_of(model), compute_dtype(settings.dtype))
    for warning in warnings:
        warn(warning)
    return kernels


def make_engine(
    settings: Settings,
    model: Model,
    workdir: Workdir,
    score: Scorer | None = None,
    compile_ahead: bool = False,
    routes: bool = False,
    encoder: Encoder | None = None,
) -> PolicyEngine:
    """It has no weights until some are published. `score` is the trainer's, by which servers are probed.

    With the trainer's `encoder`, an image is encoded once for both.
    """
    if settings.sglang.servers:
        return _make_fleet(settings, model, workdir, score, routes)
    if settings.engine.plugin:
        plugin = call_plugin(settings.engine.plugin, model.folder, needs=("generate", "publish", "close"))
        return LimitedEngine(plugin, settings.engine.seconds)
    template, architecture = model.template(settings.model), architecture_of(model)
    dtype, longest = compute_dtype(settings.model.dtype), longest_sequence(settings.rollout, template.context_tokens)
    room = room_for(architecture, settings.engine, dtype, longest)
    if advice := advice_on_slots(architecture, settings.engine, room, settings.rollout.concurrency):
        warn(advice)
    engine = JaxEngine(
        architecture,
        settings.engine,
        dtype=dtype,
        valid_ids=template.vocabulary_size,
        max_tokens=longest,
        tensor=settings.engine_devices,
        compile_ahead=compile_ahead,
        fused=settings.model.kernels == "fused",
        routes=routes,
        encoder=encoder or make_encoder(settings.model, model, workdir),
    )
    for warning in engine.warnings:
        warn(warning)
    return engine


def _make_fleet(settings: Settings, model: Model, workdir: Workdir, score: Scorer | None, routes: bool) -> Fleet:
    sglang, template = settings.sglang, model.template(settings.model)
    urls = dict.fromkeys(url.rstrip("/") for url in split_list(sglang.servers))
    if settings.engine.plugin or not urls:
        raise UserError("sglang.servers must name one or more URLs, and cannot be set together with engine.plugin.")
    if settings.model.image_size:
        raise UserError("SGLang sizes images by the model's own preprocessor_config.json. Leave model.image_size at 0.")
    if is_url(sglang.exports or str(workdir)):
        raise UserError(
            f"The servers cannot load weights from {sglang.exports or workdir}. Set sglang.exports to a folder that "
            "they and this machine see at the same path, such as a gcsfuse mount of the bucket."
        )

    def save(decoder: Decoder, out: Path) -> None:
        # A run that resumes may not have the model's own files.
        description = workdir.model if (workdir.model / CARRIED).exists() else model.folder
        save_model(decoder.named_weights(), description, out, compute_dtype(settings.model.dtype))

    folder = user_path(sglang.exports).absolute() if sglang.exports else workdir.path / "exports"
    architecture = architecture_of(model)
    experts = architecture.experts if routes else None
    terms = Terms(
        max_tokens=longest_sequence(settings.rollout, template.context_tokens),
        spare_ids=range(template.vocabulary_size, architecture.vocabulary),
        probe=Probe(template.opening([Message("user", PROBE_TEXT)], ()), score),
        seconds=sglang.seconds,
        routing=Routing(architecture.layers, experts.count, experts.per_token) if experts else None,
    )
    clients = [SglangClient(url, os.environ.get(TOKEN_VARIABLE, "")) for url in urls]
    return Fleet(clients, Exports(folder, str(workdir), save), terms, warn)


def load_on_host(model: Model, dtype: jnp.dtype | type = jnp.float32) -> Decoder:
    host = make_mesh(MeshSettings(), read_architecture(model.folder), jax.devices("cpu")[:1])
    return load_weights(model, host, dtype)
