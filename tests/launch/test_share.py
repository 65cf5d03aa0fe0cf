import json

import pytest

from hs_jax.cli import main, share


@pytest.fixture
def ask(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 50_000}))

    def ask(*overrides, workdir="runs/a"):
        overrides = [f"model.path={tmp_path}", "sglang.chips=4", *overrides]
        flags = [f"--config.{override}" for override in overrides]
        status = share.main(["--config=base", f"--workdir={workdir}", *flags])
        out, error = capsys.readouterr()
        return error if status == 2 else dict(line.removeprefix("share.").split("=", 1) for line in out.splitlines())

    return ask


def test_the_servers_get_the_model_and_room_for_the_longest_sequence(ask, tmp_path):
    wanted = {"chips": "4", "tensor": "2", "model": str(tmp_path), "dtype": "bfloat16", "context": "40968"}
    assert ask("sglang.tensor=2") == wanted | {"exports": "runs/a/exports", "routes": "", "wants_ray": "1"}
    changed = ask("rollout.max_response_tokens=90000", "model.dtype=float32", workdir="gs://bucket/a")
    assert (changed["context"], changed["dtype"], changed["exports"]) == ("50008", "float32", "")


@pytest.mark.parametrize(
    ("override", "chips", "ray"),
    [
        ("sglang.chips=0", "0", ""),
        ("sglang.servers=http://127.0.0.1:1", "0", "1"),
        ("rollout.ray=127.0.0.1:1", "4", ""),
        ("rollout.ray=", "4", ""),
    ],
)
def test_what_the_user_runs_is_not_started(ask, override, chips, ray):
    assert ask(override).items() >= {"chips": chips, "wants_ray": ray}.items()


@pytest.mark.parametrize("experts", [{"num_experts": 8}, {"num_local_experts": 8}, {"text_config": {"num_experts": 8}}])
def test_the_servers_of_a_model_with_experts_record_routes_unless_replay_is_off(ask, tmp_path, experts):
    (tmp_path / "config.json").write_text(json.dumps(experts | {"max_position_embeddings": 50_000}))
    assert (ask()["routes"], ask("train.replay_routes=False")["routes"]) == ("1", "")


def test_mistakes_are_named(ask, tmp_path):
    assert ask("sglang.tensor=3") == "hs-jax: sglang.tensor=3 must divide sglang.chips=4.\n"
    assert "sglang.chips=0" in ask("engine.plugin=a.py:b")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text"}))
    assert "vision tower" in ask()
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "command": "train", "config": {}}))
    assert "hs-jax export" in ask()


def test_training_without_its_servers_names_the_ways_out(tmp_path, capsys):
    assert main.main(["train", "--config=quickstart", "--config.sglang.chips=4", f"--workdir={tmp_path}/run"]) == 2
    error = capsys.readouterr().err
    assert all(way in error for way in ["launch/gpu_node.sh", "--config.sglang.servers=", "--config.sglang.chips=0"])
    assert not (tmp_path / "run").exists()
