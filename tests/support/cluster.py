"""A real Ray cluster on loopback, started as docs/scaling.md#ray says. Its nodes cannot see the driver's files."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.offline import check_offline
from tests.support.processes import wait_until

ADDRESS = "127.0.0.1:6379"
ROOT = Path(__file__).parents[2]

# A node can join only with this switch on, but then Ray looks for the machine's outward address.
_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_ON_LOOPBACK = f"""
import os, ray.scripts.scripts
ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
os.environ["{_SWITCH}"] = "0"  # For the processes that it starts.
ray.scripts.scripts.main()
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, hidden):
        check_offline()
        super().__init__()
        self.hidden = hidden
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))  # Short paths.
        self.token = self.folder / ".ray" / "auth_token"

    def start_node(self, name, *mounts, path=ROOT):
        """The first must be named head. `mounts` are further arguments for bubblewrap."""
        _, common, loopback, _ = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)
        if name != "head":
            join = f"{_SWITCH}=1 python -c {shlex.quote(_ON_LOOPBACK)} start --address={ADDRESS}"
            loopback = loopback.replace("ray start --head --port=6379 --include-dashboard=false", join)
        script = f"{common}{loopback.strip()} --block --num-cpus=1 --object-store-memory=200000000"
        environment = os.environ | {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "HS_JAX_CACHE": str(self.folder / name),
            "NODE": name,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(path),
            "PYTHONUNBUFFERED": "1",
        }
        environment.pop("RAY_AUTH_TOKEN_PATH", None)
        hiding = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", self.hidden, "--chdir", "/"]
        with (log := self.folder / f"{name}.log").open("w") as output:
            node = subprocess.Popen(
                [*hiding, *mounts, "bash", "-ec", script],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(stop_node, node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


def stop_node(node):
    if node.returncode is None:
        os.killpg(node.pid, signal.SIGKILL)
        node.wait()


def packets_without_a_route():
    """In a namespace with only loopback, each attempt to reach another machine counts."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])
