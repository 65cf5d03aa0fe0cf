#!/usr/bin/env bash
# Installs the sandbox's system packages and a virtual environment. Running it again is quick.
#   launch/setup.sh [EXTRA]     EXTRA is test, cuda or tpu; PYTHON and VENV choose the interpreter and folder
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-}
venv=${VENV:-.venv}

fail() { echo "$*" >&2; exit 2; }

install_system_packages() {
  echo "Installing system packages with apt-get: $*" >&2
  command -v apt-get >/dev/null || fail "There is no apt-get here. Install these yourself, then run this again: $*"
  local as_root=()
  [[ $EUID == 0 ]] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq || true # One dead source should not stop the others.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >&2 ||
    fail "That failed. Have an administrator install these, then run this again: $*"
}

find_python() {
  for candidate in ${PYTHON:-python3 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "hs_jax needs Python 3.11 or later. Install one, or name it: PYTHON=/path/to/python $0"
}

python=$(find_python)

missing=()
command -v bwrap >/dev/null || missing+=(bubblewrap)
[[ -x /usr/bin/python3 ]] || missing+=(python3) # Sandboxes see the system's Python, not ours.
"$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
if [[ $(uname) != Linux ]]; then
  echo "bubblewrap needs Linux. Here, sandboxes are Podman or Docker containers: see docs/sandbox.md." >&2
elif ((${#missing[@]})); then
  install_system_packages "${missing[@]}" python3-yaml # Some ClawGym checkers import it; runs warn if it is absent.
fi

stamp=$venv/.installed-${extra:-core}
wanted=$(cat pyproject.toml requirements.lock | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
  echo "Installing hs_jax${extra:+[$extra]} into $venv" >&2
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -c requirements.lock -e ".${extra:+[$extra]}"
  echo "$wanted" >"$stamp"
fi
