"""What we ask the cluster for, as plain data."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hs_jax.acting.sandbox.kubernetes.api import Resource
from hs_jax.acting.sandbox.kubernetes.parcels import Parcel
from hs_jax.acting.sandbox.layout import PORTABLE_SOURCE, disk_bytes, disks_for, memory_bytes, supervisor_arguments
from hs_jax.acting.sandbox.spec import PORTABLE_FOLDER, PORTABLE_PYTHON, ROOT_CAPABILITIES, Machine
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_text, user_path
from hs_jax.core.files.yaml_text import MAX_CHARS, parse_yaml
from hs_jax.core.settings import SandboxSettings

PYTHON_IMAGE = "python:3.12-slim"
SANDBOX, SUPERVISOR, MOUNTS, USER = "sandbox", "supervisor", "mounts", "user"  # The containers.
RUN_LABEL, NETWORK_LABEL = "hs-jax/run", "hs-jax/network"
DEADLINE_SECONDS = 6 * 3600  # An episode's own limit leaves out its wait for the model, which this must not.
_CPUS, _REQUESTED_CPUS = 2, 0.25  # Unless the task says.
_SPARE_DISK_BYTES = 1 << 30  # For the log, and so that the supervisor names a limit first.
_STORE_SOURCE = Path(__file__).with_name("store.py").read_text()
_TELL_USER = "import os; open('/dev/termination-log', 'w').write(f'{os.getuid()}:{os.getgid()}')"

_labels = {"app.kubernetes.io/managed-by": "hs-jax", RUN_LABEL: "none"}


def name_run(name: str) -> None:
    """Labels the pods that this process makes from now on."""
    _labels[RUN_LABEL] = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[-63:].strip("-_.") or "none"


def run_name() -> str:
    return _labels[RUN_LABEL]


def network_policy(network: bool) -> Resource:
    """Without rules, a policy denies each direction that it names. Nothing ever needs to connect to a sandbox."""
    state, directions = ("open", ["Ingress"]) if network else ("closed", ["Ingress", "Egress"])
    spec = {"podSelector": {"matchLabels": {NETWORK_LABEL: state}}, "policyTypes": directions}
    return {"metadata": {"name": f"hs-jax-{state}"}, "spec": spec}


def keeper_job(name: str, seconds: int, pod: Resource) -> Resource:
    """It never makes its `pod`. But a cluster that admits only certain pods also checks the template of a Job."""
    spec = {"parallelism": 0, "activeDeadlineSeconds": seconds, "ttlSecondsAfterFinished": 0}
    template = {"metadata": pod["metadata"], "spec": pod["spec"]}
    return {"metadata": {"name": name, "labels": pod["metadata"]["labels"]}, "spec": spec | {"template": template}}


@functools.cache
def read_template(name: str) -> Resource:
    """`sandbox.pod`."""
    template = parse_yaml(read_text(path := user_path(name), MAX_CHARS), path) if name else {}
    parts = template.items() if isinstance(template, dict) else [("", None)]
    wanted = {"apiVersion": str, "kind": str, "metadata": dict, "spec": dict}
    if not all(isinstance(value, wanted.get(key, ())) for key, value in parts):
        raise UserError(f"sandbox.pod: {name} must hold a part of a Pod, under the keys metadata and spec.")
    for key in ("containers", "initContainers", "volumes"):
        if not _is_named_list(template.get("spec", {}).get(key, [])):
            raise UserError(f"sandbox.pod: in {name}, {key} must be a list, and each of its items needs a name.")
    if ours := {"name", "namespace", "ownerReferences"}.intersection(template.get("metadata", {})):
        raise UserError(f"sandbox.pod: {name} cannot set {min(ours)}. For the namespace, set sandbox.namespace.")
    return template


def pod_manifest(
    settings: SandboxSettings,
    workspace: str,
    image: str,
    machine: Machine | None,
    parcels: Mapping[str, Parcel],
    asks_for_user: bool,
) -> Resource:
    """Init containers bring the supervisor's Python, receive `parcels` by their mount points, and find the user."""
    template, disks = read_template(settings.pod), [] if machine else disks_for(workspace)
    given = {
        item["name"]: item for key in ("initContainers", "volumes") for item in template.get("spec", {}).get(key, [])
    }
    python_image = given.get(SUPERVISOR, {}).get("image", PYTHON_IMAGE)
    resources = _resources(settings, machine, disks, sum(parcel.size for parcel in parcels.values()))
    locked = {"capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True, "allowPrivilegeEscalation": False}
    python: Resource = {"name": "python", "mountPath": PORTABLE_FOLDER}

    def container(name: str, image: str, command: list[str], mounts: list[Resource], **more: Any) -> Resource:
        # Kubernetes would expand $(NAME) in a command.
        words, rights = [word.replace("$", "$$") for word in command], locked | {"runAsUser": 0, "runAsGroup": 0}
        made = {"name": name, "image": image, "imagePullPolicy": "IfNotPresent", "command": words}
        made["terminationMessagePolicy"] = "File" if name == SANDBOX else "FallbackToLogsOnError"
        return made | {"volumeMounts": mounts, "resources": resources, "securityContext": rights, **more}

    listening = {"stdin": True, "stdinOnce": True}
    first = [
        container(SUPERVISOR, python_image, ["python3", "-I", "-S", "-c", PORTABLE_SOURCE, PORTABLE_FOLDER], [python])
    ]
    if parcels:
        command = ["python3", "-I", "-S", "-c", _STORE_SOURCE, "/cache"]
        first += [container(MOUNTS, python_image, command, [{"name": "cache", "mountPath": "/cache"}], **listening)]
    if asks_for_user:
        first += [
            container(USER, image, [*PORTABLE_PYTHON, "-I", "-S", "-c", _TELL_USER], [python], securityContext=locked)
        ]

    mounts = [python | {"readOnly": True}]
    mounts += [{"name": f"disk{index}", "mountPath": disk} for index, disk in enumerate(disks)]
    for target, parcel in parcels.items():
        mounts += [{"name": "cache", "mountPath": target, "subPath": f"{parcel.name}/item", "readOnly": True}]
    command = [*PORTABLE_PYTHON, *supervisor_arguments(settings, workspace, writable_root=bool(machine))]
    main = container(SANDBOX, image or python_image, command, mounts, **listening)
    if machine:
        rights = {"drop": ["ALL"], "add": list(ROOT_CAPABILITIES)}
        main["securityContext"] = {"runAsUser": 0, "runAsGroup": 0, "capabilities": rights}

    in_memory = {"medium": "Memory", "sizeLimit": str(disk_bytes(settings))}
    volumes: list[Resource] = [{"name": name, "emptyDir": {}} for name in ("python", "cache") if name not in given]
    spec = {
        "initContainers": first,
        "containers": [main],
        "volumes": volumes + [{"name": f"disk{i}", "emptyDir": in_memory} for i in range(len(disks))],
        "hostname": "sandbox",
        "restartPolicy": "Never",
        "activeDeadlineSeconds": DEADLINE_SECONDS,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
    }
    spec |= {"runtimeClassName": settings.runtime} if settings.runtime else {}
    labels = _labels | network_policy(settings.network)["spec"]["podSelector"]["matchLabels"]
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return merged({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}, template)


def merged(ours: Any, theirs: Any) -> Any:
    """Theirs wins. As in `kubectl patch`, the items of lists are matched by their names."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merged(ours.get(key), value) for key, value in theirs.items()}
    if not (_is_named_list(ours) and _is_named_list(theirs)):
        return theirs
    named, names = {item["name"]: item for item in theirs}, {item["name"] for item in ours}
    kept = [merged(item, named.get(item["name"], {})) for item in ours]
    return kept + [item for item in theirs if item["name"] not in names]


def _is_named_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("name"), str) for item in value
    )


def _resources(settings: SandboxSettings, machine: Machine | None, disks: list[str], mounted_bytes: int) -> Resource:
    """The same for each container, since a pod is charged for the largest, and a quota wants all to say."""
    cpus, spare = machine.cpus if machine else 0, _SPARE_DISK_BYTES + mounted_bytes
    disk = spare + (settings.disk_mb << 20) * bool(machine)
    containers = read_template(settings.pod).get("spec", {}).get("containers", [])
    given: Resource = next((item.get("resources", {}) for item in containers if item["name"] == SANDBOX), {})
    limits = {"cpu": str(cpus or _CPUS), "memory": str(memory_bytes(settings, disks)), "ephemeral-storage": str(disk)}
    requests = {"cpu": str(cpus or _REQUESTED_CPUS), "ephemeral-storage": str(spare)}  # Memory's follows its limit.
    return merged({"limits": limits, "requests": requests}, given)
