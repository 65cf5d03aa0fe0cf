"""Episodes made of token ids alone, for the learning side."""

from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.messages import Message, Reply
from hs_jax.core.trajectory.tree import Call, Tokens


def token_call(parent, context, sampled, role="main", logprobs=None):
    logprobs = [-1.0] * len(sampled) if logprobs is None else logprobs
    tokens = Tokens(tuple(map(int, context)), tuple(map(int, sampled)), tuple(map(float, logprobs)), 0)
    return Call(parent, role, (), Reply(Message("assistant", "")), tokens=tokens)


def token_episode(calls, reward, task="task", harness="S0T0O0C0W0"):
    if reward is None:
        return Episode(
            task=task, harness=harness, step=1, rollout=0, seed=0, status=Status.SANDBOX_ERROR, calls=tuple(calls)
        )
    return Episode(
        task=task,
        harness=harness,
        step=1,
        rollout=0,
        seed=0,
        status=Status.COMPLETED,
        grade=Grade(reward),
        calls=tuple(calls),
    )
