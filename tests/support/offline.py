"""Runs tests in a network namespace that has only loopback.

Cloud clients look for a metadata server, some from threads of their own. So the tests that use one stand in files
named offline_*.py, which pytest does not collect by itself.
"""

import os
import subprocess
import sys
from pathlib import Path

NO_NETWORK = ["bwrap", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
_MARK = "HS_JAX_TEST_OFFLINE"
_CLOUD_VARIABLES = ("GOOGLE_", "GCE_", "GCLOUD_", "CLOUDSDK_", "FSSPEC_", "TENSORSTORE_")


def run_offline(file, scratch, selection=""):
    """Runs the tests in `file` that `-k selection` keeps, without credentials or the clients' probes."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_CLOUD_VARIABLES) and not name.lower().endswith("_proxy")
    } | {
        _MARK: "1",
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(scratch / "no-credentials"),
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That asks Google, by gRPC, what kind a bucket is.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # For tensorstore.
    }
    pytest = [sys.executable, "-m", "pytest", "--no-skips", "-p", "no:cacheprovider", f"--basetemp={scratch}/tmp"]
    chosen = ["--tier=full", "-k", selection, str(file)]  # The calling test's tier decides.
    result = subprocess.run([*NO_NETWORK, *pytest, *chosen], env=environment, cwd=Path(__file__).parents[2])
    assert result.returncode == 0


def is_offline():
    return _MARK in os.environ


def check_offline():
    assert is_offline(), "start this with run_offline"
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    assert all(route.startswith("lo\t") for route in routes)
