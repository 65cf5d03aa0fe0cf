#!/usr/bin/env bash
# Runs hs_jax on Cloud TPU VMs; see docs/launching.md. Written for bash 3.2, which macOS ships.
# shellcheck disable=SC2329  # `everywhere` calls functions by name.
set -euo pipefail
cd "$(dirname "$0")/.."

usage() {
  cat <<'END'
launch/tpu.sh train|sft OPTIONS --config=NAME|FILE --workdir=gs://BUCKET/DIR [--config.a.b=VALUE ...]
launch/tpu.sh run OPTIONS -- COMMAND...     any command, on every worker
launch/tpu.sh logs|stop|down OPTIONS        print the output | end the job | end it and delete the TPU

  --name=NAME --zone=ZONE   the queued resource and its TPU; always required
  --type=TYPE               such as v5p-32; required to start a job
  --project=PROJECT         default: gcloud's
  --spot                    ask for Spot VMs
  --runtime=VERSION         default: the one that fits the type
  --create-flag=FLAG        a further flag for `queued-resources create`; may be repeated
  --internal-ip             connect to the workers' internal addresses
  --env=NAME                pass this variable on, as HF_TOKEN is; may be repeated
  --restarts=N              restarts after crashes in a row; default: 3
  --dry-run                 print the gcloud commands, and run none
END
}

# These make libtpu compile for a TPU that is not there, and would hide one that is.
offline="JAX_PLATFORMS TPU_SKIP_MDS_QUERY TPU_WORKER_HOSTNAMES TPU_WORKER_ID TPU_ACCELERATOR_TYPE TPU_LIBRARY_PATH"
offline="$offline ALLOW_MULTIPLE_LIBTPU_LOAD"
for variable in $offline; do unset "$variable"; done

# The variables are for tests.
poll_seconds=${_HS_JAX_POLL:-15} grace_seconds=${_HS_JAX_GRACE:-120} port=${_HS_JAX_PORT:-8476}
max_ssh_failures=10
worker_script=hs-jax/code/launch/tpu_worker.sh

say() { echo "tpu.sh: $*" >&2; }
refuse() { say "$@"; exit 2; }
fail() { say "$@"; exit 1; }

# ---- Arguments

parse() {
  action=${1:-} name='' zone='' type='' project='' runtime='' restarts=3 dry_run='' internal_ip=''
  arguments=() create_flags=() passed_on=${HF_TOKEN:+HF_TOKEN}
  case $action in
    train | sft | run | logs | stop | down) shift ;;
    -h | --help) usage; exit 0 ;;
    *) usage >&2; exit 2 ;;
  esac
  while (($#)); do
    case $1 in
      --name=*) name=${1#*=} ;;
      --zone=*) zone=${1#*=} ;;
      --type=*) type=${1#*=} ;;
      --project=*) project=${1#*=} ;;
      --runtime=*) runtime=${1#*=} ;;
      --restarts=*) restarts=${1#*=} ;;
      --spot) create_flags+=(--spot) ;;
      --create-flag=*) create_flags+=("${1#*=}") ;;
      --internal-ip) internal_ip=1 ;;
      --env=*) pass_on "${1#*=}" ;;
      --dry-run) dry_run=1 ;;
      -h | --help) usage; exit 0 ;;
      --) shift; arguments+=("$@"); break ;;
      --config | --config[=.]* | --workdir | --workdir=*)
        [[ $action != run ]] || refuse "Put the command and its arguments after --."
        if [[ $1 == *=* ]]; then
          arguments+=("$1")
        else
          [[ $# -gt 1 && $2 != --* ]] || refuse "$1 needs a value: $1=VALUE."
          arguments+=("$1=$2")
          shift
        fi
        ;;
      *) refuse "Unknown argument ${1%%=*}. Options are written --name=VALUE; see launch/tpu.sh --help." ;;
    esac
    shift
  done
  local label='^[a-z]([-a-z0-9]*[a-z0-9])?$'
  [[ $name =~ $label ]] || refuse "Give --name=NAME, in lower-case letters, digits and hyphens."
  [[ $zone ]] || refuse "Give --zone=ZONE, such as us-east5-a."
  case $restarts in '' | *[!0-9]* | 0?*) refuse "--restarts takes a whole number." ;; esac
}

pass_on() {
  case $1 in '' | [0-9]* | *[!A-Za-z0-9_]*) refuse "--env takes only a name. Export the variable first." ;; esac
  [[ " $offline " != *" $1 "* ]] || refuse "$1 is for compiling without a TPU, and is never passed on."
  printenv "$1" >/dev/null || refuse "--env=$1: that variable is not exported."
  passed_on="$passed_on $1"
}

choose_runtime() {
  [[ $type ]] || refuse "Give --type=TYPE, such as v5p-32."
  [[ -z $runtime ]] || return 0
  case $type in
    v[234]-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) refuse "No runtime is known for $type. Use v4-N, v5litepod-N (v5e), v5p-N or v6e-N, or give --runtime." ;;
  esac
}

# Finds now what would otherwise fail after hours in the queue.
check_paths() {
  local argument value workdir=''
  for argument in ${arguments[@]+"${arguments[@]}"}; do
    value=${argument#*=}
    case $argument in
      --workdir=*) workdir=$value ;;
      --config*=*)
        [[ -e $value ]] || continue
        case ${value#./} in
          /*) say "$value is not copied: the workers need it at the same path." ;;
          .* | runs/* | dist/*) refuse "$value is not copied to the workers. Link it into the checkout: ln -s PATH NAME." ;;
        esac
        ;;
    esac
  done
  case $workdir in
    gs://?*) ;;
    /*) say "$workdir must be a mount that all workers share. Their own disks go with the TPU." ;;
    *) refuse "Give --workdir=gs://BUCKET/DIR, or the absolute path of a mount that all workers share." ;;
  esac
}

# ---- The queued resource

tpus() {
  set -- gcloud compute tpus "$@" --zone="$zone" ${project:+"--project=$project"} --quiet
  if [[ $dry_run ]]; then show "$@"; else "$@"; fi
}

show() {
  local word line='' quote="'\\''"
  for word; do
    case $word in '' | *[!A-Za-z0-9_./:=,@-]*) word="'${word//\'/$quote}'" ;; esac
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

create() {
  tpus queued-resources create "$name" --node-id="$name" --accelerator-type="$type" --runtime-version="$runtime" \
    ${create_flags[@]+"${create_flags[@]}"}
}

delete() { tpus queued-resources delete "$name" --force; }

# Sets state, initiator, actual_type and, if the TPU exists, workers and coordinator.
# It lists, since a failed `describe` could mean either no resource or no network.
look() {
  local rows node addresses
  local fields='name.basename(),state.state,state.stateInitiator,tpu.nodeSpec[0].node.acceleratorType.basename()'
  rows=$(tpus queued-resources list --format="value($fields)" 2>"$tmp/error" </dev/null) || return 1
  IFS='|' read -r _ state initiator actual_type <<<"$(tr '\t' '|' <<<"$rows" | grep "^$name|" || echo '|ABSENT')"
  [[ $state == ACTIVE ]] || return 0
  node=$(tpus tpu-vm describe "$name" --format='value(state,networkEndpoints[].ipAddress)' 2>"$tmp/error" </dev/null) ||
    return 1
  read -r node addresses <<<"$node"
  case $node in
    READY) workers=$(($(tr ';' ' ' <<<"$addresses" | wc -w))) coordinator=${addresses%%;*}:$port ;;
    PREEMPTED | TERMINATED) state=SUSPENDED ;;
    *) state=NODE_$node ;;
  esac
}

first_look() {
  command -v gcloud >/dev/null || refuse "gcloud is not installed. Install the Google Cloud CLI, then: gcloud auth login"
  look || fail "gcloud failed: $(cat "$tmp/error")"
}

# Waits out a lost network. A TPU that somebody deleted on purpose must not come back.
look_again() {
  until look; do
    say "gcloud failed; trying again. $(cat "$tmp/error")"
    sleep "$poll_seconds"
  done
  case $state/$initiator in ABSENT/* | DELETING/* | SUSPEND*/USER) fail "$name was deleted." ;; esac
}

request() {
  [[ $state == ABSENT ]] || delete || fail "Could not delete what is left of $name."
  say "Requesting $name, a $type."
  create || fail "Could not request $name."
  look_again
}

acquire() {
  local shown=''
  case $state in ABSENT | FAILED) request ;; esac
  while [[ $state != ACTIVE ]]; do
    case $state in
      SUSPENDED) request; continue ;;
      FAILED) fail "The request failed: $(tpus queued-resources describe "$name" --format='value(state.failedData.error.message)')" ;;
    esac
    [[ $state == "$shown" ]] || say "$name is $state."
    shown=$state
    sleep "$poll_seconds"
    look_again
  done
}

# ---- The workers. Each function takes a worker's number first.

remote() {
  tpus tpu-vm ssh "$name" --worker="$1" --command="$2" ${internal_ip:+--internal-ip} \
    --ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=15
}

ask() { remote "$1" "test ! -f $worker_script || bash $worker_script ${*:2}"; }
status_of() { ask "$1" status "$2"; }
news_of() { ask "$1" status "$2" "${offsets[$1]:-0}"; }

ship() {
  local unpack='rm -rf new && mkdir new && tar -xzf - -C new && rm -rf code && mv new code'
  remote "$1" "mkdir -p hs-jax && cd hs-jax && $unpack" <"$tmp/checkout.tgz"
}

# The command and the secrets travel on stdin, where no shell parses them and no process list shows them.
start() {
  local worker=$1 job=$2 variable
  shift 2
  {
    printf '%s\0' "HS_JAX_COORDINATOR=$coordinator" "HS_JAX_PROCESSES=$workers" "HS_JAX_PROCESS_ID=$worker"
    for variable in $passed_on; do
      printf '%s=' "$variable"
      printenv "$variable" | { IFS= read -rd '' value || printf '%s\0' "${value%?}"; }
    done
    printf '%s\0' -- "$@" end
  } | remote "$worker" "bash $worker_script start $job $id"
}

# Calls a function for all workers at once, into $tmp/N.out, until each has succeeded. Fails if the TPU is gone.
everywhere() {
  local worker pending failed failures=0 pids=()
  pending=$(seq 0 $((workers - 1)))
  while :; do
    for worker in $pending; do
      "$1" "$worker" "${@:2}" </dev/null >"$tmp/$worker.out" 2>"$tmp/$worker.err" &
      pids[worker]=$!
    done
    failed=''
    for worker in $pending; do wait "${pids[worker]}" || failed="$failed $worker"; done
    [[ $failed ]] || return 0
    pending=$failed worker=${failed##* }
    look_again
    [[ $state == ACTIVE ]] || return 1
    ((++failures < max_ssh_failures)) || fail "Giving up on worker $worker: $(cat "$tmp/$worker.err")"
    say "No answer from worker $worker; trying again. $(tail -n 1 "$tmp/$worker.err")"
    sleep "$poll_seconds"
  done
}

# gcloud makes and uploads its ssh key on first use, which must not happen several times at once.
greet() {
  local workers=1
  everywhere remote true
}

# ---- Jobs

print_output() { if (($1)); then LC_ALL=C sed "s/^/[$1] /"; else cat; fi; }

# Reads the workers' answers into ids and states, and prints any output in them.
read_answers() {
  local worker header line bytes
  ids=() states=()
  for ((worker = 0; worker < workers; worker++)); do
    # A login script may have printed something first.
    header=$(LC_ALL=C grep -an -m 1 'hs-jax-job ' "$tmp/$worker.out" || echo '0:hs-jax-job none lost 0')
    line=${header%%:*}
    read -r "ids[$worker]" "states[$worker]" bytes <<<"${header##*hs-jax-job }"
    offsets[worker]=$bytes
    ((line == 0)) || tail -n +$((line + 1)) "$tmp/$worker.out" | print_output "$worker"
  done
}

# Sets id to that of the job if it runs on any worker, and otherwise to nothing.
find_running() {
  local worker
  everywhere status_of "$1" || return 1
  read_answers
  id=''
  for ((worker = 0; worker < workers; worker++)); do
    [[ ${states[worker]} != running ]] || id=${ids[worker]}
  done
}

# Prints the job's output until all workers are done or one has failed, and ends the rest. Sets outcome.
follow() {
  local job=$1 worker
  offsets=()
  while :; do
    everywhere news_of "$job" || return 1
    read_answers
    outcome=0
    for ((worker = 0; worker < workers; worker++)); do
      if [[ ${ids[worker]} != "$id" ]]; then
        [[ ${states[worker]} != running ]] || fail "Another launch/tpu.sh has taken over $name."
        states[worker]=lost
      fi
      case ${states[worker]} in
        0 | running) ;;
        stopped) fail "The job was stopped." ;;
        *) say "Worker $worker: $job ended (${states[worker]})."; outcome=${states[worker]/lost/1} ;;
      esac
    done
    # Judged before the rest are ended, because that makes them exit with 143 too.
    [[ " ${states[*]} " != *" 143 "* ]] || outcome=143
    if [[ " ${states[*]} " != *" running "* ]]; then break; fi
    if [[ $outcome != 0 && $job != setup ]]; then # apt must not be cut short.
      everywhere ask stop "$job" "$grace_seconds" && everywhere news_of "$job" || return 1
      read_answers
      break
    fi
    sleep "$poll_seconds"
  done
  for ((worker = 0; worker < workers; worker++)); do
    [[ ${ids[worker]}/${states[worker]} != "$id/2" ]] || outcome=2
  done
}

start_and_follow() {
  id=$fingerprint-$(date +%s)-$$-$((++starts))
  everywhere start "$@" && follow "$1"
}

# Takes the command to its end once, from wherever it stands. Sets outcome. Fails if the TPU is gone.
attempt() {
  greet && find_running main || return 1
  if [[ $id ]]; then
    [[ $id == "$fingerprint"-* ]] ||
      refuse "$name is running another command. See it with \`launch/tpu.sh logs\`, or end it with \`launch/tpu.sh stop\`."
    say "Attaching to the running job."
    follow main
    return
  fi
  find_running setup || return 1
  [[ -z $id ]] || follow setup || return 1
  say "Setting up $workers workers."
  everywhere ship && start_and_follow setup launch/setup.sh tpu || return 1
  [[ $outcome == 0 ]] || fail "Set-up failed; its output is above. $still_billed"
  say "Starting. Ctrl-C leaves the job running, and the same command attaches again."
  start_and_follow main "$@"
}

# Packed once, so that edits made during a run do not slip in at a restart.
pack() {
  local entry entries=()
  for entry in *; do [[ $entry == runs || $entry == dist ]] || entries+=("./$entry"); done
  COPYFILE_DISABLE=1 tar -czhf "$tmp/checkout.tgz" --exclude=__pycache__ "${entries[@]}" ||
    fail "Could not pack the checkout."
  say "The checkout packs to $(($(wc -c <"$tmp/checkout.tgz") / 1024)) KB."
}

describe_launch() {
  echo "# Unless it exists, and again after a pre-emption:"
  create
  echo "# On every worker, with the checkout on stdin:"
  : >"$tmp/checkout.tgz"
  ship 0
  echo "# Then, with the command and its variables on stdin:"
  remote 0 "bash $worker_script start setup ID"
  echo "#   launch/setup.sh tpu"
  remote 0 "bash $worker_script start main ID"
  echo "#   Variables: HS_JAX_COORDINATOR HS_JAX_PROCESSES HS_JAX_PROCESS_ID $passed_on"
  show "$@" | sed 's/^/#   /'
}

launch() {
  local crashes=0
  choose_runtime
  if [[ $dry_run ]]; then describe_launch "$@"; return; fi
  first_look
  case $state in
    ABSENT | FAILED | SUSPENDED) ;;
    *) [[ ${actual_type:-$type} == "$type" ]] || refuse "$name is a $actual_type, not a $type. Choose another --name." ;;
  esac
  pack
  fingerprint=$(printf '%s\0' "$@" | cksum | tr -cd 0-9) starts=0
  while :; do
    acquire
    if ! attempt "$@"; then
      say "$name was pre-empted or is under repair ($state)."
      crashes=0
    elif [[ $action == run || $outcome == 0 || $outcome == 2 ]]; then
      break
    elif [[ $outcome == 143 ]]; then
      say "The job got SIGTERM. Restarting."
      crashes=0
    elif ((++crashes > restarts)); then
      say "The job crashed $crashes times in a row."
      break
    else
      say "The job crashed. Restart $crashes of $restarts."
    fi
  done
  say "Ended with status $outcome. $still_billed"
  exit "$outcome"
}

# Calls the worker's script on every worker of a TPU that should exist already.
visit() {
  if [[ $dry_run ]]; then ask 0 "$@"; exit; fi
  first_look
  [[ $state == ACTIVE ]] || fail "$name is $state, so it has no workers."
  if ! { greet && everywhere ask "$@"; }; then fail "$name is $state."; fi
}

logs() {
  local worker
  visit log main
  for ((worker = 0; worker < workers; worker++)); do print_output "$worker" <"$tmp/$worker.out"; done
  find_running main && say "States of the workers: ${states[*]}"
}

down() {
  if [[ -z $dry_run ]]; then
    first_look
    if [[ $state == ABSENT ]]; then say "There is no $name in $zone."; return; fi
    # Lets the job write a checkpoint. A worker that does not answer must not keep the TPU alive.
    [[ $state != ACTIVE ]] || (max_ssh_failures=1 && greet && everywhere ask stop main "$grace_seconds" user) || true
  fi
  delete
}

main() {
  parse "$@"
  still_billed="The TPU is billed until: launch/tpu.sh down --name=$name --zone=$zone${project:+ --project=$project}"
  tmp=$(mktemp -d)
  trap 'rm -rf "$tmp"' EXIT
  trap 'say "Detached; a started job goes on. $still_billed"; exit 130' INT
  case $action in
    train | sft) check_paths; launch hs-jax "$action" "${arguments[@]}" ;;
    run)
      ((${#arguments[@]})) || refuse "Give a command: launch/tpu.sh run OPTIONS -- COMMAND..."
      launch "${arguments[@]}"
      ;;
    logs) logs ;;
    stop) visit stop main "$grace_seconds" user ;;
    down) down ;;
  esac
  exit
}

main "$@"
