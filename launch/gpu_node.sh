#!/usr/bin/env bash
# Trains on one GPU machine, with the SGLang servers on their share of its GPUs; see docs/launching.md.
# shellcheck disable=SC2329  # Traps call functions by name.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/parts/common.sh
source "$root/launch/parts/common.sh"
# shellcheck source=launch/parts/sglang.sh
source "$root/launch/parts/sglang.sh"
# shellcheck source=launch/parts/check.sh
source "$root/launch/parts/check.sh"

usage() {
  cat <<'END'
launch/gpu_node.sh train OPTIONS [--config=NAME|FILE] --workdir=DIR [--config.a.b=VALUE ...] [--change]

  --sglang-python=PATH      the servers' Python, which has PyTorch SGLang
  --sglang-image=IMAGE      or a Docker image whose python3 has it
  --sglang-flag=FLAG        a further flag for the servers; may be repeated
  --skip-check              do not load the config and its tasks first
  --dry-run                 check, print the commands, and start nothing

The servers get the last visible GPUs. The trainer takes 90% of the others' memory, unless you set
XLA_CLIENT_MEM_FRACTION. CUDA 13 needs driver 580 or later.

Ctrl-C saves a checkpoint and stops everything. A second kills the trainer. Run the command again to resume.
END
}

parse() {
  arguments=() dry_run=''
  case ${1:-} in
    train) shift ;;
    -h | --help) usage; exit 0 ;;
    *) usage >&2; exit 2 ;;
  esac
  while (($#)); do
    case $1 in
      --sglang-python=* | --sglang-image=* | --sglang-flag=*) take_sglang_option "$1" ;;
      --dry-run) dry_run=1 ;;
      --skip-check) skip_check=1 ;;
      -h | --help) usage; exit 0 ;;
      --config | --config[=.]* | --workdir | --workdir=* | --change) keep_for_hs_jax "$@" || shift ;;
      *) refuse "Unknown argument ${1%%=*}. Options are written --name=VALUE; see launch/gpu_node.sh --help." ;;
    esac
    shift
  done
  [[ " ${arguments[*]:-}" == *" --workdir="* ]] || refuse "Give --workdir=DIR."
}

find_gpus() {
  local list=${CUDA_VISIBLE_DEVICES-}
  if [[ -z ${CUDA_VISIBLE_DEVICES+set} ]]; then
    list=$(nvidia-smi --query-gpu=index --format=csv,noheader) || refuse "nvidia-smi failed. Is NVIDIA's driver installed?" \
      "For a --dry-run without one, name the GPUs: CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7"
    export CUDA_DEVICE_ORDER=PCI_BUS_ID # As nvidia-smi and Docker count.
  fi
  read -ra gpus <<<"$(tr ',\n' '  ' <<<"$list")"
  [[ ${gpus[0]:--1} != -* ]] || refuse "No GPU is visible. Check CUDA_VISIBLE_DEVICES."
  [[ -z $(printf '%s\n' "${gpus[@]}" | sort | uniq -d) ]] || refuse "CUDA_VISIBLE_DEVICES names a GPU twice."
}

gpu_list() { tr ' ' , <<<"${gpus[*]:$1:$2}"; }

learn_share() {
  local share is_checked=1
  check_run train --with-servers "${arguments[@]}" || is_checked=''
  venv=${VENV:-.venv}
  [[ $venv == /* ]] || venv=$root/$venv
  [[ $dry_run ]] || "$root/launch/setup.sh" cuda
  [[ -x $venv/bin/python ]] || refuse "--dry-run needs the environment to read the config. Run launch/setup.sh cuda."
  [[ $is_checked || $dry_run ]] || check_run train --with-servers "${arguments[@]}" || true
  share=$("$venv/bin/python" -m hs_jax.cli.share "${arguments[@]}")
  read_share <<<"$share"
  ((chips)) || return 0
  require_sglang
  ((chips < ${#gpus[@]})) ||
    refuse "sglang.chips=$chips leaves the trainer none of the ${#gpus[@]} GPUs. Lower it; 0 is the embedded engine."
  [[ $exports != gs://* ]] || refuse "sglang.exports must be a folder. Or leave it out."
  exports=$(realpath -m "${exports:-${HS_JAX_CACHE:-$HOME/.cache/hs_jax}/exports}") # Empty with a workdir in a bucket.
  [[ $dry_run ]] || "$root/launch/host/server.sh" check gpu "$sglang"
}

# Below the ports that the kernel hands out, so that it stays free while the server loads.
next_port() {
  while ((++port)) && grep -qs "$(printf ':%04X ' "$port")" /proc/net/tcp /proc/net/tcp6; do :; done
}

# In a session of its own, so that Ctrl-C reaches only this script. It gets SIGTERM even if this script is killed.
spawn() { if [[ $dry_run ]]; then show "$@"; else setsid setpriv --pdeathsig TERM env "$@" & fi; }

start_servers() {
  local first n=0 urls='' port=$((20000 + RANDOM % 9000))
  HS_JAX_TOKEN=$(new_token)
  export HS_JAX_TOKEN
  for ((first = ${#gpus[@]} - chips; first < ${#gpus[@]}; first += tensor, n++)); do
    next_port
    urls=$urls,http://127.0.0.1:$port
    server_command gpu --tp-size="$tensor"
    set -- "CUDA_VISIBLE_DEVICES=$(gpu_list "$first" "$tensor")" "${server[@]}" --host=127.0.0.1 --port="$port"
    if [[ $dry_run ]]; then show "$@"; continue; fi
    spawn "$@" > >(trap '' INT TERM HUP; LC_ALL=C exec sed -u "s/^/[sglang-$n] /" >&2) 2>&1
    server_pids+=($!)
  done
  arguments+=(--config.sglang.servers="${urls#,}" --config.sglang.exports="$exports")
}

# The trainer writes a checkpoint first, however long that takes. SIGTERM often comes twice, as from `timeout`.
stop_trainer() {
  [[ $trainer_pid ]] || exit 143
  [[ -z $stopping ]] || return 0
  stopping=1
  kill -TERM "$trainer_pid" 2>/dev/null || true
  trap 'exit 130' INT
  say "Stopping the trainer, which saves first. Ctrl-C kills it." || true # The terminal may be gone.
}

end_all() {
  local pid
  [[ -z $trainer_pid ]] || kill -KILL -- "-$trainer_pid" 2>/dev/null || true
  for pid in ${server_pids[@]+"${server_pids[@]}"}; do kill -TERM "$pid" 2>/dev/null || true; done
  for pid in ${server_pids[@]+"${server_pids[@]}"}; do wait "$pid" || true; done
}

watch() {
  local pid lost='' status=0
  while kill -0 "$trainer_pid" 2>/dev/null; do
    for pid in ${server_pids[@]+"${server_pids[@]}"}; do
      if [[ -z $stopping ]] && ! kill -0 "$pid" 2>/dev/null; then
        say "A server does not stay up; its output is above."
        lost=1
        stop_trainer
      fi
    done
    sleep 0.2 || true
  done
  wait "$trainer_pid" || status=$?
  exit $((lost && status ? 1 : status))
}

main() {
  parse "$@"
  find_gpus
  learn_share
  # JAX takes its memory at once on every GPU that it sees, so it must not see the servers'. `hs-jax plan` assumes 0.9.
  local for_jax=("CUDA_VISIBLE_DEVICES=$(gpu_list 0 $((${#gpus[@]} - chips)))" "JAX_PLATFORMS=cuda,cpu")
  [[ ${XLA_CLIENT_MEM_FRACTION:-} ]] || for_jax+=("XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}")
  [[ $dry_run ]] || env "${for_jax[@]}" "$venv/bin/python" -m hs_jax.cli.backend
  server_pids=() trainer_pid='' stopping=''
  trap end_all EXIT
  trap stop_trainer INT TERM HUP PIPE
  unset HS_JAX_COORDINATOR HS_JAX_PROCESSES HS_JAX_PROCESS_ID
  ((chips == 0)) || start_servers
  PATH=$venv/bin:$PATH spawn "${for_jax[@]}" hs-jax train "${arguments[@]}"
  [[ -z $dry_run ]] || exit 0
  trainer_pid=$!
  watch
}

main "$@"
