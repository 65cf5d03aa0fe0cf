"""How long a report on a large evaluation takes to write, and to open in headless Chromium.

The episodes are made up, with random text in their tool results, which compresses worse than real text does.

    python -m benchmarks.report [--episodes=40000] [--turns=6] [--json]
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hs_jax.core.design.sets import parse_set
from hs_jax.core.trajectory.episode import Episode
from tests.support.browser import chromium
from tests.support.workdirs import episode, write_evaluation

HARNESSES = parse_set("train18,heldout18,claude-code,codex,opencode,pi")
RUNS = 2


def made_up(count: int, turns: int) -> Iterator[Episode]:
    dice = random.Random(0)
    for number in range(count):
        task, cell = divmod(number, RUNS * len(HARNESSES))
        harness = HARNESSES[cell // RUNS]
        reward = float(dice.random() < 0.6 - 0.2 * ("T2" in harness))
        outputs = [dice.randbytes(300).hex(" ", 3) for _ in range(turns - 1)]
        yield episode(f"suite{task % 3}/{task}", harness, reward, cell % RUNS, outputs=outputs)


def seconds_to_open(page_file: Path) -> float:
    """Until the first episode's transcript shows, in a browser that has just started."""
    with chromium() as browser:
        page, start = browser.new_page(), time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector(".message")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=40_000)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = write_evaluation(Path(folder), made_up(arguments.episodes, arguments.turns), parse_set("train18"))
        command = [sys.executable, "-c", "from hs_jax.cli.main import main; exit(main())", "report", folder]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        figures = {
            "write_seconds": time.perf_counter() - start,
            "write_peak_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3,
            "episodes_mb": (run / "episodes" / "episodes.jsonl").stat().st_size / 1e6,
            "page_mb": (run / "report.html").stat().st_size / 1e6,
            "open_seconds": statistics.median(seconds_to_open(run / "report.html") for _ in range(3)),
        }
    print(json.dumps(figures) if arguments.json else "\n".join(f"{key:14}{x:8.2f}" for key, x in figures.items()))


if __name__ == "__main__":
    main()
