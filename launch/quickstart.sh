#!/usr/bin/env bash
# Sets up, then trains the quickstart config into runs/quickstart. Arguments go to `hs-jax train`.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
PATH=$(realpath "${VENV:-.venv}")/bin:$PATH # Set-up may have put a newer bubblewrap there.
exec hs-jax train --config=quickstart --workdir=runs/quickstart "$@"
