#!/usr/bin/env bash
# Sets up, then runs the static checks and the tests. Further arguments go to pytest.
#   launch/test.sh           the default tests
#   launch/test.sh --ci      also those that need SmolLM2, three agent CLIs, Podman or Chromium, or take longer; only the TPU compile may skip
#   launch/test.sh --ci --all-agents    the same, with all seven agent CLIs
#   launch/test.sh --full    also all agents, fetched data, long runs and compiles for GPUs, then the default tests on a second Python
set -euo pipefail
cd "$(dirname "$0")/.."

tier=default
options=()
case ${1:-} in
  --ci) tier=ci; options=(--no-skips); shift ;;
  --full) tier=full; shift ;;
esac

if [[ $tier == default ]]; then launch/setup.sh test; else WITH_BROWSER=1 launch/setup.sh test; fi
PATH=$(realpath "${VENV:-.venv}")/bin:$PATH
ruff check .
ruff format --check .
shellcheck --check-sourced launch/*.sh launch/host/*.sh launch/*.sbatch .ci/run tests/acting/sandbox/*.sh
mypy
lint-imports
[[ $tier == default ]] || tests/acting/sandbox/make_image.sh
[[ $tier == default || $EUID != 0 ]] || tests/acting/sandbox/install_cluster.sh
# The agents' dependencies are not pinned, and a mirror may have a new one before it has what that one needs.
export npm_config_before=${npm_config_before:-2026-12-24}
[[ $tier == default ]] || hs-jax harness install claude-code codex pi
if [[ $tier == full || " $* " == *" --all-agents "* ]]; then
  hs-jax harness install gemini-cli openclaw opencode qwen-code
fi
if [[ $tier == full && $(uname) == Linux && -z ${HS_JAX_CUDA_PYTHON:-} ]]; then
  VENV=.venv-cuda launch/setup.sh cuda # Apart, since with the extra every GPU plan of the other tests would compile.
fi
# Most tests keep one core busy, by compiling. Pass -n0 to run them one by one.
side_by_side=(--numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder)
pytest "${side_by_side[@]}" --tier="$tier" "${options[@]}" "$@"

if [[ $tier == full ]]; then
  # The lock file gives Python 3.11 an older JAX than the later ones.
  second=${SECOND_PYTHON:-$(python -m tests.support.pythons)}
  if "$second" -c '' 2>/dev/null; then
    PYTHON=$second VENV=.venv-second launch/setup.sh test
    .venv-second/bin/pytest "${side_by_side[@]}" "$@"
  else
    echo "SKIPPED the second Python: none was found that runs. Set SECOND_PYTHON." >&2
  fi
fi
