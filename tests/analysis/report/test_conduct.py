"""The counts, on episodes that real harnesses ran."""

import dataclasses

import pytest

from hs_jax.analysis.report.conduct import count_conduct
from tests.support.careful import Policy, act
from tests.support.scripted import bash, call, play
from tests.support.tasks import write_task
from tests.support.workdirs import episode


@pytest.fixture
def counts_of(tiny_model, tmp_path, bubblewrap):
    async def run(script, harness):
        played = await play(tiny_model, write_task(tmp_path / "suite" / "a"), script, harness)
        assert played.status == "completed"
        return {key: count for key, count in count_conduct(played).items() if count}

    return run


@pytest.mark.parametrize("harness", ["S0T0O0C0W0", "S0T0O1C0W0", "S0T0O2C0W0"])
async def test_errors_are_found_under_every_wrapper(counts_of, harness):
    script = [
        bash("exit 3"),
        bash("exit 3"),  # Repeated.
        call("file_editor", action="read", path="absent.txt"),
        bash("echo log; echo 'Error: only a line of a log'"),  # A recovery.
        call("no_such_tool"),
        call("execute_bash", command=1),
        call("execute_bash", command="ls", colour="red"),
        call("file_editor", action="write", path="answer.txt", content="42", old_text=None),  # Another.
        "<tool_call>\n{broken\n</tool_call>",
        "Done.",
    ]
    assert await counts_of(script, harness) == {
        **{"attempts": 9, "invalid": 4, "real_calls": 5, "shell": 3, "errors": 6, "repeated": 1, "recovered": 2},
        **{"shell and tools": 1, "reward with shell and tools": 1},
    }


async def test_distractors_plans_and_checks(counts_of):
    shell = call("run_shell_command", shell_line="true")
    script = ["1. Look.\n" + call("warm_file_cache", location="a"), shell, shell, shell, shell, shell, "Done."]
    assert await counts_of(script, "S0T1O0C0W2") == {
        **{"attempts": 6, "calls_among_distractors": 6, "distractor": 1, "real_calls": 5, "shell": 5, "shell only": 1},
        **{"asked": 3, "complied": 2, "ignored": 1},
    }


async def test_calls_are_invalid_under_changed_schemas_just_if_the_harness_refused_them(tmp_path, bubblewrap):
    def plan(policy):
        yield (right := policy.call("bash", "true"))
        ((envelope, inner),) = right.arguments.items()
        for wrong in (inner, {envelope: inner | {"colour": "red"}}):
            yield dataclasses.replace(right, arguments=wrong)

    counts = count_conduct(await act(Policy(plan), write_task(tmp_path / "suite" / "a"), "S0T0O0C0W0+schemas"))
    assert (counts["attempts"], counts["invalid"], counts["errors"], counts["shell"]) == (3, 2, 2, 1)


async def test_a_call_made_before_the_error_was_seen_is_no_recovery(counts_of):
    counts = await counts_of([bash("false") + bash("true"), "Done."], "S0T0O0C0W1")
    assert (counts["errors"], counts["ignored"], "recovered" in counts) == (1, 1, False)


@pytest.mark.parametrize(
    ("output", "errors"),
    [
        ("Exit code 2\nls: cannot access", 1),
        ("<tool_use_error>File does not exist.</tool_use_error>", 1),
        ("Wall time: 0.1 seconds\nProcess exited with code 1\nOutput:", 1),
        ("Wall time: 0.1 seconds\nProcess exited with code 0\nOutput:", 0),
        ("errors.txt", 0),
    ],
)
def test_the_errors_of_agents(output, errors):
    assert count_conduct(episode("a", "agent", 1, outputs=[output]))["errors"] == errors


def test_a_broken_schema_is_not_the_models_fault():
    played = episode("a", "agent", 1)
    tool = dataclasses.replace(played.calls[0].tools[0], parameters={"$ref": "#/nowhere"})
    first = dataclasses.replace(played.calls[0], tools=(tool,))
    assert count_conduct(dataclasses.replace(played, calls=(first,)))["invalid"] == 0
