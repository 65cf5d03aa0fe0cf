"""Runs launch/tpu.sh against the stand-in gcloud. The PATH is one folder of chosen tools, so no real gcloud is on it.

with Pod(tmp_path, variables={"JAX_NUM_CPU_DEVICES": "2"}) as pod:
    launch = pod.start("train", "--config=quickstart", f"--workdir={workdir}")
    pod.kill(worker=1)
    assert launch.wait() == 0, launch.output
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import gcloud
from tests.support.processes import wait_until

ROOT = Path(__file__).parents[2]
OPTIONS = ["--name=pod", "--zone=us-east5-a", "--type=v5p-16"]
TOOLS = (
    "bash bwrap cat chmod cksum cp date dd dirname env flock grep gzip ln mkdir mktemp mv od printenv realpath rm sed "
    "seq setpriv setsid sh sleep sort tail tar touch tr uname uniq wc"
)
HS_JAX = "import sys\nfrom hs_jax.cli.main import main\nsys.exit(main())"


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


def print_share(share):
    return "\n".join(shlex.join(["echo", f"share.{key}={value}"]) for key, value in share.items())


def link_tools(folder, tools=TOOLS):
    folder.mkdir(parents=True)
    for tool in tools.split():
        if path := shutil.which(tool):
            (folder / tool).symlink_to(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    def __init__(self, process, log):
        self.process, self.log = process, log

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, seconds=600):
        return self.process.wait(seconds)

    def wait_for(self, text, count=1):
        wait_until(lambda: self.process.poll() is not None or self.output.count(text) >= count, 600)
        assert self.output.count(text) >= count, self.output

    def close(self, sign=signal.SIGKILL):
        """Signals the launcher and its gcloud calls, as a terminal would."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, sign)
        return self.wait()


class Pod:
    """`hs-jax` and `python` on the workers are this Python on the shipped code, unless `hs_jax` gives a bash script.

    `checkout` is what gets shipped: add files there. `variables` are the VMs' own environment.
    """

    def __init__(self, folder, workers=2, variables=None, hs_jax=None, poll=0.5, grace=5):
        self.cloud, self.checkout, self.launches = folder / "cloud", folder / "my checkout", []
        python = shlex.quote(sys.executable)
        link_tools(self.cloud / "bin")
        write_script(self.cloud / "bin/gcloud", f'exec {python} -IS {shlex.quote(gcloud.__file__)} "$@"')

        shutil.copytree(ROOT / "launch", self.checkout / "launch")
        write_script(
            self.checkout / "launch/setup.sh", 'echo "setup $*"; mkdir -p "$VENV"; cp -r fake-bin/. "$VENV/bin"'
        )
        write_script(self.checkout / "fake-bin/python", f'PYTHONPATH=$HOME/hs-jax/code exec {python} "$@"')
        write_script(self.checkout / "fake-bin/hs-jax", hs_jax or f'exec python -c "{HS_JAX}" "$@"')
        if hs_jax:
            self.share(chips=0)
        else:
            for name in ["hs_jax", "configs", "sandboxes", "tests", "pyproject.toml"]:
                (self.checkout / name).symlink_to(ROOT / name)
            variables = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "LANG": "C.UTF-8", **(variables or {})}

        state = {"addresses": ["127.0.0.1"] * workers, "variables": variables or {}, "queue": ["ACTIVE"]}
        state |= {"resources": {}, "offline": 0, "drops": [], "calls": [], "seen_variables": []}
        (self.cloud / "state.json").write_text(json.dumps(state))
        self.port = free_port()
        self.environment = {"PATH": str(self.cloud / "bin"), "FAKE_CLOUD": str(self.cloud), "TMPDIR": str(self.cloud)}
        self.environment |= {"_HS_JAX_POLL": str(poll), "_HS_JAX_GRACE": str(grace), "_HS_JAX_PORT": str(self.port)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for launch in self.launches:
            launch.close()
        gcloud.destroy_vms(self.cloud / "vms")

    def share(self, **share):
        """What worker 0 answers in place of `hs_jax.cli.share`."""
        write_script(self.checkout / "fake-bin/python", print_share(share))

    def start(self, command, *arguments, **environment):
        """Set HS_JAX_TEST_BASH to run the launcher under another bash, such as 3.2."""
        log = self.cloud / f"launch-{len(self.launches)}.log"
        bash = os.environ.get("HS_JAX_TEST_BASH", "bash")
        with log.open("w") as file:
            process = subprocess.Popen(
                [bash, self.checkout / "launch/tpu.sh", command, *OPTIONS, *arguments],
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.launches.append(Launch(process, log))
        return self.launches[-1]

    def run(self, command, *arguments, **environment):
        launch = self.start(command, *arguments, **environment)
        return launch.wait(), launch.output

    def interrupt(self, launch):
        """Presses Ctrl-C while the launcher waits for gcloud, and returns its status.

        Bash 5.2 can lose a SIGINT that comes just as a `$(...)` or a pipeline ends. With our short poll, that is
        about one moment in a thousand."""
        hold = self.cloud / "hold"
        hold.touch()
        try:
            wait_until(lambda: hold.read_text() == "waiting")
            return launch.close(signal.SIGINT)
        finally:
            hold.unlink()

    def home(self, worker, name="pod"):
        return gcloud.vms_of(self.cloud, name) / str(worker)

    def pid(self, worker):
        """The id of the job's process on a worker, once there is one."""
        found = []

        def running():
            with contextlib.suppress(OSError, IndexError):
                found[:] = [int((self.home(worker) / "hs-jax/jobs/main/process").read_text().split()[0])]
            return found and found[0] in self.processes()

        wait_until(running)
        return found[0]

    def processes(self):
        return gcloud.processes_in(self.cloud)

    def kill(self, worker, sign=signal.SIGKILL):
        os.kill(self.pid(worker), sign)

    def preempt(self, name="pod"):
        """Ends every process and wipes every disk."""
        with gcloud.cloud_state(self.cloud) as state:
            state["resources"][name] |= {"states": ["SUSPENDING", "SUSPENDED"], "initiator": "SERVICE"}
            gcloud.destroy_vms(gcloud.vms_of(self.cloud, name))

    def play(self, **events):
        """drops: texts, each dropping the next ssh command that has it. offline: how many calls fail from now on.
        queue: the states that a new request goes through."""
        with gcloud.cloud_state(self.cloud) as state:
            state.update(events)

    @property
    def state(self):
        with gcloud.cloud_state(self.cloud) as state:
            return state

    def calls(self, verb):
        return [call for call in self.state["calls"] if call[3] == verb]
