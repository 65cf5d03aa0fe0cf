"""tpu.sh --delete-when-done, against the stand-in for gcloud."""

import os
import signal

import pytest

from tests.support import gcloud, programs
from tests.support.pod import Pod, write_script
from tests.support.processes import wait_until

TRAIN = ["train", "--workdir=gs://bucket/run"]
DELETE = "--delete-when-done"
# Each start waits for a status in the file `end-N`.
HS_JAX = r"""
echo >>"$SHARED/starts-$HS_JAX_PROCESS_ID"
count=$(wc -l <"$SHARED/starts-$HS_JAX_PROCESS_ID")
echo "start $count"
until [[ -s $SHARED/end-$count ]]; do sleep 0.05; done
exit "$(cat "$SHARED/end-$count")"
"""


@pytest.fixture
def pod(tmp_path):
    variables = {"SHARED": str(tmp_path), "FAKE_CLOUD": str(tmp_path / "cloud"), "_HS_JAX_POLL": "0.05"}
    with Pod(tmp_path, workers=1, variables=variables, hs_jax=HS_JAX, poll=0.05) as pod:
        yield pod


@pytest.fixture
def end(tmp_path):
    def write(*statuses, first=1):
        for count, status in enumerate(statuses, first):
            (tmp_path / f"end-{count}").write_text(str(status))

    return write


def leave(pod, *arguments, patience="0"):
    """Starts a job, and closes the laptop."""
    launch = pod.start(*TRAIN, DELETE, *arguments, _HS_JAX_PATIENCE=patience)
    launch.wait_for("start 1")
    launch.close()


def with_a_server(pod):
    pod.share(chips=4, tensor=4, model="a/b", dtype="bfloat16", context=108, exports="/exports")
    write_script(pod.cloud / "bin/sglang-python", programs.SERVER)
    return "--sglang-python=sglang-python"


def ends_with_billing(output):
    return output.count("billed") == 1 and "billed until: launch/tpu.sh down --name=pod" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--workdir=/mnt/run"], "the only copy of the results"),
        (["run", "--", "true"], "is for train and sft"),
        (["stop"], "is for train and sft"),
    ],
)
def test_it_is_refused_where_results_could_be_lost(pod, arguments, message):
    status, output = pod.run(arguments[0], DELETE, *arguments[1:])
    assert (status, pod.state["calls"]) == (2, []) and message in output, output


def test_a_dry_run_shows_the_deletions(pod):
    output = pod.run(*TRAIN, DELETE, "--dry-run", "--config.sglang.chips=4", "--sglang-python=python")[1]
    assert [line.split()[5] for line in output.splitlines() if " delete " in line] == ["pod", "pod-sglang-0"]
    assert pod.state["calls"] == [] and "delete" not in pod.run(*TRAIN, "--dry-run")[1]


@pytest.mark.ci
@pytest.mark.parametrize("statuses", [[0], [2], [1, 143, 1, 9]])
def test_the_tpu_is_deleted_only_once_no_restart_is_left(pod, end, statuses):
    end(*statuses)
    status, output = pod.run(*TRAIN, DELETE, "--restarts=1")
    assert (status, pod.state["resources"], len(pod.calls("create"))) == (statuses[-1], {}, 1), output
    assert f"start {len(statuses)}" in output and "billed" not in output and "cannot manage" not in output


@pytest.mark.ci
def test_a_preempted_run_goes_on_and_is_deleted_at_its_end(pod, end):
    launch = pod.start(*TRAIN, DELETE)
    launch.wait_for("start 1")
    pod.preempt()
    launch.wait_for("start 2")
    assert list(pod.state["resources"]) == ["pod"]
    end(0, first=2)
    assert (launch.wait(), pod.state["resources"]) == (0, {}), launch.output


@pytest.mark.ci
@pytest.mark.parametrize("trouble", ["setup", "quota", "sglang"])
def test_a_launch_that_fails_before_its_job_leaves_nothing_billed(pod, trouble):
    python = with_a_server(pod)
    if trouble == "setup":
        write_script(pod.checkout / "launch/setup.sh", "exit 1")
    pod.play(over_quota=["pod-sglang-0"])
    status, output = pod.run(*TRAIN, DELETE, *[python] * (trouble != "sglang"))
    assert (status, pod.state["resources"]) == (1 + (trouble == "sglang"), {}), output


@pytest.mark.ci
def test_with_the_laptop_closed_worker_0_saves_the_output_and_deletes_all(pod, end):
    leave(pod, with_a_server(pod))
    assert list(pod.state["resources"]) == ["pod", "pod-sglang-0"]
    end(2)
    wait_until(lambda: not pod.state["resources"])
    assert [call[4] for call in pod.calls("delete")] == ["pod-sglang-0", "pod"]
    assert (pod.cloud / "buckets/bucket/run/launch.log").read_text() == "start 1\n"


@pytest.mark.ci
def test_a_laptop_that_wakes_after_the_deletion_requests_nothing(pod, end):
    launch = pod.start(*TRAIN, DELETE, _HS_JAX_PATIENCE="0")
    launch.wait_for("start 1")
    os.kill(launch.process.pid, signal.SIGSTOP)
    end(0)
    wait_until(lambda: not pod.state["resources"])
    os.kill(launch.process.pid, signal.SIGCONT)
    launch.wait()
    assert (len(pod.calls("create")), pod.state["resources"]) == (1, {})
    assert "gs://bucket/run" in launch.output.splitlines()[-1] and "billed" not in launch.output


@pytest.mark.ci
@pytest.mark.parametrize("how", [1, 143, "stop"])
def test_worker_0_keeps_the_tpu_for_a_run_that_may_go_on(pod, end, how):
    leave(pod)
    pod.run("stop") if how == "stop" else end(how)
    wait_until(lambda: not pod.processes())
    assert list(pod.state["resources"]) == ["pod"]


@pytest.mark.ci
def test_a_new_launch_calls_a_waiting_deletion_off(pod, end):
    leave(pod, patience="600")
    end(2, 0)
    wait_until((pod.home(0) / "hs-jax/jobs/main/exit").exists)
    assert pod.processes()
    status, output = pod.run(*TRAIN)
    assert (status, pod.processes(), list(pod.state["resources"])) == (0, [], ["pod"]), output


@pytest.mark.ci
def test_it_can_be_added_to_a_running_job_and_says_when_the_worker_could_not_delete(pod, end, tmp_path):
    pod.play(variables={"SHARED": str(tmp_path)})  # The VM's gcloud fails.
    first = pod.start(*TRAIN)
    first.wait_for("start 1")
    first.close()
    second = pod.start(*TRAIN, DELETE)
    second.wait_for("Worker 0 cannot manage TPUs")
    end(0)
    assert (second.wait(), pod.state["resources"]) == (0, {}) and "Attaching" in second.output, second.output


@pytest.mark.ci
def test_attaching_without_the_flag_calls_the_deletion_off(pod, end):
    leave(pod, patience="600")
    launch = pod.start(*TRAIN)
    launch.wait_for("Attaching")
    end(0)
    assert (launch.wait(), pod.processes(), list(pod.state["resources"])) == (0, [], ["pod"]), launch.output
    assert "Called off the deletion" in launch.output and ends_with_billing(launch.output)


@pytest.mark.ci
def test_a_new_tpu_that_ssh_never_reaches_is_deleted(pod):
    pod.play(drops=["true"] * 10)
    status, output = pod.run(*TRAIN, DELETE)
    assert (status, pod.state["resources"]) == (1, {}) and "Giving up" in output and "billed" not in output, output


@pytest.mark.ci
@pytest.mark.parametrize("is_attached", [True, False])
def test_a_job_that_ssh_no_longer_reaches_keeps_its_tpu(pod, is_attached):
    launch = pod.start(*TRAIN, DELETE)
    launch.wait_for("start 1")
    if not is_attached:
        launch.close()
    pod.play(drops=["status main"] * 10)
    launch = launch if is_attached else pod.start(*TRAIN, DELETE)
    assert (launch.wait(), list(pod.state["resources"])) == (1, ["pod"]), launch.output
    assert "Giving up" in launch.output and ends_with_billing(launch.output)


@pytest.mark.ci
@pytest.mark.parametrize(("deleted", "left"), [("pod-sglang-0", "pod"), ("pod", "pod-sglang-0")])
def test_what_remains_beside_a_deleted_tpu_is_said_to_be_billed(pod, deleted, left):
    launch = pod.start(*TRAIN, DELETE, with_a_server(pod))
    launch.wait_for("start 1")
    with gcloud.cloud_state(pod.cloud) as state:
        del state["resources"][deleted]
        gcloud.destroy_vms(gcloud.vms_of(pod.cloud, deleted))
    assert (launch.wait(), list(pod.state["resources"])) == (1, [left]), launch.output
    assert ends_with_billing(launch.output) and ("launch.log" in launch.output) == (deleted == "pod")


@pytest.mark.ci
def test_stop_and_the_stopped_launch_speak_of_billing_and_down_does_not(pod):
    launch = pod.start(*TRAIN, DELETE)
    launch.wait_for("start 1")
    status, output = pod.run("stop")
    assert status == 0 and ends_with_billing(output), output
    assert launch.wait() == 1 and ends_with_billing(launch.output), launch.output
    assert "billed" not in pod.run("down")[1] and not pod.state["resources"]


@pytest.mark.ci
@pytest.mark.parametrize(("state", "message"), [("SUSPENDED", "what is left of pod"), ("ACTIVE", "not a v5p-16")])
def test_a_tpu_that_is_in_the_way_is_said_to_be_billed(pod, state, message):
    pod.play(resources={"pod": {"type": "v4-8", "states": [state], "addresses": ["127.0.0.1"]}}, undeletable=["pod"])
    status, output = pod.run(*TRAIN, DELETE)
    assert status and message in output and ends_with_billing(output), output
