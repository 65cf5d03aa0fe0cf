import os
import subprocess

import jax
import pytest
from jax._src import compilation_cache

from hs_jax.jobs.setup import compile_cache, precision
from hs_jax.jobs.setup.compile_cache import ProgramStore, use_compile_cache
from hs_jax.workdir.reader import StoredRun
from tests.support.disk import small_disk
from tests.support.runs import HS_JAX, flags

SETTINGS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """As for a user who has set nothing but the cache's folder."""
    before = {name: jax.config.values[name] for name in SETTINGS}
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path / "cache"))
    for name, value in zip(SETTINGS, (None, 0), strict=True):
        jax.config.update(name, value)

    def choose(workdir="run"):
        use_compile_cache(StoredRun(tmp_path / workdir))
        return jax.config.jax_compilation_cache_dir

    yield choose
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_anew():
    jax.jit(lambda x: x * 3 + 1).lower(1.0).compile()


def test_workdirs_share_a_private_cache_but_kinds_of_cpu_do_not(choose, tmp_path, monkeypatch):
    def on(cpu, workdir):
        monkeypatch.setattr(precision, "_cpu_words", cpu.split)
        return choose(workdir)

    assert on("MHz 2400.1 avx2", "a") == on("MHz 3100.7 avx2", "b") != on("MHz 2400.1 avx2 avx512f", "a")
    assert (tmp_path / "cache/compiled").stat().st_mode & 0o077 == 0


def test_a_program_is_found_again_and_a_torn_one_is_replaced(choose, tmp_path):
    choose("a"), compile_anew()
    [entry] = tmp_path.glob("cache/compiled/*/*")
    written = entry.stat().st_ino
    choose("b"), compile_anew()
    assert [file.stat().st_ino for file in entry.parent.iterdir()] == [written]
    entry.write_bytes(b"torn")
    with pytest.warns(UserWarning, match="Error reading"):
        compile_anew()
    assert entry.stat().st_size > 100


def test_what_was_used_longest_ago_makes_room(choose, tmp_path, monkeypatch):
    (folder := tmp_path / "cache/compiled/another-cpu").mkdir(parents=True)
    for age, name in enumerate("abc"):
        ProgramStore(folder).put(name, bytes(10))
        os.utime(folder / name, (0, 100 - age))
    ProgramStore(folder).get("c")
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    choose()
    assert sorted(file.name for file in folder.iterdir()) == ["a", "c"]


def test_a_full_disk_leaves_no_entry(bubblewrap, tmp_path):
    with small_disk(tmp_path / "disk", megabytes=1) as disk:
        ProgramStore(disk.path).put("a", bytes(2 << 20))
        assert list(disk.path.iterdir()) == []


def test_the_workdir_serves_without_a_home_to_write_to(choose, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert choose() == str(tmp_path / "run/compiled")
    assert "HS_JAX_CACHE" in capsys.readouterr().err


def test_several_hosts_use_the_workdir_that_all_of_them_see(choose, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert choose() == str(tmp_path / "run/compiled")


def test_the_users_own_choice_stands(choose, tmp_path, monkeypatch):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    assert choose() == str(tmp_path / "mine")
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    assert choose() is None and not (tmp_path / "cache").exists()


@pytest.mark.ci
def test_a_second_workdir_compiles_nothing(choose, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    config, stored = flags({"model.path": "nano", "sft.data": chats, "sft.batch_size": 1, "train.steps": 1}), []
    for workdir in "ab":
        environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        subprocess.run([*HS_JAX, "sft", f"--workdir={tmp_path / workdir}", *config], env=environment, check=True)
        stored.append({file: file.stat().st_ino for file in tmp_path.glob("cache/compiled/*/*")})
    assert stored[0] == stored[1] != {}
