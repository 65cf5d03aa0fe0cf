#!/usr/bin/env bash
# Gathers the wheels that a Linux machine without a network lacks, and that of hs_jax, for launch/accelerator.sh.
#   launch/wheels.sh [PACKAGES] [--python=3.12] [--arch=x86_64] [--extra=cuda|tpu]
# PACKAGES is what `python3 -m pip list --format=freeze` prints there; the default is launch/machines/cuda13.txt.
# --extra is for a machine without JAX. The wheels go to .wheels in the checkout, in place of those that it held.
# That machine needs glibc 2.28 and Python 3.11 or later, and keeps its own JAX and PyTorch. The stages tests and step,
# and the Parquet reader, are left out. Delete .wheels to return to a normal installation.
# Run this where there is a network. Then copy the checkout to that machine, and run launch/accelerator.sh there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheels=$root/.wheels
packages=$root/launch/machines/cuda13.txt version=3.12 arch=x86_64 options=()
options+=(--no-emit-package=pyarrow) # It reads only Parquet tasks, and is as large as all the rest.
glibc=28 # PyTorch's wheels need 2.28 too.

fail() { echo "$*" >&2; exit 2; }

for argument; do
  case $argument in
    --python=*) version=${argument#*=} ;;
    --arch=*) arch=${argument#*=} ;;
    --extra=*) options+=("$argument") ;;
    -h | --help) sed -n '2,8s/^# //p' "$0"; exit ;;
    -*) fail "$argument is not an option. See $0 --help." ;;
    *) packages=$argument ;;
  esac
done
[[ -f $packages && -s $packages ]] ||
  fail "$packages is missing or empty. On the other machine: python3 -m pip list --format=freeze >packages.txt"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/tools"
pip=("$scratch/tools/bin/pip" --quiet --disable-pip-version-check)
"${pip[@]}" install uv # pip would read the requirements' markers for this machine, and not for that one.

echo torch >"$scratch/peer.txt" # The benchmarks compare with it.
while read -r name; do
  options+=("--no-emit-package=$name")
  [[ $name != torch ]] || : >"$scratch/peer.txt"
done < <(LC_ALL=C sed -nE 's/^[^#[:alnum:]]*([[:alnum:]][[:alnum:]._-]*).*/\1/p' "$packages")
cp "$root/requirements.lock" "$scratch/missing.txt" # uv keeps the versions that it finds in its output, where it can.
"$scratch/tools/bin/uv" pip compile --quiet "$root/pyproject.toml" "$scratch/peer.txt" --constraints="$packages" \
  --python-version="$version" --python-platform="$arch-manylinux_2_$glibc" --only-binary=:all: "${options[@]}" \
  --output-file="$scratch/missing.txt" >/dev/null ||
  fail "If a version in $packages does not suit hs_jax, delete its line: one that does is then gathered."

platforms=("--platform=manylinux2014_$arch")
for ((minor = 5; minor <= glibc; minor++)); do platforms+=("--platform=manylinux_2_${minor}_$arch"); done
"${pip[@]}" download --no-deps --only-binary=:all: --python-version="$version" "${platforms[@]}" \
  --requirement="$scratch/missing.txt" --dest="$scratch/wheels"
"${pip[@]}" wheel --no-deps --wheel-dir="$scratch/wheels" "$root"

mkdir -p "$wheels"
rm -f "$wheels"/*.whl # Two versions of a package could not be installed.
mv "$scratch"/wheels/*.whl "$wheels"
echo "$wheels holds $(find "$wheels" -name '*.whl' | wc -l) wheels, $(du -sm "$wheels" | cut -f1) MiB. Copy it with the checkout."
