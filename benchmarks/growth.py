"""How time and memory grow at ten times the size. Also packing at the paper's size, and the command's start.

python -m benchmarks.growth [--json]
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import hs_jax
from hs_jax.acting.rollout.episode import run_episode
from hs_jax.core.files.models import NANO
from hs_jax.core.settings import Settings
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.update.packing import bucket_sizes, pack
from hs_jax.learning.update.paths import Path as TokenPath
from hs_jax.learning.update.rows import blank_targets, row_form
from tests.support.lengths import ROW_TOKENS, paper_batch
from tests.support.models import write_model, write_qwen3_5
from tests.support.scripted import END, ScriptedEngine, bash, episode_spec
from tests.support.tasks import write_task


class Cost(NamedTuple):
    work: float
    seconds: float
    memory: float


class InstantEngine:
    def __init__(self, model: Path, reply: str = END) -> None:
        self._ids = tuple(ScriptedEngine(model, []).encode(reply))

    async def generate(self, request: hs_jax.SampleRequest) -> hs_jax.Sample:
        return hs_jax.Sample(self._ids, (-1.0,) * len(self._ids), 0)

    def publish(self, weights: object, version: int) -> None:
        pass

    def close(self) -> None:
        pass


def turns(scale: int, folder: Path) -> Cost:
    """One episode of 20 turns, each a command in the sandbox."""
    model, count = write_model(folder / "model", max_position_embeddings=10**6), 20 * scale
    limits = {"rollout.max_turns": count, "rollout.max_response_tokens": 10**6}
    spec = episode_spec(model, write_task(folder / "suite" / "task"), overrides=limits)
    engine = InstantEngine(model, bash("seq 50") + END)

    def run() -> None:
        assert len(asyncio.run(run_episode(spec, engine)).calls) == count

    return _on_the_host(count, run)


def tasks(scale: int, folder: Path) -> Cost:
    """A whole evaluation of 20 tasks, with its report."""
    changes = {"eval.tasks": "builtin:train:copy", "eval.limit": 20 * scale, "harnesses.heldout": "base"}
    config = hs_jax.load_config("quickstart", changes | {"engine.plugin": f"{__file__}:InstantEngine"})

    def run() -> None:
        assert hs_jax.evaluate(config, tempfile.mkdtemp(dir=folder))["statuses"] == {"completed": 20 * scale}

    return _on_the_host(20 * scale, run)


def episodes(scale: int, folder: Path) -> Cost:
    """Packing 128 episodes for 16 devices."""
    paths = paper_batch(0, groups=16 * scale)
    return _on_the_host(sum(len(path.tokens) for path in paths), lambda: pack(paths, bucket_sizes(ROW_TOKENS), 16))


def recurrent_context(scale: int, folder: Path) -> Cost:
    return context(scale, folder, write_qwen3_5(folder, hidden_size=128, linear_key_head_dim=32))


def context(scale: int, folder: Path, model: Path = NANO) -> Cost:
    """A gradient over one sequence of 1,024 tokens. The work is its arithmetic, with attention's square."""
    a, settings, length = read_architecture(model), Settings(), 1024 * scale
    mesh, targets = make_mesh(settings.mesh, a, jax.devices()[:1]), blank_targets(length)
    path = TokenPath(np.zeros(length, np.int32), targets._replace(weight=np.ones(length, "f")))
    (rows,) = pack([path], [length], 1, row_form(a)).micro_batches
    params, update = load_decoder(model, mesh), make_updates(settings, a, mesh, PORTABLE, a.vocabulary, False)["policy"]
    program = update.accumulate.lower(params.trained_weights(), params, rows, np.float32(1)).compile()

    def run() -> None:
        jax.block_until_ready(
            program(jax.tree.map(np.zeros_like, params.trained_weights()), params, rows, np.float32(1))
        )

    products = sum(weight.size for weight in params.named_weights().values())
    products += len(a.attention_layers) * length * a.heads * a.head_width
    return Cost(length * products, _best_seconds(run), program.memory_analysis().temp_size_in_bytes)


def packing() -> dict[str, Any]:
    """The mean share of padding over 12 batches, by the number of rows in a micro-batch, and the slowest packing."""
    batches, buckets, padding = [paper_batch(seed) for seed in range(12)], bucket_sizes(ROW_TOKENS), {}
    for rows in (1, 4, 16, 32):
        packed = [pack(paths, buckets, rows) for paths in batches]
        slots = sum(micro_batch.token.size for batch in packed for micro_batch in batch.micro_batches)
        padding[rows] = 1 - sum(batch.tree_tokens for batch in packed) / slots
    longest = paper_batch(0, median=10**9)  # Every response at its limit.
    return {
        "padding": padding,
        "seconds": max(_best_seconds(lambda p=p: pack(p, buckets, 16)) for p in (batches[0], longest)),
    }


def _on_the_host(work: float, run: Callable[[], Any]) -> Cost:
    seconds = _best_seconds(run)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Cost(work, seconds, peak)


def _best_seconds(run: Callable[[], Any]) -> float:
    return min(timeit.repeat(run, number=1, repeat=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    as_json, results = parser.parse_args().json, {}
    for case in (turns, tasks, episodes, context, recurrent_context):
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            small, large = case(1, Path(one)), case(10, Path(other))
        results[case.__name__] = {name: round(b / a, 1) for name, a, b in zip(Cost._fields, small, large, strict=True)}
    command = [Path(sys.executable).with_name("hs-jax"), "--help"]
    results["packing"] = packing()
    results["help_seconds"] = statistics.median(timeit.repeat(lambda: subprocess.check_output(command), number=1))
    print(json.dumps(results) if as_json else "\n".join(f"{key}: {value}" for key, value in results.items()))


if __name__ == "__main__":
    main()
