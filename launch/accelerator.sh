#!/usr/bin/env bash
# Checks and times hs_jax on one host's GPU or TPU, in stages. `cpu` rehearses them at tiny sizes.
#   launch/accelerator.sh cuda|tpu|cpu [STAGE ...] [--out=DIR] [--size=29m|1.7b] [--seconds=N]
# The stages are kernels, attention, update, sampling, profile, tune, long-row and flat: see docs/performance.md.
# With a .wheels folder, from launch/wheels.sh, it runs on the machine's own Python (or PYTHON) and needs no network.
# Without one it sets up .venv, and also runs the stages that need a sandbox: tests and step.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
usage() { sed -n '2,6s/^# //p' "$0"; }
[[ " $* " != *" --help "* && " $* " != *" -h "* ]] || { usage; exit; }
[[ ${1:-} =~ ^(cuda|tpu|cpu)$ ]] || { usage >&2; exit 2; }
venv=${VENV:-.venv}
[[ $venv == /* ]] || venv=$root/$venv

if [[ -d $root/.wheels ]]; then
  python=${PYTHON:-python3} site=${venv%/}-offline
  echo "Installing .wheels into $site, beside the packages of $(command -v "$python")" >&2
  rm -rf "$site"
  "$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile --target="$site" \
    "$root"/.wheels/*.whl || {
    echo "That failed. Gather the wheels for $("$python" --version) on $(uname -m): see launch/wheels.sh --help." >&2
    exit 2
  }
  # The checkout comes first, so that an edit counts without gathering again.
  PYTHONPATH=$root:$site${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$root/benchmarks/kit.py" --offline "$@"
fi

if [[ $1 == cpu ]]; then "$root/launch/setup.sh" test; else "$root/launch/setup.sh" "$1,test"; fi
PATH=$venv/bin:$PATH exec python "$root/benchmarks/kit.py" "$@"
