"""Images on the one path, against transformers: ids, logits, the sampler and the tree gradient."""

import asyncio
import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.recording import RecordingChat
from hs_jax.acting.chat.template import load_template
from hs_jax.core.files.models import find_model
from hs_jax.core.protocols import SampleRequest
from hs_jax.core.settings import EngineSettings, LossSettings, OptimizerSettings, RolloutSettings
from hs_jax.core.trajectory.messages import Message, join_parts
from hs_jax.core.trajectory.tree import image_spans, token_ids
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.ops import policy_logits
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.sampler.engine import JaxEngine
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy, _hidden_states
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.packing import pack
from hs_jax.learning.update.paths import episode_paths
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.rows import row_form
from hs_jax.learning.update.step import batch_gradient, idle_step
from hs_jax.learning.vision.encoder import Encoder
from tests.support.episodes import token_episode
from tests.support.models import assert_gradients_match, mesh_for, torch_gradients
from tests.support.vision import SMOLVLM, Reference, picture, with_one_pixel_changed, write_idefics, write_seeing_qwen

FLOAT32, LOSS, ROW = jnp.dtype("float32"), LossSettings(), 1024


def user(*parts):
    content, images = join_parts(parts)
    return Message("user", content, images=images)


class Seeing:
    """A model, and a group of three that its sampler has played. The last one's first image differs in one pixel."""

    def __init__(self, folder, image_size=0):
        self.folder, self.architecture = folder, read_architecture(folder)
        self.template = load_template(folder, image_size=image_size)
        self.reference = Reference(folder, **({"longest_edge": image_size} if image_size else {}))
        self.encoder = Encoder(self.template.processor, lambda: folder, FLOAT32)
        self.first, self.later = picture(90, 60), picture(24, 50, seed=1)
        with self.engine() as engine:
            self.episodes = asyncio.run(self._play(engine))

    @contextlib.contextmanager
    def engine(self):
        options = {"dtype": FLOAT32, "valid_ids": self.template.vocabulary_size, "max_tokens": ROW}
        engine = JaxEngine(self.architecture, EngineSettings(max_batch=2), encoder=self.encoder, **options)
        with contextlib.closing(engine):
            engine.publish(load_decoder(self.folder, mesh_for(self.folder)), 0)
            yield engine

    def update(self, **axes):
        policy = Policy(mesh_for(self.folder, **axes), FLOAT32, "layers", 1.0, self.template.vocabulary_size)
        objective = functools.partial(policy_objective, settings=LOSS)
        return make_update(self.architecture, policy, objective, OptimizerSettings())._replace(
            encoder=self.encoder
        ), policy

    def their_logits(self, calls, index):
        return self.reference.logits(token_ids(calls, index), [span.image for span in image_spans(calls, index)])

    def their_logprobs(self, calls, index):
        sampled = list(calls[index].tokens.sampled)
        logits = self.their_logits(calls, index)[-len(sampled) - 1 : -1, : self.template.vocabulary_size]
        return logits.log_softmax(-1)[range(len(sampled)), sampled]

    async def _play(self, engine):
        async def episode(number, image):
            chat = RecordingChat(engine, self.template, TokenBudget(RolloutSettings(max_new_tokens=5), ROW), number)
            messages = [user("Look at", image, "and say what it shows.")]
            messages += [(await chat.complete(messages)).message, user(self.later, "And now?")]
            await chat.complete(messages)
            return token_episode(chat.calls, float(number == 1))

        return await asyncio.gather(
            *map(episode, range(3), [self.first, self.first, with_one_pixel_changed(self.first)])
        )


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_5",
        pytest.param("idefics3", marks=pytest.mark.ci),
        pytest.param("qwen3_5_moe", marks=pytest.mark.full),
        pytest.param(SMOLVLM, marks=pytest.mark.full),
    ],
)
def seeing(request, tmp_path_factory):
    if request.param == SMOLVLM:
        return Seeing(find_model(SMOLVLM, weights=True), image_size=512)
    if request.param == "qwen3_5":
        return Seeing(request.getfixturevalue("seeing_model"))
    folder = tmp_path_factory.mktemp("seeing")
    return Seeing(write_idefics(folder) if request.param == "idefics3" else write_seeing_qwen(folder, request.param))


def test_the_prompt_has_the_ids_of_transformers_at_any_size(seeing):
    template, reference = load_template(seeing.folder), Reference(seeing.folder)
    for size in [(160, 210), (1, 1), (33, 7), (700, 300)]:
        text, image = {"type": "text", "text": "Hi"}, {"type": "image"}
        for ours, theirs in [(("Hi", picture(*size)), [text, image]), ((picture(*size), "Hi"), [image, text])]:
            expected = reference.ids([{"role": "user", "content": theirs}], [picture(*size)])
            assert template.opening([user(*ours)], ()) == expected


def test_the_logits_are_those_of_transformers(seeing):
    calls, (update, policy) = seeing.episodes[0].calls, seeing.update()
    (path,) = episode_paths(calls, 0, 0, {"main": 1})
    (rows,) = pack([path], [512], 1, row_form(seeing.architecture)).micro_batches
    decoder = load_decoder(seeing.folder, policy.mesh)
    hidden, _ = jax.jit(_hidden_states, static_argnums=2)(decoder, update.place(rows), policy, None)
    ours = policy_logits(hidden[0, : len(path.tokens)], decoder.head, 1.0, len(decoder.head))
    with torch.no_grad():
        error = np.abs(ours - seeing.their_logits(calls, 1)[:-1].numpy()).max()
    print(f"worst error of a logit: {error:.1e}")
    assert error < 1e-3


def test_the_sampler_agrees_with_transformers_and_each_image_is_encoded_once(seeing):
    for calls in (episode.calls for episode in seeing.episodes):
        with torch.no_grad():
            np.testing.assert_allclose(calls[1].tokens.logprobs, seeing.their_logprobs(calls, 1), atol=1e-3)
    assert seeing.encoder.take_count() == 3


@pytest.mark.parametrize("axes", [{}, pytest.param({"fsdp": 2, "sequence": 1, "data": 2}, marks=pytest.mark.full)])
def test_the_tree_gradient_equals_a_flat_pytorch_gradient(seeing, axes):
    update, policy = seeing.update(**axes)
    form = row_form(seeing.architecture)
    batch = grpo_batch(seeing.episodes, LOSS, [ROW], rows_per_batch(policy.mesh), True, form=form)
    assert batch.packed.tree_tokens < batch.packed.flat_tokens
    seeing.reference.model.zero_grad()
    for episode, advantage in zip(seeing.episodes, batch.advantages, strict=True):
        for index, call in enumerate(episode.calls):
            logprobs = seeing.their_logprobs(episode.calls, index)
            correction = (logprobs.detach() - torch.tensor(call.tokens.logprobs)).exp()
            (-advantage * (correction * logprobs).sum() / batch.denominator).backward()
    decoder = load_decoder(seeing.folder, policy.mesh)
    expected = torch_gradients(seeing.reference.language_model, seeing.architecture)
    assert_gradients_match(batch_gradient(update, decoder, batch)[0], expected)
    gap = idle_step(update, decoder, [batch])["logprob_gap_max"]
    print(f"worst gap between sampler and trainer: {gap:.1e}")
    assert gap < 1e-3


def test_one_pixel_ends_all_sharing_in_the_packer_and_in_the_cache(seeing):
    call, other = seeing.episodes[0].calls[0], seeing.episodes[2].calls[0]
    assert call.tokens.context == other.tokens.context
    twin = dataclasses.replace(call, tokens=dataclasses.replace(call.tokens, images=other.tokens.images))
    start, length = call.tokens.images[0].start, len(call.tokens.context)

    def shared(*calls):
        paths = [path for call in calls for path in episode_paths([call], 0, 1, {"main": 1})]
        packed = pack(paths, [ROW], 1)
        return packed.flat_tokens - packed.tree_tokens

    assert shared(call, twin) == start and shared(call, call) > length

    async def computed(engine, call):
        before = engine.computed_tokens
        await engine.generate(SampleRequest(call.tokens.context, 1, frozenset(), 1.0, 0, images=call.tokens.images))
        return engine.computed_tokens - before

    with seeing.engine() as engine:
        fresh, again, changed = (asyncio.run(computed(engine, one)) for one in (call, call, twin))
    assert fresh == length and again <= 32 < length - start <= changed
