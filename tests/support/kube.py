"""A real Kubernetes cluster of one node: etcd, API server, controllers, scheduler, kubelet, containerd and a registry.

All run as root in namespaces of their own, with no route out, and end when their input closes. Two ports on the
host's loopback lead in. No network plugin enforces policies there, and no kube-proxy runs.
"""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from hs_jax.core.files.text import cache_folder
from hs_jax.core.settings import SandboxSettings
from tests.support.containers import IMAGE, podman

ROOT = Path(__file__).parents[2]
NAMESPACE = "hs-jax"
API_PORT, SERVICE_ADDRESS = 6443, "10.96.0.1"
KUBELET_WOULD_SET = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}
KUBELET_WOULD_SET |= {"kernel/keys/root_maxkeys": 1000000, "kernel/keys/root_maxbytes": 25000000}


def programs():
    return cache_folder() / "test-cluster"


def kubeconfig(port, token, certificate):
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    named = {"cluster": cluster, "user": {"token": token}, "context": context}
    lists = {f"{kind}s": [{"name": "test", kind: value}] for kind, value in named.items()}
    return json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **lists})


class Cluster:
    def __init__(self, folder, process, api_port, registry_port):
        self.folder, self.process, self.port = folder, process, api_port
        self.registry = f"127.0.0.1:{registry_port}"
        self.image = f"{self.registry}/test"
        self.certificate = folder / "certificates" / "apiserver.crt"
        self.pod_file = folder / "pod.yaml"
        self.settings = SandboxSettings(kind="kubernetes", pod=str(self.pod_file), registry=self.registry)
        # The user's rights are just those of the manifest that we ship.
        self.variables = {"KUBECONFIG": str(folder / "user"), "CONTAINERS_REGISTRIES_CONF": str(folder / "registries")}

    def kubectl(self, *arguments, stdin=None):
        command = [programs() / "bin/kubectl", f"--kubeconfig={self.folder}/admin", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def list(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def living_pods(self):
        return [pod for pod in self.list("pods") if "deletionTimestamp" not in pod["metadata"]]

    def push(self, image, name):
        podman("push", "--quiet", "--tls-verify=false", image, f"{self.registry}/{name}")
        return f"{self.registry}/{name}"

    def tell(self, order):
        """`cut` drops every connection. `leak` and `seal` let pods reach the API server's service address, or not."""
        print(order, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def prepare(self):
        (self.folder / "admin").write_text(kubeconfig(self.port, "admin", self.certificate))
        (self.folder / "registries").write_text(f'[[registry]]\nlocation = "{self.registry}"\ninsecure = true\n')
        self.pod_file.write_text(f"spec:\n  initContainers:\n    - name: supervisor\n      image: {self.image}\n")
        until(lambda: self.kubectl("get", "--raw=/readyz"))
        self.kubectl("apply", f"--filename={ROOT}/launch/kubernetes.yaml")
        token = self.kubectl("create", "token", "hs-jax", "--duration=24h").strip()
        (self.folder / "user").write_text(kubeconfig(self.port, token, self.certificate))
        self.push(IMAGE, "test")
        (self.folder / "pause").mkdir()
        (self.folder / "pause/Containerfile").write_text(f'FROM {IMAGE}\nENTRYPOINT ["sleep", "infinity"]\n')
        self.push(pause := podman("build", "--quiet", "--pull=never", str(self.folder / "pause")), "pause")
        podman("rmi", pause)
        until(lambda: self.kubectl("get", "serviceaccount", "default"))
        until(lambda: not self.list("nodes")[0]["spec"].get("taints"))


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(RuntimeError, IndexError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.3)


@contextlib.contextmanager
def running_cluster(folder):
    with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as registry:
        files, ports = [api.fileno(), registry.fileno()], [api.getsockname()[1], registry.getsockname()[1]]
        apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The shell is process 1, since it collects orphans.
        command = [*apart, "sh", "-c", '"$@"; :', "sh", sys.executable, "-m", __name__, folder, *map(str, files)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=files, **pipes)
    try:
        with process:
            (cluster := Cluster(folder, process, *ports)).prepare()
            yield cluster
    finally:
        subprocess.run(["rm", "-rf", "--one-file-system", *(folder / name for name in ("lib", "registry", "etcd"))])
        for top in Path("/sys/fs/cgroup").glob(f"**/{_cgroup(folder)}"):
            subprocess.run(["find", top, "-depth", "-type", "d", "-delete"])


def _cgroup(folder):
    return f"hs-jax-test-{folder.stat().st_ino}"


def _shell(script):
    subprocess.run(["sh", "-ec", script], check=True, stdout=sys.stderr)


def _set_apart(folder):
    """Here nothing that the programs write or set reaches the host."""
    _shell(f"""
        hostname node
        ip link set lo up; ip link add node type bridge; ip address add 10.87.0.1/24 dev node; ip link set node up
        mkdir {folder}/lib; mount --bind {folder}/lib /var/lib
        mount -t tmpfs none /run; mkdir /var/lib/log; mount --bind /var/lib/log /var/log; mount --make-rshared /
        openssl genrsa -out {folder}/accounts.key 2048
        cd /sys/fs/cgroup; for top in . *; do [ ! -e $top/cgroup.procs ] || mkdir -p $top/{_cgroup(folder)}; done
    """)
    for name, value in KUBELET_WOULD_SET.items():
        (copy := folder / name.replace("/", ".")).write_text(f"{value}\n")
        _shell(f"[ ! -e /proc/sys/{name} ] || mount --bind {copy} /proc/sys/{name}")


def _commands(folder, registry_port):
    ipam = {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}
    kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "maxPods": 300}
    kubelet |= {"authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}}}
    kubelet |= {"authorization": {"mode": "AlwaysAllow"}, "failSwapOn": False, "makeIPTablesUtilChains": False}
    kubelet |= {"cgroupRoot": f"/{_cgroup(folder)}", "enforceNodeAllocatable": [], "resolvConf": ""}
    kubelet |= {"featureGates": {"KubeletInUserNamespace": True}, "volumePluginDir": "/var/lib/plugins"}
    kubelet |= {"evictionHard": {"memory.available": "100Mi"}, "imageGCHighThresholdPercent": 100, "oomScoreAdj": 0}
    kubelet |= {"containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock", "registryPullQPS": 0}
    storage = {"filesystem": {"rootdirectory": f"{folder}/registry"}}
    files = {
        "tokens": 'admin,admin,admin,"system:masters"\n',
        "inside": kubeconfig(API_PORT, "admin", folder / "certificates/apiserver.crt"),
        "pods.conf": json.dumps({"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": ipam}),
        "kubelet.yaml": json.dumps(kubelet),
        "registry.yaml": json.dumps({"version": 0.1, "storage": storage, "http": {"addr": f":{registry_port}"}}),
        "containerd.toml": f"""version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "127.0.0.1:{registry_port}/pause"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{programs()}/usr/lib/cni", conf_dir = "{folder}"}}
        """,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    client = "--kubeconfig=inside --leader-elect=false --secure-port=0"
    return [
        "etcd --data-dir=etcd",
        "docker-registry serve registry.yaml",
        "containerd --config=containerd.toml",
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates --token-auth-file=tokens "
        "--authorization-mode=RBAC --service-account-issuer=test --service-account-key-file=accounts.key "
        "--service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24 "
        "--bind-address=127.0.0.1 --advertise-address=10.87.0.1 --kubelet-preferred-address-types=InternalIP",
        f"kube-controller-manager {client}",
        f"kube-scheduler {client}",
        "kubelet --kubeconfig=inside --config=kubelet.yaml --node-ip=10.87.0.1",
    ]


async def _serve(folder, listeners):
    writers = set()

    async def copy(reader, writer):
        writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writers.discard(writer)

    def relay_to(port):
        async def relay(reader, writer):
            with contextlib.suppress(OSError), contextlib.closing(writer):
                answers, requests = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(copy(reader, requests), copy(answers, writer))

        return relay

    registry_port = listeners[1].getsockname()[1]
    path = f"{programs()}/bin:{programs()}/usr/bin:/usr/sbin:/sbin:{os.defpath}"
    for program, *arguments in map(str.split, _commands(folder, registry_port)):
        with (folder / f"{program}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.Popen([program, *arguments], cwd=folder, env={"PATH": path}, **streams)
        if program == "kube-apiserver":
            until((folder / "certificates/apiserver.crt").exists)
            until(lambda: not socket.socket().connect_ex(("127.0.0.1", API_PORT)))
    for listener, port in zip(listeners, (API_PORT, registry_port), strict=True):
        await asyncio.start_server(relay_to(port), sock=listener, backlog=1024)
    await asyncio.start_server(relay_to(API_PORT), "0.0.0.0", 443)
    while order := (await asyncio.to_thread(sys.stdin.readline)).strip():
        if order == "cut":
            for writer in list(writers):
                writer.transport.abort()
        else:
            _shell(f"ip address {'add' if order == 'leak' else 'delete'} {SERVICE_ADDRESS}/32 dev node")
        print(flush=True)
    os._exit(0)


if __name__ == "__main__":
    _set_apart(Path(sys.argv[1]))
    asyncio.run(_serve(Path(sys.argv[1]), [socket.socket(fileno=int(file)) for file in sys.argv[2:]]))
