"""Calls a PinchBench task's `grade`, and prints the numbers that it returns. Its input is JSON."""

import json
import os
import sys
from typing import Any

if __name__ == "__main__":
    code, transcript, workspace = json.load(sys.stdin)
    verdict = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the checker prints, or the agent's code that it runs, is no part of the verdict.
    names: dict[str, Any] = {}
    exec(code, names)
    scores = names["grade"](transcript, workspace)
    named = scores.items() if isinstance(scores, dict) else ()
    with verdict:
        json.dump({str(name): float(score) for name, score in named if isinstance(score, int | float)}, verdict)
