import pytest

from hs_jax.core.config import load_config
from hs_jax.core.errors import UserError

FILE = "import hs_jax\n\ndef get_config():\n    config = hs_jax.default_config()\n    {}\n    return config\n"
MISTAKES = [
    ("train.step", "train.steps"),
    ("trian.steps", "train.steps"),
    ("train.learning_rate", "optimizer.learning_rate"),
    ("group_size", "rollout.group_size"),
    ("Rollout.Max_Turns", "rollout.max_turns"),
    ("model.temperature", "bandit.temperature or rollout.temperature"),
]


@pytest.mark.parametrize(("typed", "meant"), MISTAKES)
def test_a_mistyped_key_suggests_the_right_one_in_a_flag_and_in_a_file(tmp_path, typed, meant):
    (path := tmp_path / "mine.py").write_text(FILE.format(f"config.{typed} = 1"))
    with pytest.raises(UserError) as flag:
        load_config("base", {typed: "1"})
    with pytest.raises(UserError) as file:
        load_config(str(path))
    assert str(flag.value) == f"Unknown config key {typed}. Did you mean {meant}?"
    assert str(file.value) == f"{path}, line 5: {flag.value}"


@pytest.mark.parametrize("statement", ["config.seed = 'a'", "config.seed = {}['a']", "config.seed = = 1", "None.a"])
def test_any_other_mistake_in_a_file_names_its_line(tmp_path, statement):
    (path := tmp_path / "mine.py").write_text(FILE.format(statement))
    with pytest.raises(UserError, match=r"Error: .*mine\.py, line 5\)"):
        load_config(str(path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (path := tmp_path / "mon réglage.py").write_text(FILE.format("config.tasks.train = 'é'"), encoding, newline="\r\n")
    assert load_config(str(path)).tasks.train == "é"
