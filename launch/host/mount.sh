#!/usr/bin/env bash
# Mounts a folder of a bucket on a TPU VM, unless it is mounted. Installs gcsfuse from Google's packages if need be.
#   mount.sh gs://BUCKET/DIR FOLDER
set -euo pipefail
path=${1#gs://} folder=$2

install_gcsfuse() {
  local key=/usr/share/keyrings/gcsfuse.asc packages=https://packages.cloud.google.com/apt
  sudo curl -fsSL --retry 5 -o $key $packages/doc/apt-key.gpg
  echo "deb [signed-by=$key] $packages gcsfuse-$(lsb_release -cs) main" | sudo tee /etc/apt/sources.list.d/gcsfuse.list
  # A new VM updates itself first, and `update` cannot wait for apt's locks.
  for _ in {1..120}; do
    [[ $(sudo env LC_ALL=C apt-get update -qq 2>&1) == *"Could not get lock"* ]] || break
    sleep 5
  done
  sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=900 gcsfuse
}

if mountpoint -q "$folder"; then exit; fi
command -v gcsfuse >/dev/null || install_gcsfuse
sudo umount --lazy "$folder" 2>/dev/null || true # What a dead gcsfuse leaves.
sudo mkdir -p "$folder"
# Nothing is cached, so that a server sees an export at once. allow_other is for Docker.
sudo gcsfuse --implicit-dirs --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0 -o allow_other \
  --uid="$UID" --gid="${GROUPS[0]}" --only-dir="${path#*/}" "${path%%/*}" "$folder"
