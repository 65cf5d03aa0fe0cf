"""A paper-size batch with plausible lengths. They are assumed, not recorded, except where a source is named."""

import numpy as np

from hs_jax.learning.update.paths import Path
from hs_jax.learning.update.rows import blank_targets

ROW_TOKENS = 40_960
HARNESS_TOKENS = 1400, 2600  # The system prompt and tools.
TASK_TOKENS = 130, 1560  # ClawGym's prompts have 511 to 6,262 characters.
MEDIAN_RESPONSE, RESPONSE_LIMIT = 6000, 32_768
TRAINED_SHARE = 0.4  # The rest of a response is what tools return.


def paper_batch(seed, groups=16, group_size=8, median=MEDIAN_RESPONSE):
    """Responses are log-normal, with a spread of 0.6 between tasks and of 0.5 within one."""
    random = np.random.default_rng(seed)

    def text(length):
        return random.integers(150_000, size=int(length), dtype=np.int32)

    harnesses, paths = [text(random.integers(*HARNESS_TOKENS)) for _ in range(18)], []
    for _ in range(groups):
        prompt = np.concatenate([harnesses[random.integers(18)], text(random.integers(*TASK_TOKENS))])
        for length in median * random.lognormal(0, 0.6) * random.lognormal(0, 0.5, group_size):
            tokens = np.concatenate([prompt, text(min(length, RESPONSE_LIMIT))])
            count = max(int(TRAINED_SHARE * (len(tokens) - len(prompt))), 1)
            source = np.arange(len(tokens) - count, len(tokens), dtype=np.int32)
            paths.append(Path(tokens, blank_targets(count)._replace(source=source, weight=np.ones(count, np.float32))))
    return paths
