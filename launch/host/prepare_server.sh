#!/usr/bin/env bash
# Sets up a server's TPU VM: runs the user's command unless it has succeeded here before, then checks for SGLang.
#   prepare_server.sh python:PATH|image:IMAGE COMMAND
set -euo pipefail
stamp=$HOME/hs-jax/sglang-setup

if [[ $2 && $(cat "$stamp" 2>/dev/null) != "$(cksum <<<"$2")" ]]; then
  launch/setup.sh tpu # For its Python 3.12, which SGLang-JAX needs and the VM lacks. It also waits out apt's locks.
  bash -ec "$2"
  cksum <<<"$2" >"$stamp"
fi
exec launch/host/server.sh check tpu "$1"
