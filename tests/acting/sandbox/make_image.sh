#!/usr/bin/env bash
# Installs Podman, and makes the tests' image from Debian's packages, without a registry. Running it again is quick.
set -euo pipefail
image=localhost/hs-jax-test

missing=()
for program in podman runc mmdebstrap; do
  command -v "$program" >/dev/null || missing+=("$program")
done
command -v ip >/dev/null || missing+=(iproute2)
if ((${#missing[@]})); then
  echo "Installing system packages with apt-get: ${missing[*]}" >&2
  as_root=()
  [[ $EUID == 0 ]] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq || true # One dead source should not stop the others.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" \
    debian-archive-keyring iptables slirp4netns uidmap >&2
fi

if ! podman image exists "$image"; then
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  # Through a file, so that a failure leaves no half of an image under the name.
  mmdebstrap --quiet --variant=essential --include=python3 bookworm - >"$folder/root.tar"
  podman import --quiet "$folder/root.tar" "$image"
fi
