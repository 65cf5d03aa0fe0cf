"""What is read from a Harbor task, and what is refused, before anything is built."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.sandbox.images import in_full
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.harbor.rewards import grade_of, overall, parse_rewards
from hs_jax.acting.tasks.needs import skip_reason
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.settings import SandboxSettings, TaskSettings
from tests.support.harbor import write_harbor_task
from tests.support.scripted import settings_with


def load(spec, **settings):
    catalog = Catalog(str(spec), TaskSettings(**settings))
    (key,) = catalog.entries
    return catalog.load(key)


def test_a_task_is_found_by_its_folder_its_config_its_parent_and_its_format(tmp_path):
    task = write_harbor_task(tmp_path / "suite" / "one")
    for spec in (task, task / "task.toml", task.parent, f"harbor:{task.parent}"):
        assert load(spec).prompt == "Write 42 to answer.txt.\n"


def test_splits_are_not_opened_together(tmp_path):
    for name in ("train/a", "train/b", "test/a", "test/b"):
        write_harbor_task(tmp_path / name)
    with pytest.raises(UserError, match="holds splits"):
        Catalog(str(tmp_path), TaskSettings())


@pytest.mark.parametrize(
    "limits",
    [
        'memory_mb = 2048\nstorage_mb = 512\nnetwork_mode = "no-network"',
        'memory = "2G"\nstorage = "512M"\nallow_internet = false',
    ],
)
def test_limits_are_read_in_both_spellings_and_a_task_can_close_the_network(tmp_path, limits):
    task = load(write_harbor_task(tmp_path, f"cpus = 3\n{limits}\n[agent]\ntimeout_sec = 90"))
    applied = task.trial.machine.applied_to(SandboxSettings(network=True))
    assert (applied.memory_mb, applied.disk_mb, applied.network) == (2048, 512, False)
    assert (task.trial.machine.cpus, task.max_seconds, task.workspace) == (3, 90, "/app")


def test_a_task_cannot_open_the_network(tmp_path):
    machine = load(write_harbor_task(tmp_path, 'network_mode = "public"')).trial.machine
    assert [machine.applied_to(SandboxSettings(network=opened)).network for opened in (False, True)] == [False, True]


def test_the_canary_is_not_shown(tmp_path):
    text = "<!-- harbor-canary GUID 26b5 -->\n# CANARY line\n\n# Title\nFeed the canary.\n"
    assert load(write_harbor_task(tmp_path, files={"instruction.md": text})).prompt == "# Title\nFeed the canary.\n"


@pytest.mark.parametrize(
    ("config", "files", "named"),
    [
        ("", {"environment/docker-compose.yaml": "services: {}"}, "several containers"),
        ("gpus = 1", {}, "a GPU"),
        ('os = "windows"', {}, "windows"),
        ('network_mode = "allowlist"', {}, "allowlist"),
        ('[[environment.mcp_servers]]\nname = "m"', {}, "MCP servers"),
        ('[verifier]\nenvironment_mode = "separate"', {}, "separate verifier"),
        ('[agent]\nnetwork_mode = "no-network"', {}, "network for each phase"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name(tmp_path, config, files, named):
    assert named in await skip_reason(load(write_harbor_task(tmp_path, config, files)).needs, settings_with({}))


async def test_a_task_reads_only_the_variables_that_are_allowed(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setenv("OTHER", "secret")
    write_harbor_task(tmp_path, 'env = { A = "${TOKEN}", B = "${OTHER:-plain}", C = 7 }')
    closed, allowed = load(tmp_path), load(tmp_path, variables="TOKEN")
    assert "TOKEN (set it, and add it to tasks.variables)" in await skip_reason(closed.needs, settings_with({}))
    assert closed.trial.machine.variables == {"A": "", "B": "plain", "C": "7"}
    assert (allowed.needs, allowed.trial.machine.variables) == ((), {"A": "hunter2", "B": "plain", "C": "7"})


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        ('cpus = "many"', {}, "environment.cpus"),
        ("", {"task.toml": "[environment"}, "task.toml"),
        ("", {"task.toml": ""}, "neither environment/Dockerfile nor a docker_image"),
        ("", {"task.toml": '[environment]\ndocker_image = "--privileged"'}, "docker_image"),
        ('[[steps]]\nname = "../up"', {}, "name"),
        ("", {"tests/test.sh": None}, "no tests/test.sh"),
        ("", {"instruction.md": "# canary\n"}, "holds no instruction"),
    ],
)
def test_a_broken_task_is_named_with_its_fault(tmp_path, config, files, message):
    with pytest.raises(UserError, match=message):
        load(write_harbor_task(tmp_path, config, files))


@pytest.mark.parametrize("name", ["instruction.md", "tests", "environment"])
def test_a_link_brings_no_file_of_the_host(tmp_path, name):
    task, other = (write_harbor_task(tmp_path / folder, dockerfile="") for folder in ("task", "other"))
    (task / name).rename(tmp_path / "old")
    (task / name).symlink_to(other / name)
    with pytest.raises(UserError, match="leads out"):
        load(task)


def test_an_unknown_key_is_told_of(tmp_path, capsys):
    load(write_harbor_task(tmp_path, "memmory_mb = 1"))
    assert "environment.memmory_mb is not a key" in capsys.readouterr().err


def test_an_image_is_known_by_its_content_and_a_task_by_its_tests_too(tmp_path):
    def digests(folder):
        task = load(folder)
        return task.trial.machine.image.digest, task.metadata["digest"]

    first = write_harbor_task(tmp_path / "a", files={"environment/data": "1"}, dockerfile="COPY data /")
    image, whole = digests(first)
    copy = shutil.copytree(first, tmp_path / "b", copy_function=shutil.copy)
    assert digests(copy) == (image, whole)
    (copy / "tests/test.sh").write_text("true")
    assert (digests(copy)[0], digests(copy)[1] == whole) == (image, False)
    (copy / "environment/data").write_text("2")
    assert digests(copy)[0] != image


def test_a_short_name_is_docker_hubs():
    assert [in_full(name) for name in ("a:1.0", "me/a")] == ["docker.io/a:1.0", "docker.io/me/a"]
    assert all(in_full(name) == name for name in ("ghcr.io/a", "localhost/a", "host:5000/a"))


def test_a_workspace_that_moves_is_refused(tmp_path, capsys):
    given = [f"--tasks={write_harbor_task(tmp_path / 'task')}", "--harnesses=S0T0O0C0W0+moved"]
    assert main(["eval", "--model=nano", *given, f"--workdir={tmp_path / 'run'}"]) == 2
    assert "cannot run under S0T0O0C0W0+moved" in capsys.readouterr().err


def test_bubblewrap_is_refused_with_the_fix(tmp_path, capsys):
    assert main(["tasks", "check", str(write_harbor_task(tmp_path))]) == 2
    assert "set sandbox.kind to podman" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("as_json", "as_text", "reward"),
    [
        (None, " 0.25\n", 0.25),
        ('{"a": 1, "b": 0}', "1", 0.5),
        ('{"reward": 0.1, "b": 9}', None, 0.1),
        ('{"passed": 0, "failed": 12}', "0.25", 0.25),
        ('{"passed": 0, "failed": 12}', None, None),
        *((None, text, None) for text in (None, "", "nan", "inf", "passed")),
        *((text, "1", None) for text in ("", "{}", "[1]", "1", '{"a": "1"}', '{"a": NaN}', "[" * 9999)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_rewards(as_json, as_text, reward):
    grade = grade_of(parse_rewards(as_json, as_text), "")
    assert (grade.reward, grade.crashed) == (reward or 0, reward is None)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5), st.sampled_from(["mean", "final"]))
def test_stopping_early_never_pays(rewards, strategy):
    grades, names = [grade_of({"reward": reward}, "") for reward in rewards], list("abcde"[: len(rewards)])
    scores = [overall(grades[:reached], names, strategy, 99).reward for reached in range(1, len(grades) + 1)]
    assert scores == sorted(scores)


@pytest.mark.full
def test_all_of_termigen_loads():
    if not os.environ.get("HS_JAX_TERMIGEN"):
        pytest.skip("set HS_JAX_TERMIGEN to a checkout of ucsb-mlsec/terminal-bench-env")
    catalog = Catalog(str(Path(os.environ["HS_JAX_TERMIGEN"], "environments_harbor")), TaskSettings())
    catalog.fingerprint()
    assert (len(catalog.entries), set(catalog.needs.values())) == (3566, {("registry",)})
