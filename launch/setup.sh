#!/usr/bin/env bash
# Installs the sandbox's system packages and a virtual environment. Running it again is quick.
#   launch/setup.sh [EXTRA]     EXTRA is test, cuda or tpu; PYTHON and VENV choose the interpreter and folder
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-}
venv=${VENV:-.venv}
tools=${venv%/}-tools # From conda-forge: what the system has only in too old a version.

fail() { echo "$*" >&2; exit 2; }
as_root() { if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi; }

install_system_packages() {
  echo "Installing system packages with apt-get: $*" >&2
  command -v apt-get >/dev/null || fail "There is no apt-get here. Install these yourself, then run this again: $*"
  # A new VM updates itself first and holds apt's locks. `install` can wait for them, and `update` cannot.
  local output
  for _ in {1..120}; do
    output=$(as_root env LC_ALL=C apt-get update -qq 2>&1) && break
    echo "$output" >&2
    [[ $output == *"Could not get lock"* ]] || break # One dead source should not stop the others.
    sleep 5
  done
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=900 "$@" >&2 ||
    fail "That failed. Have an administrator install these, then run this again: $*"
}

find_python() {
  for candidate in ${PYTHON:-python3 python3.12 python3.11}; do
    # Ubuntu 22.04's python3.11 is a release candidate.
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11, 0, "final"))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  [[ -z ${PYTHON:-} ]] || fail "hs_jax needs Python 3.11 or later, which PYTHON=$PYTHON is not."
}

# Ubuntu 22.04, which TPU VMs run, has Python 3.10 and bubblewrap 0.6.
install_tools() {
  [[ ! -f $tools/.installed ]] || return 0
  echo "Installing Python 3.12 and bubblewrap from conda-forge into $tools" >&2
  "${python:-/usr/bin/python3}" -m venv "$tools/installer" &&
    "$tools/installer/bin/pip" install --quiet --disable-pip-version-check -c requirements.lock py-rattler &&
    "$tools/installer/bin/python" launch/conda_install.py "$tools/env" "python=3.12" "bubblewrap>=0.8" &&
    touch "$tools/.installed" && return
  fail "That failed. Install Python 3.11 or later (name it with PYTHON=/path/to/python) and bubblewrap 0.8 or later."
}

python=$(find_python)

missing=()
command -v bwrap >/dev/null || missing+=(bubblewrap)
[[ -x /usr/bin/python3 ]] || missing+=(python3) # Sandboxes see the system's Python, not ours.
"${python:-/usr/bin/python3}" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
if [[ $(uname) != Linux ]]; then
  echo "bubblewrap needs Linux. Here, sandboxes are Podman or Docker containers: see docs/security.md#containers." >&2
  [[ $python ]] || fail "Install Python 3.11 or later, or name it: PYTHON=/path/to/python $0"
elif ((${#missing[@]})); then
  install_system_packages "${missing[@]}" python3-yaml # Some ClawGym checkers import it; runs warn if it is absent.
fi

if [[ ${WITH_BROWSER:-} ]] && ! command -v chromium-headless-shell >/dev/null; then
  install_system_packages --no-install-recommends chromium-headless-shell fonts-liberation
fi

old_bubblewrap=
[[ $(uname) != Linux || $(bwrap --help) == *--disable-userns* ]] || old_bubblewrap=1
[[ $python && -z $old_bubblewrap ]] || install_tools
python=${python:-$tools/env/bin/python}

# Ubuntu's AppArmor rule keeps bubblewrap from starting. It is lifted only on a TPU VM, which serves this one job.
switch=kernel.apparmor_restrict_unprivileged_userns
if [[ ${extra%%,*} == tpu && $(cat "/proc/sys/${switch/.//}" 2>/dev/null) == 1 ]]; then
  echo "Allowing user namespaces until the next boot: sysctl -w $switch=0" >&2
  as_root sysctl -qw "$switch=0"
fi

stamp=$venv/.installed-${extra:-core}
wanted=$(cat pyproject.toml requirements.lock | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
  echo "Installing hs_jax${extra:+[$extra]} into $venv" >&2
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  bytecode=--compile
  [[ $extra != *test* ]] || bytecode=--no-compile # Most of PyTorch and Ray is never imported, and would take minutes.
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$bytecode" -c requirements.lock -e ".${extra:+[$extra]}"
  echo "$wanted" >"$stamp"
fi
[[ -z $old_bubblewrap ]] || ln -sf "$(realpath "$tools/env/bin/bwrap")" "$venv/bin/bwrap"
