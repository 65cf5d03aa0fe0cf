import functools
import json

import numpy as np
import pytest
import torch
import transformers

import hs_jax
from hs_jax.core.settings import SftSettings
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.jobs.training.examples import read_examples
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, torch_model, write_model
from tests.support.runs import metrics, trained_weights

CHATS = [
    [{"role": "user", "content": "Name the harbour tool."}, {"role": "assistant", "content": reply}]
    for reply in ("The bench.", "The task is on the bench tonight, with a short summary.", "No.")
]


@pytest.fixture
def sft(train, tmp_path):
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))

    def run(name, changes=None):
        data = {"sft.data": str(tmp_path / "chats.jsonl"), "sft.batch_size": 3}
        return train(tmp_path / name, data | (changes or {}), command=hs_jax.sft)

    return run


def test_loss_and_gradient_are_those_of_pytorch_step_after_step(sft, tiny_model):
    """At a sampling temperature of 0.8, which SFT must not use."""
    rows = metrics(sft("run", {"train.steps": 3}))
    model, tokenizer = torch_model(tiny_model), transformers.AutoTokenizer.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98), weight_decay=0.01)
    render = functools.partial(tokenizer.apply_chat_template, return_dict=False)
    for row in rows:
        losses = []
        for chat in CHATS:
            ids, start = torch.tensor(render(chat)[:-1]), len(render(chat[:1], add_generation_prompt=True))
            logits = model(ids[None]).logits[0, start - 1 : -1, :VALID_IDS]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
        optimizer.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert (row["loss"], row["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert (row["logprob_gap_max"], row["logprob_gap_tokens"]) == (None, 0)


@pytest.mark.ci
def test_a_resumed_run_equals_an_unbroken_one_and_refuses_other_data(sft, tmp_path):
    whole = sft("whole", {"sft.batch_size": 2, "sft.epochs": 2})
    sft("broken", {"sft.batch_size": 2, "train.steps": 1})
    broken = sft("broken", {"sft.batch_size": 2, "sft.epochs": 2})
    assert len(metrics(broken)) == 3
    np.testing.assert_array_equal(trained_weights(broken), trained_weights(whole))
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHATS[0]}))
    with pytest.raises(hs_jax.UserError, match=r"sft\.data"):
        sft("broken", {"sft.batch_size": 2, "train.steps": 9})


@pytest.mark.ci
def test_grpo_goes_on_from_an_sft_workdir_and_its_episodes_feed_sft(sft, train, tmp_path):
    first = sft("first", {"train.steps": 1})
    with pytest.raises(hs_jax.UserError, match="belongs to `hs-jax sft`"):
        train(first)
    second = train(tmp_path / "second", {"model.path": str(first), "train.steps": 1, "optimizer.learning_rate": 1e-9})
    np.testing.assert_allclose(trained_weights(second), trained_weights(first), atol=1e-7)
    third = sft("third", {"sft.data": str(second), "sft.min_reward": 0, "train.steps": 1})
    assert metrics(third)[0]["gradient_norm"] > 0


def test_a_long_example_is_cut_with_a_warning(sft, capsys):
    limits = {"rollout.max_prompt_tokens": 20, "rollout.max_response_tokens": 4, "train.steps": 1}
    (row,) = metrics(sft("run", limits))
    assert row["tokens_cut"] > 0 < row["tokens_trained"]
    assert "cut after 24 tokens" in capsys.readouterr().err


def test_what_is_not_trained_as_written_is_counted_and_said_once(sft, tmp_path, capsys):
    chats = [CHATS[0], [CHATS[1][0], CHATS[1][1] | {"reasoning_content": "Hm."}], CHATS[2]]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat, "id": 1}) + "\n" for chat in chats))
    assert [row["examples_altered"] for row in metrics(sft("run", {"train.steps": 2}))] == [1, 1]
    said = capsys.readouterr().err
    assert said.count("A thought is left out") == said.count("chats.jsonl, line 2") == said.count("not used: id") == 1


@pytest.mark.ci
def test_an_export_prompts_as_its_run_did(sft, tmp_path):
    model = write_model(tmp_path / "model", chat_template="qwen3")
    hs_jax.export(sft("run", {"model.path": str(model), "model.thinking": False, "train.steps": 1}), tmp_path / "out")
    render = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template
    assert render(CHATS[0][:1], add_generation_prompt=True, tokenize=False).endswith("</think>\n\n")


def test_a_chat_may_open_with_a_reply_and_one_too_long_gives_way(sft, tmp_path):
    chats = [[CHATS[2][1], *CHATS[0]], [{"role": "user", "content": "7 " * 9000}, CHATS[2][1]]]
    (tmp_path / "chats.jsonl").write_text(json.dumps([{"messages": chat} for chat in chats]))
    first, second = metrics(sft("run", {"sft.batch_size": 1}))
    assert first["tokens_trained"] == second["tokens_trained"] > 0


@pytest.mark.ci
def test_training_under_a_held_out_harness_is_remembered_by_later_runs(sft, train, tmp_path, capsys):
    first = train(tmp_path / "first", {"harnesses.train": "S0T0O0C1W2", "train.steps": 1})
    capsys.readouterr()
    sft("second", {"model.path": str(first), "train.steps": 1})
    assert "1 of the 18 held-out harnesses are also trained on" in capsys.readouterr().err


def test_episodes_and_chats_are_filtered_by_reward(tmp_path):
    write_episodes(tmp_path / "a.jsonl", [token_episode([token_call(None, [1], [2])], r) for r in (1, 0.5, 0.4, None)])
    rows = [{"messages": CHATS[0], **reward} for reward in ({}, {"reward": 0}, {"reward": 1})]
    (tmp_path / "b.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-16")
    (tmp_path / "tools.json").write_text('[{"type": "function", "function": {"name": "look"}}]')
    examples = read_examples(SftSettings(data=str(tmp_path), tools=str(tmp_path / "tools.json")))
    assert ([len(chat.tools) for chat in examples.items[2:]], len(examples.items), examples.left_out) == ([1, 1], 4, 3)
    with pytest.raises(hs_jax.UserError, match=r"all 4 have no reward or one below sft\.min_reward=2"):
        read_examples(SftSettings(data=str(tmp_path / "a.jsonl"), min_reward=2))
