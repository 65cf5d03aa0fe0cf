import json

import pytest

from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.core.trajectory.store import read_episodes, write_episodes
from hs_jax.core.trajectory.tree import Call, Tokens

REPLY = Message("assistant", "naïve \u2028 \x00", "hm", (ToolCall("c", "fn", {"p1": [1]}, "bash", {"command": [1]}),))
CALLS = (
    Call(
        None,
        "main",
        (Message("user", "go"),),
        Reply(REPLY, True, 1),
        (ToolSpec("fn", "", {}),),
        Tokens((1,), (2,), (-0.1,), 3),
    ),
    Call(0, "summary", (), Reply(REPLY)),
)
EPISODES = [
    Episode(
        task="t",
        harness="h",
        step=1,
        rollout=0,
        seed=2**62,
        status=Status.TURN_LIMIT,
        grade=Grade(0.5, {"a": 1.0}, "out"),
        error="",
        changed_files={"f": "added"},
        seconds=1.5,
        messages=(REPLY,),
        calls=CALLS,
    ),
    Episode(task="t", harness="h", step=1, rollout=1, seed=0, status=Status.SANDBOX_ERROR, error="no"),
]


def test_episodes_come_back_whole(tmp_path):
    write_episodes(tmp_path / "episodes" / "step_000001.jsonl", EPISODES)
    assert list(read_episodes(tmp_path)) == EPISODES


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def failing():
        yield EPISODES[1]
        raise OSError("disk full")

    write_episodes(tmp_path / "a.jsonl", EPISODES)
    with pytest.raises(OSError, match="disk full"):
        write_episodes(tmp_path / "a.jsonl", failing())
    assert list(read_episodes(tmp_path)) == EPISODES


@pytest.mark.parametrize(("row", "message"), [({"format_version": 99}, "Upgrade"), ({}, "no format_version")])
def test_a_foreign_row_is_refused_with_its_line(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(f"\n{json.dumps(row)}\n")
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        list(read_episodes(tmp_path))
