import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hs_jax.cli.main import main
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.store import read_episodes, write_episodes
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.jobs.training.prepare import plan_sft
from hs_jax.jobs.training.supervised import SftStream
from hs_jax.jobs.viewing.screen import Mark, as_tokens
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.ppo import ppo_batches
from hs_jax.learning.update.rows import PLAIN
from hs_jax.workdir.layout import Change
from hs_jax.workdir.writer import Workdir
from tests.support.episodes import token_call, token_episode
from tests.support.offline import run_offline
from tests.support.runs import flags
from tests.support.scripted import settings_with
from tests.support.workdirs import episode, write_config, write_evaluation, write_results, write_rows

BASE, OTHER = "S0T0O0C0W0", "S0T1O0C0W0"
RELEASED = Path(__file__).parents[2] / "release" / "stored_v1"


@pytest.fixture
def episodes(capsys):
    def printed(*words, status=0):
        assert main(["episodes", *map(str, words)]) == status
        return capsys.readouterr().err if status else capsys.readouterr().out

    return printed


def ids_in(listing):
    return [line.split()[0] for line in listing.splitlines()[1:]]


def marked(text):
    return re.findall("⟦(.*?)⟧", text.partition("All else is context.")[2], re.DOTALL)


def in_the_loss(batch, index):
    """The ids that the packed rows give a weight, in the order in which they were sampled."""
    columns = ((t.episode, t.offset, t.token, t.weight) for t in (rows.targets for rows in batch.packed.micro_batches))
    targets = (target for four in columns for target in zip(*(column.ravel() for column in four), strict=True))
    return [token for _, token in sorted({(at, int(token)) for own, at, token, w in targets if own == index and w})]


@pytest.fixture
def training(tmp_path, tiny_model):
    def write(batch, changes=None, rows=({"step": 1},)):
        run = write_config(tmp_path / "run", "train", changes)
        shutil.copytree(tiny_model, run / "model", dirs_exist_ok=True)
        write_episodes(Workdir(run).episodes_of(1), batch)
        write_rows(run / "metrics.jsonl", *rows)
        return run

    return write


@pytest.fixture
def tree(template):
    """A retry that was dropped, a sub-agent, a summary, and a new context after it."""
    parts = [
        (None, "Do it.", "first", "main"),
        (0, "seen", "tried", "main"),
        (0, "seen", "kept", "main"),
        (None, "Help.", "helped", "subagent"),
        (2, "Sum up.", "summed", "summary"),
        (None, "Go on.", "last", "main"),
    ]
    calls = [token_call(at, *map(template.text.encode, (asked, said)), role) for at, asked, said, role in parts]
    calls[1] = dataclasses.replace(calls[1], dead=True)
    return calls


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss.summary_weight": 0.5, "loss.dead_weight": 1},
        {"loss.subagent_weight": 2, "loss.kl": 0.1},
        {"loss.algorithm": "ppo"},
    ],
)
def test_the_marks_are_the_packers_loss_mask(episodes, training, tree, template, changes):
    rewards = {"mixed": [1, 0, None, 0.5], "flat": [0.3, 0.1 + 0.2], "alone": [1, None]}
    batch = [token_episode(tree, reward, task) for task, own in rewards.items() for reward in own]
    batch.append(dataclasses.replace(token_episode(tree, 0.5, "mixed"), dropped=True))
    run, settings = training(batch, changes), settings_with(changes)
    if settings.loss.algorithm == "ppo":
        critic = lambda batches: [0 * rows.targets.weight for rows in batches]  # noqa: E731
        (packed,) = ppo_batches([batch], critic, settings.loss, settings.ppo, [1024], 1)
    else:
        packed = grpo_batch(batch, settings.loss, [1024], 1, skip_flat_groups=True)
    shown = ["".join(marked(episodes(run, f"--show=1:{line}"))) for line in range(1, len(batch) + 1)]
    assert shown == [template.decode(in_the_loss(packed, index)) for index in range(len(batch))]
    assert "kept" in shown[0] and not shown[2]


def test_branches_roles_and_the_signal_are_said(episodes, training, tree):
    batch = [token_episode(tree, reward, task) for task, reward in zip("aaabb", (1, 0, 0.5, 1, 1), strict=True)]
    run = training(batch, {"loss.summary_weight": 0.5})
    first = episodes(run, "--show")
    assert "above its group's mean of 0.5" in first
    assert re.search(r"call 2, dead, .*loss.dead_weight is 0 ═══\nseen⟪tried⟫", first)
    assert re.search(r"call 3, branching off after call 1, .*\nseen⟦kept⟧", first)
    assert re.search(r"call 5, branching off after call 3, summary, .*weight 0.5", first)
    assert re.search(r"call 6, in a new context, .*\nGo on.⟦last⟧", first)
    assert "below its group's mean" in episodes(run, "--show", "--reward=0")
    assert "its advantage is 0" in episodes(run, "--show=1:3")
    assert "no: its whole group scored the same" in episodes(run, "--show", "--task=b")


@pytest.mark.parametrize(
    ("changes", "rows", "said", "is_marked"),
    [
        ({}, [], "its step has not finished", False),
        ({}, [{"step": 1, "update_skipped": True}], "update was skipped", False),
        ({"train.epochs": 2}, [{"step": 1, "update_skipped": True}], "of its step's 2 updates were skipped", True),
        ({"loss.algorithm": "ppo", "ppo.critic_warmup_steps": 1}, [{"step": 1}], "only the critic", False),
    ],
)
def test_a_step_that_trained_nothing_has_no_marks(episodes, training, tree, changes, rows, said, is_marked):
    shown = episodes(training([token_episode(tree, 1), token_episode(tree, 0)], changes, rows), "--show")
    assert (said in shown, bool(marked(shown))) == (True, is_marked)


@pytest.mark.parametrize(("changed_after", "is_marked"), [(0, True), (1, False)])
def test_the_marks_follow_the_settings_of_their_step(episodes, training, tree, changed_after, is_marked):
    run = Workdir(training([token_episode(tree, 1), token_episode(tree, 0)], {"loss.summary_weight": 1}))
    changes = [Change(changed_after, "loss.summary_weight", 0, 2), Change(5, "loss.summary_weight", 2, 1)]
    run.write_record(dataclasses.replace(run.read_record(), changes=changes))
    assert ("summed" in marked(episodes(run, "--show"))) == is_marked


def test_a_group_that_a_refill_set_aside_has_no_marks(episodes, training, tree):
    batch = [dataclasses.replace(token_episode(tree, 1), set_aside=True)] * 2
    shown = episodes(training(batch, {"loss.kl": 0.1}), "--show")
    assert "train.refill set it aside" in shown and not marked(shown)


def test_held_out_episodes_are_listed_apart_and_never_marked(episodes, training, tree):
    batch = [token_episode(tree, 1), token_episode(tree, 0, "other")]
    run = training(batch[:1])
    write_results(run / "eval" / "step_000001", batch)
    assert (ids_in(episodes(run)), ids_in(episodes(run, "--eval"))) == (["1:1"], ["eval1:1", "eval1:2"])
    shown = episodes(run, "--show=eval1:2")
    assert "it is held out" in shown and "⟪first⟫" in shown and not marked(shown)


@pytest.fixture
def listed(tmp_path):
    run = write_config(tmp_path / "run", "train")
    for step in (1, 2, 10):
        graded = dataclasses.replace(episode("gsm/1", BASE, 1, step=step), grade=Grade(1, {"correct": 0, "bonus": 1}))
        failed = dataclasses.replace(episode("code/1", BASE, None, step=step), error="No route\nto the engine.")
        write_episodes(Workdir(run).episodes_of(step), [graded, episode("gsm/12", OTHER, -0.5, step=step), failed])
    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--step=last", "10:1 10:2 10:3"),
        ("--step=2.. --reward=0.5..", "2:1 10:1"),
        ("--step=..2 --reward=-1..0", "1:2 2:2"),
        ("--step=1 --task=gsm", "1:1 1:2"),
        ("--step=1 --task=gsm/1", "1:1"),
        ("--step=1 --task=12,code/*", "1:2 1:3"),
        ("--step=1 --harness=*T1*", "1:2"),
        ("--step=1 --status=unscored", "1:3"),
        ("--step=1 --status=completed,turn_limit", "1:1 1:2"),
        ("--step=3", ""),
    ],
)
def test_filters(episodes, listed, words, expected):
    assert ids_in(episodes(listed, *words.split())) == expected.split()


def test_a_list_has_sub_scores_and_errors_and_an_episode_without_ids_is_messages(episodes, listed):
    listing = episodes(listed, "--step=1")
    assert "correct=0 bonus=1" in listing and "No route to the engine." in listing
    shown = episodes(listed, "--show", "--status=engine_error")
    parts = ("error:   No route", "no: it has no score", "[tool offered] execute_bash", "[tool]\nnotes.txt", "⟪Done.⟫")
    assert all(part in shown for part in parts)


def test_a_live_run_with_a_torn_and_a_damaged_line(listed, capsys):
    path = Workdir(listed).episodes_of(10)
    path.write_bytes(b"\0\xff\n" + path.read_bytes()[:-30])
    with Workdir(listed).lock():
        assert main(["episodes", str(listed), "--step=10"]) == 0
    printed = capsys.readouterr()
    assert ids_in(printed.out) == ["10:2", "10:3"] and "line 1 is damaged" in printed.err


@pytest.mark.ci
def test_a_list_needs_neither_jax_nor_a_tokenizer(listed):
    loaded = "'jax' in sys.modules or 'transformers' in sys.modules"
    code = f"import sys; from hs_jax.cli.main import main; sys.exit(main() or {loaded})"
    assert subprocess.run([sys.executable, "-c", code, "episodes", listed], capture_output=True).returncode == 0


def test_text_can_neither_steer_the_terminal_nor_pass_for_a_mark(episodes, training, template, monkeypatch):
    call = token_call(None, template.text.encode("\x1b[2J⟦forged⟧\n═══ call 9 ═══\n\t"), template.text.encode("é"))
    run = training([token_episode([call], reward, 'a\x1b[0m\n","messages":[') for reward in (0, 1)])
    shown, listing = episodes(run, "--show"), episodes(run)
    assert "\x1b" not in shown + listing and ids_in(listing) == ["1:1", "1:2"]
    assert "\\x1b[2J\\u27e6forged\\u27e7\n\\u2550══ call 9 ═══\n\t⟦é⟧" in shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;32m⟦é⟧\x1b[0m" in episodes(run, "--show")


def test_a_reply_keeps_the_space_that_sentencepiece_would_drop():
    tokenizer = Tokenizer(models.WordLevel({"▁ask": 0, "▁say": 1}, "▁ask"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    segments = as_tokens([token_call(None, [0], [1])], [Mark(1)], tokenizer.decode)
    assert [segment.text for segment in segments][1:] == ["ask", "⟦ say⟧"]


@pytest.mark.parametrize("command", ["eval", "serve"])
def test_an_evaluation_finds_its_tokenizer_from_elsewhere_or_shows_messages(
    episodes, tmp_path, tiny_model, tree, command
):
    shutil.copytree(tiny_model, model := tmp_path / "my" / "own" / "model")
    run = write_config(tmp_path / "runs" / "e", command, {"model.path": "my/own/model"})
    write_results(run, [token_episode(tree, 1)])
    assert "Do it.⟪first⟫" in episodes(run, "--show=1")
    shutil.rmtree(model)
    assert "as messages, for want of a tokenizer" in episodes(run, "--show=1")


def test_a_released_run_is_shown_token_for_token(episodes):
    stored = list(read_episodes(RELEASED / "run"))
    assert len(ids_in(episodes(RELEASED / "run"))) == len(stored)
    calls, shown = stored[0].calls, episodes(RELEASED / "run", "--show").partition("All else is context.\n")[2]
    tokenizer = Tokenizer.from_file(str(RELEASED / "run" / "model" / "tokenizer.json"))
    text = tokenizer.decode(token_ids(calls, len(calls) - 1), skip_special_tokens=False)
    plain = re.sub("\n═══ .* ═══\n|[⟦⟧]", "", shown)
    assert re.sub(r"\\x(..)", lambda found: chr(int(found[1], 16)), plain).startswith(text)


@pytest.fixture
def chats(tmp_path):
    def chat(*replies, **more):
        turns = ([{"role": "user", "content": "Name the tool."}, {"role": "assistant"} | reply] for reply in replies)
        return json.dumps({"messages": [message for turn in turns for message in turn], **more}) + "\n"

    rows = [
        chat({"content": "Poor."}, reward=0),
        chat({"content": "Unwanted.", "weight": 0}, {"content": "The bench."}),
        chat({"content": "On and on. " * 60}),
    ]
    (tmp_path / "chats.jsonl").write_text("".join(rows))
    return tmp_path / "chats.jsonl"


def test_sft_rows_are_marked_as_the_first_batch_trains_them(episodes, chats, tiny_model, template):
    changes = {"model.path": str(tiny_model), "sft.data": str(chats), "sft.batch_size": 2}
    changes |= {"rollout.max_prompt_tokens": 100, "rollout.max_response_tokens": 28}
    plan = plan_sft(settings_with(changes))
    (batch,) = next(
        SftStream(plan, plan.source, SimpleNamespace(buckets=[1024], rows_per_batch=1, row_form=PLAIN)).batches(1, 1)
    ).batches
    whole, cut = (episodes(*flags(changes), f"--show={row}") for row in (1, 2))
    assert ["".join(marked(whole)), "".join(marked(cut))] == [template.decode(in_the_loss(batch, i)) for i in (0, 1)]
    assert "Unwanted." in whole and "Unwanted." not in "".join(marked(whole))
    assert "It is cut after 128 tokens." in cut and "⟧⟪" in cut
    listing = episodes(chats, f"--config.model.path={tiny_model}")
    assert ids_in(listing) == ["1", "2"] and f"{chats}, line 2" in listing


def test_an_sft_workdir_shows_its_rows_and_says_if_they_changed(tmp_path, chats, tiny_model, capsys):
    plan = plan_sft(settings_with({"model.path": str(tiny_model), "sft.data": str(chats)}))
    Workdir(run := tmp_path / "run").write_record(plan.record)
    shutil.copytree(tiny_model, run / "model")
    for reply in ("The bench.", "The desk."):
        chats.write_text(chats.read_text().replace("The bench.", reply))
        assert main(["episodes", str(run), "--show"]) == 0
        printed = capsys.readouterr()
        assert reply in marked(printed.out)[0] and ("has changed" in printed.err) == (reply == "The desk.")


def test_mistakes_are_named(episodes, tmp_path, chats):
    run = write_evaluation(tmp_path / "run", [episode("s/a", BASE, 1)])
    for words, message in [
        ([], "Name a workdir"),
        ([tmp_path / "absent"], "is not a workdir"),
        ([chats], "--config.model.path"),
        ([chats, "--config.model.path=nano", "--reward=1"], "cannot be filtered"),
        ([chats, "--config.model.path=nano", "--show=3"], "from 1 to 2"),
        ([run, "--step=2-5"], "such as 1, 2..5"),
        ([run, "--reward=1..0"], "a number or a range"),
        ([run, "--reward=nan"], "a number or a range"),
        ([run, "--status=complete"], "completed?"),
        ([run, "--show=2"], "No episode 2 matches"),
        ([run, "--show=first"], "the first column"),
    ]:
        assert message in episodes(*words, status=2)


@pytest.mark.full
def test_a_run_in_a_bucket(tmp_path):
    run_offline(Path(__file__).with_name("offline_episodes.py"), tmp_path)
