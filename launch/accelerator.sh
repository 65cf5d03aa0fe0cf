#!/usr/bin/env bash
# Runs every check and benchmark that needs a TPU or a GPU, on one host.
#   launch/accelerator.sh tpu|cuda
set -euo pipefail
cd "$(dirname "$0")/.."
[[ ${1:-} == tpu || ${1:-} == cuda ]] || { echo "Usage: $0 tpu|cuda" >&2; exit 2; }

launch/setup.sh "$1,test"
PATH=$(realpath "${VENV:-.venv}")/bin:$PATH
export JAX_PLATFORMS=$1,cpu # Named, so that a missing accelerator is an error and not a quiet run on the CPU.
pytest --tier=full --no-skips -m accelerator
python benchmarks/attention.py
python benchmarks/run.py
