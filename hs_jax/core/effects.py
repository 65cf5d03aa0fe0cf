"""What a config key affects. `settings.py` marks each key and section with these, and all rules read the marks.

A key without a mark changes what every command computes, so no resume may change it.
"""

import enum


class Effect(enum.Flag):
    # It changes how fast a run goes, how long, or where its inputs lie. The inputs are compared by fingerprint.
    FREE_ON_RESUME = enum.auto()
    # It changes what is learnt, but checkpoints stay valid. A resume may change it when asked to, and records that.
    STEERABLE = enum.auto()
    # Free in a single run, but a study's seeds and arms would no longer compare.
    FIXED_IN_STUDY = enum.auto()
    # `eval` and `serve` take no notice of it.
    TRAINING = enum.auto()
    # SFT refuses any value but the default.
    RL = enum.auto()
    # It decides how episodes run, so a model is evaluated with the value that it was trained with,
    EPISODES = enum.auto()
    # unless it names machines, which may be gone,
    CLUSTER = enum.auto()
    # or gives the model the network or this machine's files: the workdir may be somebody else's.
    ACCESS = enum.auto()
