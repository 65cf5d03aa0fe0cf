#!/usr/bin/env bash
# One server from the user's SGLang: SGLang-JAX on a TPU, PyTorch SGLang on GPUs. Its token is $HS_JAX_TOKEN.
#   check tpu|gpu python:PATH|image:IMAGE                        exits with 2 unless that has SGLang
#   run   tpu|gpu python:PATH|image:IMAGE EXPORTS MODEL FLAG...  keeps the server running until SIGTERM
set -euo pipefail
launch=$(cd "$(dirname "$0")/.." && pwd)
action=$1 platform=$2 kind=${3%%:*} sglang=${3#*:}
[[ $sglang != \~/* ]] || sglang=$HOME/${sglang#*/}
pause_seconds=${_HS_JAX_POLL:-5} settled_seconds=1200 max_early_deaths=4

if [[ $platform == tpu ]]; then
  package=sgl_jax entry=("$launch/sglang_jax_server.py")
  docker=(sudo docker) container=hs-jax-sglang devices=(--privileged)
else
  # It takes its key only as a flag, so the flag is added inside the process, where no process list shows it.
  package=sglang entry=(-c 'import os, runpy, sys
sys.argv.append("--api-key=" + os.environ["HS_JAX_TOKEN"])
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)')
  docker=(docker) container=hs-jax-sglang-$$ devices=(--gpus "\"device=${CUDA_VISIBLE_DEVICES:-}\"")
  export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo SGLANG_HOST_IP=127.0.0.1
  export SGLANG_ADMIN_API_KEY=${HS_JAX_TOKEN:-} # Without it, it refuses to pause and to take weights.
fi
export SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 # The context has a margin, which no sequence uses.
unset SGLANG_RETURN_ORIGINAL_LOGPROB # Training needs them after the temperature.

check() {
  local python=("$sglang")
  [[ $kind == python ]] || python=("${docker[@]}" run --rm --network=none --entrypoint=python3 "$sglang")
  "${python[@]}" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$package'))" && return
  echo "--sglang-$kind=$sglang does not run, or has no package $package. See docs/scaling.md#sglang." >&2
  exit 2
}

# On stdin, because sudo logs both the arguments and the variables that it is told to keep.
container_variables() {
  local name
  for name in HS_JAX_TOKEN HF_TOKEN "${!SGLANG_@}" NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME; do
    [[ -z ${!name:-} ]] || printf '%s=%s\n' "$name" "${!name}"
  done
}

start() {
  local mounts=(--volume="$launch:$launch:ro" --volume="$exports:$exports:ro")
  if [[ $kind == python ]]; then
    setsid setpriv --pdeathsig KILL "$sglang" "${entry[@]}" "$@" &
  else
    [[ $model != /* ]] || mounts+=(--volume="$model:$model:ro")
    "${docker[@]}" run --rm --init --name="$container" --network=host --ipc=host "${devices[@]}" --env-file=/dev/stdin \
      "${mounts[@]}" --volume=hs-jax-huggingface:/root/.cache/huggingface --entrypoint=python3 \
      "$sglang" "${entry[@]}" "$@" < <(container_variables) &
  fi
  pid=$!
}

# A server has nothing to save, and any child that it leaves would hold on to the chips.
end() {
  {
    [[ -z $pid ]] || kill -KILL -- "$pid" "-$pid" || true
    if [[ $kind == image ]]; then "${docker[@]}" rm --force "$container" || true; else wait || true; fi
  } >/dev/null 2>&1
  pid=''
}

run() {
  local exports=$1 model=$2 began status early_deaths=0
  pid=''
  trap end EXIT
  trap 'exit 143' TERM
  mkdir -p "$exports" # Or Docker would make it, as root's.
  end
  while :; do
    began=$SECONDS status=0
    start --model-path="$model" "${@:3}"
    wait "$pid" || status=$?
    end
    ((SECONDS - began < settled_seconds)) || early_deaths=0
    if ((++early_deaths == max_early_deaths)); then
      echo "The server ended $early_deaths times in a row, last with status $status. Giving up." >&2
      exit 1
    fi
    echo "The server ended with status $status. Starting it again." >&2
    sleep "$pause_seconds"
  done
}

"$action" "${@:4}"
