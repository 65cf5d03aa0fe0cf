"""What `hs-jax doctor`, and the start of a run, ask of a cluster."""

import asyncio

from hs_jax.acting.sandbox.finding import Finding
from hs_jax.acting.sandbox.kubernetes.api import GROUPS, Api, ApiError
from hs_jax.acting.sandbox.kubernetes.cluster import cluster_for
from hs_jax.acting.sandbox.kubernetes.manifests import read_template
from hs_jax.acting.sandbox.kubernetes.pod import PodSandbox
from hs_jax.acting.sandbox.spec import PORTABLE_PYTHON
from hs_jax.core.settings import SandboxSettings

RIGHTS = {
    "pods": ("create", "get", "watch", "delete"),
    "pods/attach": ("create", "get"),
    "jobs": ("create", "get", "patch", "delete"),
    "networkpolicies": ("create", "get"),
}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REACH = """
import _socket, sys
probe = _socket.socket(_socket.AF_INET6 if ":" in sys.argv[1] else _socket.AF_INET)
probe.settimeout(3)
print("closed" if probe.connect_ex((sys.argv[1], int(sys.argv[2]))) else "open")
"""


async def cluster_findings(settings: SandboxSettings) -> list[Finding]:
    read_template(settings.pod)
    cluster = cluster_for(settings.namespace)
    return await asyncio.wrap_future(cluster.loop.submit(_access(cluster.api)))


async def network_finding(sandbox: PodSandbox) -> Finding:
    """A cluster accepts a policy even if nothing enforces it. So a pod tries the one address that all are told of."""
    host, port = (sandbox.first_variables.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    result = await sandbox.run([*PORTABLE_PYTHON, "-I", "-S", "-c", _REACH, host, port], seconds=30)
    if result.stdout.strip() == b"closed":
        return Finding("network", f"closed: a pod cannot reach the API server at {host}")
    fix = "Use a network plugin that enforces policies, and remove any that allow this. Or set sandbox.network."
    seen = f"a pod reached the API server at {host}" if result.stdout else result.stderr.decode(errors="replace")
    return Finding("network", f"not closed: {seen}", fix)


async def _access(api: Api) -> list[Finding]:
    async def is_allowed(resource: str, verb: str) -> bool:
        kind, _, part = resource.partition("/")
        asked = {"namespace": api.namespace, "group": GROUPS[kind], "resource": kind, "subresource": part, "verb": verb}
        return (await api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}}))["status"]["allowed"]

    try:
        version = (await api.request("GET", "/version"))["gitVersion"]
        lacking = [f"{verb} {what}" for what in RIGHTS for verb in RIGHTS[what] if not await is_allowed(what, verb)]
    except ApiError as error:
        return [Finding("cluster", str(error), "Check the current context: kubectl get pods")]
    fix = "Apply launch/kubernetes.yaml, and set sandbox.namespace to the namespace that it names." * bool(lacking)
    rights = f"you may not {', '.join(lacking)}" if lacking else "you have all that is needed"
    return [
        Finding("cluster", f"{api.server} is Kubernetes {version}"),
        Finding("rights", f"in {api.namespace}, {rights}", fix),
    ]
