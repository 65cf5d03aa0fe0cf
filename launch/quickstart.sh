#!/usr/bin/env bash
# Sets up, then trains the quickstart config into runs/quickstart. Arguments go to `hs-jax train`.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
exec "${VENV:-.venv}/bin/hs-jax" train --config=quickstart --workdir=runs/quickstart "$@"
