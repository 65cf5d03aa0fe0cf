"""What we ask a cluster for, and whom we blame for what it reports. These need no cluster."""

from pathlib import Path

import pytest
import yaml

from hs_jax.acting.sandbox.kubernetes.checks import RIGHTS
from hs_jax.acting.sandbox.kubernetes.manifests import pod_manifest, read_template
from hs_jax.acting.sandbox.kubernetes.states import cause_of_loss
from hs_jax.acting.sandbox.spec import Machine, Recipe
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.settings import SandboxSettings

LAUNCH = Path(__file__).parents[4] / "launch"


def ended(code, reason="Error", status=None):
    states = [{"name": "sandbox", "state": {"terminated": {"exitCode": code, "reason": reason}}}]
    return {"metadata": {}, "status": {"phase": "Failed", "containerStatuses": states, **(status or {})}}


@pytest.mark.parametrize(
    ("pod", "scored_as"),
    [
        (ended(137, "OOMKilled"), "memory_limit"),
        (
            ended(137, status={"reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds"}),
            "disk_limit",
        ),
        (ended(137, status={"reason": "Evicted", "message": "The node was low on resource: memory."}), None),
        (ended(137, "OOMKilled", {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}), None),
        (ended(137, status={"reason": "DeadlineExceeded"}), None),
        (ended(137, "ContainerStatusUnknown"), None),
        (ended(0, "Completed"), None),
        (ended(1), "sandbox_lost"),
        (None, None),
    ],
)
def test_only_what_the_policy_can_cause_is_scored(pod, scored_as):
    cause = cause_of_loss(pod)
    assert cause.status == scored_as if scored_as else type(cause) is SandboxError


def test_a_sidecar_does_not_hold_the_verdict_back():
    pod = ended(137, "OOMKilled", {"phase": "Running"})
    assert cause_of_loss(pod) is None
    pod["status"]["containerStatuses"].append({"name": "mesh", "state": {"running": {}}})
    assert cause_of_loss(pod).status == "memory_limit"


def test_a_tasks_limits_and_the_users_part_both_reach_the_pod():
    machine = Machine(Recipe("mine"), cpus=3, memory_mb=4096)
    settings = machine.applied_to(SandboxSettings(kind="kubernetes", pod=str(LAUNCH / "pod.yaml")))
    spec = pod_manifest(settings, "/app", "mine", machine, {}, False)["spec"]
    ((limits, requests),) = (container["resources"].values() for container in spec["containers"])
    assert (limits["cpu"], requests["cpu"], 4096 < int(limits["memory"]) >> 20 < 4608) == ("3", "100m", True)
    assert (spec["nodeSelector"], sorted(v["name"] for v in spec["volumes"])) == (
        {"kubernetes.io/os": "linux"},
        ["cache", "python"],
    )


@pytest.mark.parametrize("text", ["- a", "nodeSelector: {}", "spec: {containers: [{}]}", "metadata: {name: a}"])
def test_a_file_that_is_no_part_of_a_pod_is_refused(tmp_path, text):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(UserError, match=r"sandbox\.pod"):
        read_template(str(tmp_path / "pod.yaml"))


def test_the_manifest_grants_just_what_the_doctor_asks_for():
    (role,) = (part for part in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text()) if part["kind"] == "Role")
    assert {name: tuple(rule["verbs"]) for rule in role["rules"] for name in rule["resources"]} == RIGHTS
