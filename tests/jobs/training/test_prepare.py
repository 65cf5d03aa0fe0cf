import pytest

from hs_jax.jobs.training.prepare import plan_rl, plan_sft
from tests.support.scripted import settings_with

NANO = {"model.path": "nano"}


@pytest.mark.parametrize(
    ("changes", "is_told"),
    [
        ({}, False),
        ({"train.steps": 16}, True),
        ({"train.steps": 16, "optimizer.learning_rate": 2e-5}, False),
        ({"train.steps": 16, "train.minibatches": 4, "train.epochs": 2}, False),
    ],
)
def test_a_short_run_at_the_default_rate_is_pointed_to_a_higher_one(changes, is_told, bubblewrap, capsys):
    plan_rl(settings_with(NANO | {"tasks.train": "builtin:train:copy:size=16"} | changes))
    assert ("a higher rate" in capsys.readouterr().err) == is_told


def test_the_length_of_an_sft_run_may_come_from_its_epochs(tmp_path, capsys):
    chats = tmp_path / "chats.jsonl"
    chats.write_text('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}')
    plan_sft(settings_with(NANO | {"sft.data": str(chats), "sft.epochs": 3.0, "sft.batch_size": 1}))
    assert "This run has 3, and may gain" in capsys.readouterr().err
