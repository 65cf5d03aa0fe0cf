"""A short SFT of SmolLM2-135M-Instruct on a CPU, which `smollm2_grpo` goes on from. Its data is recorded by

python -m hs_jax.nano.demonstrate runs/smollm2/demonstrations --count=96 --level=easy --harnesses=S0T0O0C0W0,S0T0O1C0W0
"""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.sft.data = "runs/smollm2/demonstrations"
    config.sft.batch_size = 4
    config.train.steps = 24
    config.train.row_tokens = 2048
    config.optimizer.learning_rate = 2e-4
    config.optimizer.warmup_steps = 2
    config.checkpoint.keep = 1

    # These harnesses share their system prompt and tools, which a CPU can then compute once a step.
    config.harnesses.wording = "terse"
    config.harnesses.train = "S0T0O0C0W0,S0T0O1C0W0"
    config.harnesses.heldout = "S0T0O2C0W0"
    config.eval.tasks = "builtin:test:copy:lookup:edit:recover:easy"
    config.rollout.max_turns = 4
    config.rollout.max_new_tokens = 64
    config.rollout.max_prompt_tokens = 1024
    config.rollout.max_response_tokens = 768
    config.rollout.temperature = 0.7
    return config
