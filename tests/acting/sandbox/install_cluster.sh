#!/usr/bin/env bash
# Unpacks the programs of the tests' Kubernetes cluster into the cache. No service is installed. Running it again is quick.
set -euo pipefail
folder=${HS_JAX_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hs_jax}/test-cluster
[[ ! -e $folder/.complete ]] || exit 0

rm -rf "$folder"
python "$(dirname "$0")/../../../launch/conda_install.py" "$folder" kubernetes-server=1.34 kubernetes-client=1.34 etcd
cd "$folder"
packages=(containerd containernetworking-plugins docker-registry)
download() { apt-get download -qq -o APT::Sandbox::User=root "${packages[@]}"; }
download || { apt-get update -qq || true; download; }
for package in ./*.deb; do dpkg --extract "$package" . && rm "$package"; done
touch .complete
