"""Six-turn episodes in groups of 8. The model writes the replies; their lengths and the tools' output are scripted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from peers.duel import Setup, in_a_process, notes, torch_device
from peers.rates import Work, forward_flops

GROUPS, GROUP_SIZE, TURNS = 4, 8, 6
HARNESS_TOKENS, TASK_TOKENS, REPLY_TOKENS, OBSERVATION_TOKENS = 384, (64, 192), (8, 40), (16, 80)
LONGEST = 1280
_CHECKED = slice(None, None, 9)  # One episode of each group.


class Turn(NamedTuple):
    context: list[int]  # The prompt, or what a tool returned.
    reply_tokens: int


class Record(NamedTuple):
    tokens: list[int]
    logprobs: dict[int, float]  # By the position of each sampled token.


# From a prompt, a length and a seed, to ids and their log-probabilities.
Generate = Callable[[list[int], int, int], Awaitable[tuple[Sequence[int], Sequence[float]]]]


def make_scripts(setup: Setup, round_number: int) -> list[list[Turn]]:
    """Every round has the same lengths and other tokens, so that no cache carries over."""
    lengths, ids = np.random.default_rng(0), np.random.default_rng([1, round_number])

    def length(bounds: tuple[int, int]) -> int:
        return max(int(lengths.integers(*bounds, endpoint=True)) // setup.shrink, 1)

    def text(count: int) -> list[int]:
        return ids.integers(10, 1000, count).tolist()

    harness = text(HARNESS_TOKENS // setup.shrink)
    prompts = [harness + text(length(TASK_TOKENS)) for _ in range(GROUPS)]
    return [
        [Turn(text(length(OBSERVATION_TOKENS)) if turn else prompt, length(REPLY_TOKENS)) for turn in range(TURNS)]
        for prompt in prompts
        for _ in range(GROUP_SIZE)
    ]


async def play(scripts: Sequence[Sequence[Turn]], generate: Generate) -> list[Record]:
    """Each episode goes at its own pace, as it does against a server."""

    async def episode(number: int, script: Sequence[Turn]) -> Record:
        tokens, logprobs = [], {}
        for turn in script:
            tokens += turn.context
            ids, values = await generate(tokens, turn.reply_tokens, number)
            logprobs |= dict(enumerate(values, start=len(tokens)))
            tokens += ids
        return Record(tokens, logprobs)

    return await asyncio.gather(*(episode(*numbered) for numbered in enumerate(scripts)))


def ours(setup: Setup) -> Iterator[list[Record]]:
    import contextlib
    import itertools

    import jax

    from hs_jax.core.protocols import SampleRequest
    from hs_jax.core.settings import EngineSettings, MeshSettings
    from hs_jax.learning.model.architecture import read_architecture
    from hs_jax.learning.model.decoder import compute_dtype
    from hs_jax.learning.model.huggingface import load_decoder
    from hs_jax.learning.model.sharding import make_mesh
    from hs_jax.learning.sampler.engine import JaxEngine

    architecture, dtype = read_architecture(setup.model), compute_dtype(setup.dtype)
    settings = EngineSettings(max_batch=GROUPS * GROUP_SIZE, cache_gb=0.5 if setup.platform == "cpu" else 16)
    engine = JaxEngine(
        architecture, settings, dtype=dtype, valid_ids=architecture.vocabulary, max_tokens=LONGEST, compile_ahead=True
    )

    async def generate(prompt: list[int], count: int, seed: int) -> tuple[Sequence[int], Sequence[float]]:
        sample = await engine.generate(SampleRequest(tuple(prompt), count, frozenset(), 1.0, seed))
        return sample.ids, sample.logprobs

    with contextlib.closing(engine):
        mesh = make_mesh(MeshSettings(), architecture, jax.devices()[:1])
        engine.publish(load_decoder(setup.model, mesh, dtype), 0)
        for round_number in itertools.count():
            records = asyncio.run(play(make_scripts(setup, round_number), generate))
            notes.update(fill=engine.fill(), warnings=engine.warnings)
            yield records


def pytorch(setup: Setup) -> Iterator[list[Record]]:
    """One batch that keeps its KV cache from turn to turn, with the padding masked. Only round 0 keeps logits."""
    import itertools

    import torch
    import transformers

    device = torch_device(setup.platform)
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype).to(device)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": [], "pad_token_id": 0}

    def padded(rows: Sequence[Sequence[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(r) for r in rows], True, padding_side="left").to(device)

    for round_number in itertools.count():
        scripts = make_scripts(setup, round_number)
        records = [Record([], {}) for _ in scripts]
        ids = mask = torch.zeros((len(scripts), 0), dtype=torch.long, device=device)
        cache, last = None, [[] for _ in scripts]
        for turns in zip(*scripts, strict=True):
            added = [before + turn.context for before, turn in zip(last, turns, strict=True)]
            ids, mask = torch.cat([ids, padded(added)], 1), torch.cat([mask, padded([[1] * len(a) for a in added])], 1)
            lengths = [turn.reply_tokens for turn in turns]
            out = model.generate(
                ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=max(lengths),
                return_dict_in_generate=True,
                output_logits=round_number == 0,
                **sampling,
            )
            replies = [
                row[:length] for row, length in zip(out.sequences[:, ids.shape[1] :].tolist(), lengths, strict=True)
            ]
            for row, (record, turn, reply) in enumerate(zip(records, turns, replies, strict=True)):
                record.tokens.extend(turn.context)
                for place, (token, logits) in enumerate(zip(reply, out.logits or (), strict=False), len(record.tokens)):
                    record.logprobs[place] = logits[row].log_softmax(-1)[token].item()
                record.tokens.extend(reply)
            # A reply's last token may not be in the cache, so it opens the next input. What follows it is masked.
            kept = torch.arange(1, max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
            ids, mask = out.sequences[:, :-1], torch.cat([mask, kept.long()], 1)
            cache, last = out.past_key_values, [reply[-1:] for reply in replies]
        yield records


def difference(ours: Sequence[Record], theirs: Sequence[Record], setup: Setup) -> float:
    """Each side draws its own samples, so both are held against a plain forward pass over what they recorded."""
    if [(len(r.tokens), list(r.logprobs)) for r in ours] != [(len(r.tokens), list(r.logprobs)) for r in theirs]:
        return np.inf
    return in_a_process(_worst_logprob_error, [*ours[_CHECKED], *theirs[_CHECKED]], setup)


def work(setup: Setup) -> Work:
    """The sampled tokens."""

    async def stand_in(prompt: list[int], count: int, episode: int) -> tuple[Sequence[int], Sequence[float]]:
        return [episode] * count, [0.0] * count

    records = asyncio.run(play(make_scripts(setup, 0), stand_in))
    sampled = sum(len(record.logprobs) for record in records)
    return Work(sampled, forward_flops(setup.model, [record.tokens for record in records], sampled))


def _worst_logprob_error(records: Sequence[Record], setup: Setup) -> float:
    import torch
    import transformers

    device, errors = "cuda" if torch.cuda.is_available() and setup.platform == "gpu" else "cpu", []
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32).to(device)
    for tokens, logprobs in records:
        with torch.no_grad():
            expected = model(torch.tensor([tokens], device=device)).logits[0].log_softmax(-1)
        errors += [abs(expected[place - 1, tokens[place]].item() - value) for place, value in logprobs.items()]
    return float(np.max(errors))
