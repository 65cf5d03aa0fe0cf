"""What a pod's status means. Each function gives None while it is too early to say."""

import re

from hs_jax.acting.sandbox.kubernetes.api import Resource
from hs_jax.acting.sandbox.kubernetes.manifests import SANDBOX
from hs_jax.core.errors import SandboxError
from hs_jax.core.protocols import LimitReachedError
from hs_jax.core.trajectory.episode import Status

_HOPELESS = re.compile(r"ErrImage\w+|ImagePullBackOff|InvalidImageName|CreateContainer\w*Error|RunContainerError")
_OWN_DISK = re.compile("ephemeral local storage usage exceeds|exceeded its local ephemeral|Usage of EmptyDir")
_KILLED = 137
_NOT_A_CRASH = (0, _KILLED, 255)  # Its input ended, the node killed it, or the node lost track of it.


def once_running(container: str, pod: Resource | None) -> Resource | SandboxError | None:
    if pod is None or pod["metadata"].get("deletionTimestamp"):
        return SandboxError("The pod was deleted as it started.")
    for name, state in container_states(pod).items():
        waiting, ended = state.get("waiting", {}), state.get("terminated", {})
        is_throttled = "QPS exceeded" in waiting.get("message", "")
        if _HOPELESS.fullmatch(waiting.get("reason", "")) and not is_throttled:
            return SandboxError(f"The pod did not start. {_told(waiting)}")
        if ended.get("exitCode") and "reason" not in pod["status"]:
            return SandboxError(f"The pod's container {name} exited with {ended['exitCode']}. {_told(ended)}")
    if _has_ended(pod):
        return SandboxError(f"The pod ended as it started. {_told(pod['status'])}")
    return pod if "running" in container_states(pod).get(container, {}) else None


def cause_of_loss(pod: Resource | None) -> Exception | None:
    """A `LimitReachedError` if the policy is the cause, and so the episode is scored."""
    if pod is None:
        return SandboxError("The pod was deleted.")
    status, ended = pod["status"], container_states(pod).get(SANDBOX, {}).get("terminated", {})
    if status.get("reason") == "Evicted" and _OWN_DISK.search(status.get("message", "")):
        return LimitReachedError(Status.DISK_LIMIT)
    for condition in status.get("conditions", []):
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            return SandboxError(f"The pod was evicted. {_told(condition)}")
    if pod["metadata"].get("deletionTimestamp"):
        return SandboxError("The pod was deleted.")
    has_sidecar = any("running" in state for state in container_states(pod).values())
    if not (_has_ended(pod) or (ended and has_sidecar)):  # Otherwise the pod's own reason is yet to come.
        return None
    if "reason" in status:
        return SandboxError(f"The cluster ended the pod. {_told(status)}")
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == _KILLED:
        return LimitReachedError(Status.MEMORY_LIMIT)
    if ended.get("exitCode", 0) not in _NOT_A_CRASH:
        return LimitReachedError(Status.SANDBOX_LOST)
    return SandboxError("The connection to the pod was lost.")


def why_pending(pod: Resource) -> str:
    unmet = [one for one in pod["status"].get("conditions", []) if one["type"] == "PodScheduled" and "message" in one]
    waiting = [state["waiting"] for state in container_states(pod).values() if "waiting" in state]
    return _told(next(iter([*unmet, *waiting]), {}))


def container_states(pod: Resource) -> dict[str, Resource]:
    statuses = (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", []))
    return {status["name"]: status.get("state", {}) for status in statuses}


def _has_ended(pod: Resource) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def _told(state: Resource) -> str:
    return ": ".join(state[key].strip()[-1000:] for key in ("reason", "message") if state.get(key))
