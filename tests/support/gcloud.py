"""A stand-in for gcloud that plays TPU workers as local folders. Tests use it through `tests.support.pod.Pod`.

Its only state is the folder $FAKE_CLOUD. It starts often, so it imports little.
"""

import fcntl
import json
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

# A subset of gcloud 528's flags, with whether each takes a value. A test compares it with an installed SDK's own table.
GLOBAL_FLAGS = {"--project": True, "--format": True, "--quiet": False}
FLAGS = {
    "queued-resources create": {
        **dict.fromkeys(["--zone", "--node-id", "--accelerator-type", "--runtime-version"], True),
        **dict.fromkeys(["--service-account", "--network", "--subnetwork", "--labels"], True),
        **dict.fromkeys(["--spot", "--reserved", "--internal-ips"], False),
    },
    "queued-resources delete": {"--zone": True, "--force": False, "--async": False},
    "queued-resources describe": {"--zone": True},
    "queued-resources list": {"--zone": True},
    "tpu-vm describe": {"--zone": True},
    "tpu-vm ssh": {"--zone": True, "--worker": True, "--command": True, "--ssh-flag": True, "--internal-ip": False},
}
REQUIRED = {"queued-resources create": ["--node-id", "--accelerator-type", "--runtime-version"]}


@contextmanager
def cloud_state(folder):
    with (folder / "state.json").open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file)
        try:
            yield state
        finally:
            file.seek(0)
            file.write(json.dumps(state))
            file.truncate()


def processes_in(folder):
    """The processes of the VMs under a folder, known by a mark in their environment."""
    found = []
    for path in (process / "environ" for process in Path("/proc").glob("[0-9]*")):  # A glob of the files can raise.
        with suppress(OSError):
            if f"\0FAKE_VM={folder}/".encode() in b"\0" + path.read_bytes():
                found.append(int(path.parent.name))
    return found


def vms_of(folder, name):
    return folder / "vms" / name


def destroy_vms(folder):
    import shutil

    while pids := set(processes_in(folder)) - {os.getpid()}:  # A VM may delete itself.
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def parse(words):
    command = " ".join(words[2:4])
    if words[:2] != ["compute", "tpus"] or command not in FLAGS:
        sys.exit(f"ERROR: (gcloud) Invalid choice: {words[:4]}")
    names, flags = [word for word in words[4:] if not word.startswith("-")], {}
    for flag, equals, value in (word.partition("=") for word in words[4:] if word.startswith("-")):
        if (GLOBAL_FLAGS | FLAGS[command]).get(flag) != bool(equals):
            sys.exit(f"ERROR: (gcloud) unrecognized arguments: {flag}{equals}")
        flags[flag] = value
    if len(names) != (command != "queued-resources list") or not {"--zone", *REQUIRED.get(command, [])} <= set(flags):
        sys.exit(f"ERROR: (gcloud) wrong arguments for {command}: {names}, {list(flags)}")
    return command, "".join(names), flags


def print_values(flags, fields):
    print("\t".join(fields[key] for key in flags["--format"].removeprefix("value(").removesuffix(")").split(",")))


def resource_fields(name, resource):
    return {
        "name.basename()": name,
        "state.state": resource["states"][0],
        "state.stateInitiator": resource.get("initiator", ""),
        "state.failedData.error.message": "There is no more capacity in the zone.",
        "tpu.nodeSpec[0].node.acceleratorType.basename()": resource["type"],
    }


def create(state, name, kind):
    """A server has one host, and a new address every time."""
    addresses = state["addresses"]
    if "-sglang-" in name:
        addresses = [f"127.0.1.{sum(call[3] == 'create' for call in state['calls'])}"]
    return {"type": kind, "states": state["queue"], "addresses": addresses}


def answer(folder, state, command, name, flags):
    resources = state["resources"]
    resource = resources.get(name)
    if state["offline"]:
        state["offline"] -= 1
        sys.exit("ERROR: gcloud crashed (ConnectionError)")
    if command == "queued-resources list":
        for other in ["someone-elses", "other-pod-sglang-0"]:
            print_values(flags, resource_fields(other, {"states": ["ACTIVE"], "type": "v4-8"}))
        for name, resource in resources.items():
            print_values(flags, resource_fields(name, resource))
            resource["states"] = resource["states"][1:] or resource["states"]
    elif command == "queued-resources create":
        if resource:
            sys.exit("ERROR: ALREADY_EXISTS")
        if name in state.get("over_quota", []):
            sys.exit("ERROR: RESOURCE_EXHAUSTED")
        resources[name] = create(state, name, flags["--accelerator-type"])
    elif not resource:
        sys.exit("ERROR: NOT_FOUND")
    elif command == "queued-resources describe":
        print_values(flags, resource_fields(name, resource))
    elif command == "queued-resources delete":
        if resource["states"][0] == "ACTIVE" and "--force" not in flags:
            sys.exit("ERROR: FAILED_PRECONDITION")
        if name in state.get("undeletable", []):
            sys.exit("ERROR: PERMISSION_DENIED")
        del resources[name]
        destroy_vms(vms_of(folder, name))
    elif resource["states"][0] != "ACTIVE":
        sys.exit("ERROR: NOT_FOUND")
    elif command == "tpu-vm describe":
        print_values(flags, {"state": "READY", "networkEndpoints[].ipAddress": ";".join(resource["addresses"])})
    elif int(flags["--worker"]) not in range(len(resource["addresses"])):
        sys.exit("ERROR: Invalid value for [--worker]")


def ssh(folder, name, flags, variables, drop):
    home = vms_of(folder, name) / flags["--worker"]
    home.mkdir(parents=True, exist_ok=True)
    os.chdir(home)
    print(f"SSH: Attempting to connect to worker {flags['--worker']}...", file=sys.stderr, flush=True)
    print("A login script's greeting.", flush=True)
    command = flags["--command"]
    if drop:  # The answer is lost, and all that is left in the session gets a hang-up.
        os.setsid()
        command = f"({command}) >/dev/null; trap '' HUP; kill -HUP 0; exit 255"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    environment = {"HOME": str(home), "PATH": str(folder / "bin"), "FAKE_VM": f"{home}/", **variables}
    os.execve(folder / "bin" / "bash", ["bash", "-c", command], environment)


def upload(folder, source, url):
    target = folder / "buckets" / url.removeprefix("gs://")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(Path(source).read_bytes())


def wait_while_held(hold):
    """For as long as the file exists, and says so in it."""
    with suppress(FileNotFoundError):
        while True:
            with hold.open("r+") as file:
                file.write("waiting")
            time.sleep(0.01)


def main(words):
    folder = Path(os.environ["FAKE_CLOUD"])
    wait_while_held(folder / "hold")
    if words[:2] == ["storage", "cp"] and words[4:] == ["--quiet"]:
        upload(folder, *words[2:4])
        return
    command, name, flags = parse(words)
    with cloud_state(folder) as state:
        state["calls"].append(words)
        state["seen_variables"] = sorted({*state["seen_variables"], *os.environ})
        answer(folder, state, command, name, flags)
        drop = next((text for text in state["drops"] if text in flags.get("--command", "")), None)
        if drop:
            state["drops"].remove(drop)
    if command == "tpu-vm ssh":
        ssh(folder, name, flags, state["variables"], drop)


if __name__ == "__main__":
    main(sys.argv[1:])
