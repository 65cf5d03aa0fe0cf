#!/usr/bin/env bash
# Checks and times hs_jax on one host's GPU or TPU, in stages. `cpu` rehearses them at tiny sizes.
#   launch/accelerator.sh cuda|tpu|cpu [STAGE ...] [--out=DIR] [--size=29m|1.7b] [--seconds=N]
# With a .wheels folder, from launch/wheels.sh, it runs on the machine's own Python (or PYTHON) and needs no network.
# Without one it sets up .venv, and also runs the stages that need a sandbox: tests and step.
#
#   kernels                 the kernels' errors against plain JAX
#   attention               attention's speed beside FlexAttention
#   update, flat, sampling  the benchmarks of docs/performance.md
#   long-row                one row of the paper's length
#   profile                 the costliest operations
#   tune                    the best block sizes, to paste into hs_jax/learning/kernels/gpu_tiles.py
#   tests                   training and resuming
#   step                    whole steps
#
# With 80 GB, the model has Qwen3-1.7B's shape. Each stage stops after 450 seconds, and the last two after an hour.
# After a failed stage the others run, and the script exits 1.
#
# Results are appended to runs/accelerator/results.jsonl. There, `failed` or `skipped` gives the reason, and each stage
# ends with its `status`. A result marked `unchecked` counts only if the next line shows that both sides agree.
#
# `kernels` fails if a token's error reaches 4e-2 in bfloat16, or 1e-4 in float32. The updates and `sampling` run in
# bfloat16. They fail if a tensor's gradient differs from PyTorch's by 0.25, relatively, or a log-probability by 0.3.
# These bounds leave room for rounding. A TPU has no PyTorch to compare with.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
usage() { sed -nE '2,/^set /s/^# ?//p' "$0"; }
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
