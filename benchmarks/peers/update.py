"""One GRPO gradient over a group of rollouts: tree rows here, and one merged row for each rollout in transformers."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from peers.duel import Setup, notes, torch_device
from peers.rates import Work, forward_flops

CLIP_LOW, CLIP_HIGH, CAP = 0.2, 0.28, 2.0
_COMPARED = 4096  # Entries of each tensor's gradient.

Samples = Mapping[str, np.ndarray]


class Shape(NamedTuple):
    shared: int
    own: int
    row_tokens: int  # train.row_tokens
    rollouts: int = 8
    recomputes: bool = False  # Both sides keep only the inputs of the layers for the backward pass.

    def shrunk(self, setup: Setup) -> "Shape":
        return Shape(*(length // setup.shrink for length in self[:3]), *self[3:])


def make_group(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Each rollout's ids, and its advantage. Its own tokens are trained, except one with nothing before it."""
    random = np.random.default_rng(0)
    ids = random.integers(shape.rollouts, 1000, (shape.rollouts, shape.shared + shape.own))
    ids[:, : shape.shared], ids[:, shape.shared] = ids[0, : shape.shared], range(shape.rollouts)
    rewards = random.random(shape.rollouts)
    return ids, ((rewards - rewards.mean()) / rewards.std()).astype(np.float32)


def ours(shape: Shape, setup: Setup) -> Iterator[Samples | None]:
    import jax

    from hs_jax.core.settings import ModelSettings, Settings
    from hs_jax.jobs.training.memory import free_device_bytes
    from hs_jax.jobs.training.updates import make_updates
    from hs_jax.learning.kernels.choice import PORTABLE, checked_kernels, fused_kernels
    from hs_jax.learning.model.architecture import read_architecture
    from hs_jax.learning.model.decoder import compute_dtype
    from hs_jax.learning.model.huggingface import load_decoder
    from hs_jax.learning.model.sharding import make_mesh
    from hs_jax.learning.model.weights import weight_table
    from hs_jax.learning.update.batch import token_mean_batch
    from hs_jax.learning.update.packing import bucket_sizes
    from hs_jax.learning.update.paths import Path
    from hs_jax.learning.update.rows import blank_targets, row_form
    from hs_jax.learning.update.step import batch_gradient

    shape, architecture = shape.shrunk(setup), read_architecture(setup.model)
    settings = Settings(model=ModelSettings(dtype=setup.dtype, remat="always" if shape.recomputes else "layers"))
    mesh, dtype = make_mesh(settings.mesh, architecture, jax.devices()[:1]), compute_dtype(setup.dtype)
    kernels, notes["warnings"] = checked_kernels(fused_kernels(setup.platform, dtype), architecture, dtype)
    notes["fused_attention"] = kernels.attention is not PORTABLE.attention
    updates = make_updates(settings, architecture, mesh, kernels, architecture.vocabulary, False, free_device_bytes())
    params, (ids, advantages) = load_decoder(setup.model, mesh), make_group(shape)

    def gradient() -> Any:
        first = max(shape.shared, 1)
        count = ids.shape[1] - first
        targets = blank_targets(count)._replace(
            source=np.arange(first - 1, first - 1 + count, dtype=np.int32),
            weight=np.ones(count, np.float32),
            rollout_logprob=np.full(count, -np.log(architecture.vocabulary), np.float32),
        )
        paths = [
            Path(row[:-1], targets._replace(token=row[first:], advantage=np.full(count, advantage)))
            for row, advantage in zip(ids.astype(np.int32), advantages, strict=True)
        ]
        batch = token_mean_batch(paths, bucket_sizes(shape.row_tokens), rows_per_batch=1, form=row_form(architecture))
        return jax.block_until_ready(batch_gradient(updates["policy"], params, batch)[0])

    table = weight_table(architecture)
    yield {
        table[name].hugging_face_name.format(*(table[name].layers[at] for at in index)): _sample(
            np.asarray(stack)[index]
        )
        for name, stack in gradient().items()
        for index in np.ndindex(stack.shape[: table[name].stacked])
    }
    while True:
        gradient()
        yield None


def pytorch(shape: Shape, setup: Setup) -> Iterator[Samples | None]:
    """SDPA, logits for trained tokens only, and no separate pass for the old policy."""
    import torch
    import transformers

    shape, device = shape.shrunk(setup), torch_device(setup.platform)
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32).to(device)
    ids, advantages = (torch.tensor(array, device=device) for array in make_group(shape))
    count = ids.shape[1] - max(shape.shared, 1)
    rows = 1 if device == "cpu" else shape.rollouts  # On a CPU one at a time is the fastest, and the smallest.
    if shape.recomputes:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})

    def gradient() -> None:
        model.zero_grad()
        for batch, advantage in zip(ids.split(rows), advantages[:, None].split(rows), strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=setup.dtype == "bfloat16"):
                logits = model(batch[:, :-1], logits_to_keep=count, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, batch[:, -count:, None])[..., 0]
            ratio = (logprobs - logprobs.detach()).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH) * advantage)
            correction = (logprobs.detach() + np.log(model.config.vocab_size)).exp().clamp(max=CAP)
            (-(correction * gain).sum() / (shape.rollouts * count)).backward()
        if device == "cuda":
            torch.cuda.synchronize()

    while True:  # As many rows at a time as the GPU holds.
        try:
            gradient()
            break
        except torch.OutOfMemoryError:
            if not (rows := rows // 2):
                raise
        model.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    notes["rows_at_a_time"] = rows
    yield {name: _sample(weight.grad.cpu().numpy()) for name, weight in model.named_parameters()}
    while True:
        gradient()
        yield None


def difference(ours: Samples, theirs: Samples, setup: Setup) -> float:
    """The worst relative error of any tensor's gradient."""
    errors = [np.linalg.norm(ours[name] - grad) / np.linalg.norm(grad) for name, grad in theirs.items()]
    print(f"The gradients differ most in {list(theirs)[np.argmax(errors)]}.", file=sys.stderr)
    return float(np.max(errors))


def work(shape: Shape, setup: Setup) -> Work:
    """The tokens of all rollouts, forward and backward."""
    ids, _ = make_group(shape := shape.shrunk(setup))
    return Work(ids.size, 3 * forward_flops(setup.model, ids.tolist(), shape.rollouts * shape.own))


def _sample(tensor: np.ndarray) -> np.ndarray:
    return tensor.ravel()[np.random.default_rng(0).integers(tensor.size, size=_COMPARED)]
