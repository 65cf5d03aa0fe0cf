"""Steps per hour with and without overlap, when sampling and the update take equally long.

The loop, the sandboxes and the checkpoints are real. The engine and the update are simulated by waits.

    python benchmarks/overlap.py [--seconds=2] [--steps=12] [--json]
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import hs_jax
from hs_jax.jobs.training.learner import Learner
from hs_jax.learning.update.measures import packing_metrics, policy_metrics

EPISODES = 8


class WaitingEngine:
    """Each call takes `seconds`. As many episodes run at once as a step has, so a step's sampling does too."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.version, self.first_call = seconds, 0, 0.0

    async def generate(self, request: hs_jax.SampleRequest) -> hs_jax.Sample:
        self.first_call, version = self.first_call or time.monotonic(), self.version
        await asyncio.sleep(self.seconds)
        return hs_jax.Sample((300 + request.seed % 100, min(request.stop_ids)), (-1.0, -1.0), version)

    def publish(self, weights: object, version: int) -> None:
        self.version, self.last_publish = version, time.monotonic()

    def close(self) -> None:
        pass


def steps_per_hour(staleness: int, seconds: float, steps: int) -> float:
    def update(learner: Learner, step: int, batches: list) -> dict:
        time.sleep(seconds)
        return policy_metrics([], 0) | packing_metrics(batches)

    overrides = {"eval.tasks": "", "tasks.grader": "reply_hash", "rollout.max_turns": 1, "train.steps": steps}
    overrides |= {"train.tasks_per_step": 1, "rollout.group_size": EPISODES, "rollout.concurrency": EPISODES}
    engine = WaitingEngine(seconds)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Learner, "train", update),
        mock.patch("hs_jax.jobs.training.trainer.make_engine", lambda *_, **__: engine),
    ):
        hs_jax.train(hs_jax.load_config("quickstart", overrides | {"train.staleness": staleness}), Path(folder, "run"))
    return 3600 * steps / (engine.last_publish - engine.first_call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    plain, overlapped = (steps_per_hour(staleness, arguments.seconds, arguments.steps) for staleness in (0, 1))
    result = {"steps_per_hour": plain, "steps_per_hour_overlapped": overlapped, "speedup": overlapped / plain}
    print(json.dumps(result) if arguments.json else "\n".join(f"{key}: {value:.4g}" for key, value in result.items()))


if __name__ == "__main__":
    main()
