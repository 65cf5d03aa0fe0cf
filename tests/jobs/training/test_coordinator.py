"""The coordinator's address while a cluster starts. No name is ever looked up outside this machine."""

import itertools
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest

from hs_jax.core.errors import UserError
from hs_jax.jobs.training.hosts import cluster
from hs_jax.jobs.training.hosts.cluster import Cluster, await_coordinator
from tests.support.offline import NO_NETWORK
from tests.support.pod import free_port

ELSEWHERE = "192.0.2.1"  # Reserved for examples. It is only ever bound.
JOIN = """
import jax
from hs_jax.jobs.training.hosts import cluster, lockstep
lockstep.join(cluster.read_cluster())
print(jax.process_count(), "joined")
"""


@pytest.fixture
def answers(monkeypatch):
    """Of the resolver, in turn, and the last for ever. Each look at the clock takes a minute."""
    answers = []

    def resolve(host, port, **_):
        if not (found := answers.pop(0) if answers[1:] else answers[0]):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (address, port)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(cluster, "time", mock.Mock(monotonic=itertools.count(0, 60).__next__))
    return answers


def test_process_0_waits_until_its_name_is_its_own(answers, capsys):
    answers += [[], [ELSEWHERE], [ELSEWHERE, "127.0.0.1"]]
    assert await_coordinator(Cluster(f"pod-0:{(port := free_port())}", 2, 0)) == f"127.0.0.1:{port}"
    assert capsys.readouterr().err.count("Waiting") == 1


def test_a_follower_waits_longer_and_keeps_the_name(answers):
    answers += [*[[]] * 20, [ELSEWHERE]]
    assert await_coordinator(Cluster("pod-0:8476", 2, 1)) == "pod-0:8476"


@pytest.mark.parametrize(
    ("host", "found", "cause", "waits"),
    [
        ("pod-0", [], "not known", True),
        ("pod-0", [ELSEWHERE], "assign", True),
        (ELSEWHERE, [ELSEWHERE], "assign", False),
        ("pod-0", ["127.0.0.1"], "in use", False),
    ],
)
def test_an_address_that_cannot_be_bound_is_named(answers, host, found, cause, waits):
    answers.append(found)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=f"={host}:.*{cause}"):
        await_coordinator(Cluster(f"{host}:{taken.getsockname()[1]}", 2, 0))
    assert cluster.time.sleep.called == waits


@pytest.mark.ci
def test_two_processes_join_under_a_name_that_appears_late(bubblewrap, tmp_path):
    (hosts := tmp_path / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    both = 'HS_JAX_PROCESS_ID=1 "$@" & HS_JAX_PROCESS_ID=0 "$@" && wait $!'
    command = [*NO_NETWORK, "--unshare-pid", "--bind", hosts, "/etc/hosts", "sh", "-c", both, "-", sys.executable]
    environment = os.environ | {"HS_JAX_COORDINATOR": "pod-0.test:8476", "HS_JAX_PROCESSES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "-c", JOIN], env=environment, **pipes) as run:
        waiting = list(itertools.islice((line for line in run.stdout if "Waiting" in line), 2))
        with hosts.open("a") as file:
            file.write("127.0.0.1 pod-0.test\n")
        output = run.stdout.read()
    assert (run.returncode, len(waiting), output.count("joined")) == (0, 2, 2), output
