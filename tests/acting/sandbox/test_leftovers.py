"""Whatever an agent leaves in its workspace or does to it, it can go on, and its work earns what it should."""

import pytest

from tests.support.agents import write_tiny_agent
from tests.support.containers import overrides_for
from tests.support.scripted import bash, call, play
from tests.support.tasks import answer_checker, write_task

SOLVE = "echo 42 > answer.txt"
DEEP = "python3 -c \"import os; [(os.mkdir('d' * 99), os.chdir('d' * 99)) for _ in range(60)]; os.symlink('x', 'y')"
DEEP += "; os.mkdir('closed', 0)\""
READS_ALL = "import pathlib, sys\n[p.read_bytes() for p in pathlib.Path(sys.argv[1]).glob('*/*') if p.is_file()]\n"


@pytest.fixture
def grade(settings, tiny_model, tmp_path):
    async def after(*commands, checker=None):
        task = write_task(tmp_path / "task", checker=checker, other={"reward/expected": "42"})
        episode = await play(tiny_model, task, [*map(bash, commands), "Done."], overrides=overrides_for(settings))
        assert not episode.grade.crashed, episode.grade.output
        return episode.reward

    return after


@pytest.mark.parametrize(
    "command",
    [
        "ln -s a b; ln -s b a; ln -s c /tmp/c; ln -s answer.txt/x d; mkfifo pipe; touch $'\\xff\\n' ./-r",
        "mkdir closed; ln -s nowhere closed/link; chmod 555 closed",
        "mkdir out; touch out/x; chmod 000 out/x out answer.txt . .. /tmp",
        DEEP,
    ],
    ids=["loops", "dangling", "unreadable", "deep"],
)
async def test_what_lies_beside_a_solution_does_not_spoil_it(grade, command):
    assert await grade(f"{SOLVE}; {command}", checker=READS_ALL + answer_checker("42")) == 1


async def test_the_checker_sees_dangling_links_and_read_only_folders_as_they_were_left(grade):
    checker = (
        "import os, sys; os.chdir(sys.argv[1]); print(int((os.listdir('a'), os.stat('a').st_mode) == (['b'], 0o40555)))"
    )
    assert await grade("mkdir a; ln -s /opt/v2 a/b; ln -s ../reward a/c; chmod 555 a", checker=checker) == 1


@pytest.mark.parametrize(
    "command",
    [
        "mkdir /tmp/a; ln -s $PWD/reward /tmp/a/b; chmod 000 /tmp/a; ln -s /tmp/a/b/expected answer.txt",
        "mkdir -p .$PWD/reward; touch .$PWD/reward/expected; ln -s /proc/self/cwd$PWD/reward/expected answer.txt",
    ],
    ids=["closed", "magic"],
)
async def test_no_roundabout_link_to_the_graders_files_earns_anything(grade, command):
    assert await grade(command) == 0


@pytest.mark.parametrize("path", ["reward/made", "/tmp/made", "made"])
async def test_a_link_to_what_the_checker_is_yet_to_write_earns_nothing(grade, path):
    checker = f"import os, sys; os.chdir(sys.argv[1]); open('{path}', 'w').write('42')\n" + answer_checker("42")
    assert await grade(f"ln -s {path} answer.txt", checker=checker) == 0


async def test_a_link_through_a_folder_of_any_name_is_the_agents_work(grade):
    assert await grade("mkdir -p proc/fd; echo 42 > proc/fd/a; ln -s proc/fd/a answer.txt") == 1


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf $PWD",
        "rm -rf ~/.openclaw; touch ~/.openclaw",
        "rm -rf $PWD; ln -s $PWD $PWD",
        "rm -rf $PWD; ln -s /usr $PWD",
        "chmod 000 $PWD ~/.openclaw ~",
    ],
)
async def test_after_wrecking_its_workspace_the_agent_can_still_solve_the_task(grade, command):
    assert await grade(command, SOLVE) == 1


async def test_an_agents_own_program_finds_its_workspace_again(settings, tiny_model, tmp_path):
    commands = "rm -rf $PWD", f"cd /root/.openclaw/workspace && {SOLVE}"
    task, script = write_task(tmp_path / "task"), [*(call("bash", cmd=command) for command in commands), "Done."]
    assert (await play(tiny_model, task, script, write_tiny_agent(tmp_path), overrides_for(settings))).reward == 1
