#!/usr/bin/env bash
# The worker's side of launch/tpu.sh, which calls it over ssh. It keeps named jobs that outlive the connection.
#   start JOB ID            stdin holds NAME=VALUE..., --, COMMAND..., end, each closed by a NUL
#   status JOB [OFFSET]     prints "hs-jax-job ID STATE LOG_BYTES", then the log from OFFSET on
#   stop JOB SECONDS [user] SIGTERM, and SIGKILL after SECONDS
#   log JOB                 the output of every start
# STATE is running, an exit status, stopped (by the user) or lost (as in a reboot).
set -euo pipefail
root=$HOME/hs-jax
job=$root/jobs/$2

# A process id with its boot and start time, since ids are used again. Fails if the process has ended.
identity() {
  local stat fields
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 1
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "$1 ${fields[19]} $(</proc/sys/kernel/random/boot_id)"
}

alive() {
  local recorded
  [[ -f $job/$1 ]] && read -r recorded <"$job/$1" && [[ $(identity "${recorded%% *}") == "$recorded" ]]
}

running() { alive supervisor || alive process; }

supervise() {
  local status=0
  identity "$BASHPID" >"$job/supervisor"
  setsid "$@" >>"$job/log" 2>&1 &
  identity $! >"$job/process" || true
  echo started
  exec >/dev/null
  wait $! || status=$?
  kill -KILL -- -$! || true # What it left behind would hold on to the chips.
  echo "$status" >"$job/exit"
}

start() {
  local id=$1 word variables=() command=()
  mkdir -p "$job"
  exec 9>"$job/lock"
  flock 9
  [[ ! -f $job/id || $(<"$job/id") != "$id" ]] || return 0 # gcloud repeats a command whose connection dropped.
  if running; then
    echo "Another job is running here." >&2
    return 1
  fi
  while IFS= read -rd '' word && [[ $word != -- ]]; do variables+=("$word"); done
  mapfile -d '' command
  if ((${#command[@]} < 2)) || [[ ${command[-1]} != end ]]; then
    echo "The command was cut off on its way." >&2
    return 1
  fi
  unset 'command[-1]'

  [[ ! -f $job/log ]] || cat "$job/log" >>"$job/earlier.log"
  rm -f "$job"/{exit,stopped,process,supervisor}
  : >"$job/log"
  loginctl enable-linger 2>/dev/null || true # Or systemd removes the job's shared memory at logout.
  ulimit -Sn "$(ulimit -Hn)" || true
  cd "$root/code"
  # A builtin, so that no secret is ever an argument of a process.
  export VENV=$root/venv PATH=$root/venv/bin:$PATH PYTHONUNBUFFERED=1 "${variables[@]}"
  # So that hs-jax stops without its chips, and does not train on the CPU. Other programs choose for themselves.
  [[ " ${command[*]} " != *" hs-jax "* ]] || export JAX_PLATFORMS=${JAX_PLATFORMS:-tpu,cpu}
  # The substitution returns once the process ids are on record.
  [[ $(setsid -f bash launch/tpu_worker.sh supervise "${job##*/}" "${command[@]}" </dev/null 2>/dev/null 9>&-) ]]
  echo "$id" >"$job/id"
}

status() {
  local state=lost bytes
  [[ -f $job/id ]] || return 0
  if running; then
    state=running
  elif [[ -f $job/stopped ]]; then
    state=stopped
  elif [[ -s $job/exit ]]; then
    state=$(<"$job/exit")
  fi
  bytes=$(wc -c <"$job/log")
  echo "hs-jax-job $(<"$job/id") $state $bytes"
  if ((bytes > ${1:-bytes})); then
    dd if="$job/log" iflag=skip_bytes,count_bytes skip="$1" count=$((bytes - $1)) bs=64K status=none
  fi
}

stop() {
  local pid deadline=$((SECONDS + $1))
  running || return 0
  [[ ${2:-} != user ]] || : >"$job/stopped"
  read -r pid _ <"$job/process" || true
  ! alive process || kill -TERM "$pid" || true
  while running; do
    if ((SECONDS >= deadline)) && alive process; then kill -KILL -- "-$pid" || true; fi
    if ((SECONDS > deadline + 60)); then
      echo "Process $pid survives SIGKILL." >&2
      return 1
    fi
    sleep 0.05
  done
}

log() { cat "$job/earlier.log" "$job/log" 2>/dev/null || true; }

"$1" "${@:3}"
