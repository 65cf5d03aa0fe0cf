#!/usr/bin/env bash
# Runs hs_jax on Cloud TPU VMs; see docs/launching.md. Written for bash 3.2, which macOS ships.
# shellcheck disable=SC2329  # `everywhere` and `on` call functions by name.
set -euo pipefail
cd "$(dirname "$0")/.."
root=. # Of the checkout, here and on the VMs.
source launch/parts/common.sh
source launch/parts/sglang.sh
source launch/parts/check.sh
source launch/parts/tpu_arguments.sh
source launch/parts/tpu_resources.sh
source launch/parts/tpu_hosts.sh
source launch/parts/tpu_jobs.sh
source launch/parts/tpu_servers.sh
source launch/parts/tpu_deletion.sh

# The variables are for tests.
poll_seconds=${_HS_JAX_POLL:-15} grace_seconds=${_HS_JAX_GRACE:-120} port=${_HS_JAX_PORT:-8476}

# A server that is gone comes back at another address, so the trainer has to save and start again.
follow_main() {
  { leave_deletion_to_worker && on "$trainers $servers" follow main; } ||
    { on "$trainers" everywhere ask stop main "$grace_seconds"; return 1; }
}

attach() {
  local tpu
  [[ $id == "$fingerprint"-* ]] ||
    refuse "$name is running another command. See it with \`launch/tpu.sh logs\`, or end it with \`launch/tpu.sh stop\`."
  say "Attaching to the running job."
  [[ $delete_when_done ]] || withdraw_deletion || return 1
  [[ $action == train ]] || existing_servers=''
  for tpu in $existing_servers; do
    is_active "$tpu" || { everywhere ask stop main "$grace_seconds"; return 1; }
    list_server "$tpu"
  done
  follow_main
}

# Takes the command to its end once, from wherever it stands. Sets outcome. Fails if a TPU is gone.
attempt() {
  secrets=()
  list_workers
  greet && find_running main || return 1
  if [[ $id ]]; then is_idle=''; attach; return; fi
  is_idle=1
  say "Setting up $workers workers."
  call_off_deletion && ship_and_set_up launch/setup.sh "$extras" || return 1
  if [[ $action == train ]]; then
    learn_share && acquire_servers && set_up_servers || return 1
  fi
  say "Starting. Ctrl-C leaves the job running, and the same command attaches again."
  compose "$@"
  new_id
  is_idle=''
  # The servers first: a trainer that is found running then always has them.
  on "$servers" everywhere start_part && everywhere start_part && follow_main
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
  local tpu addresses
  echo "# Unless it exists, and again after a pre-emption:"
  create "$name" "$type"
  echo "# On every worker, with the checkout on stdin:"
  : >"$tmp/checkout.tgz"
  ship 0
  echo "# Then, with the command and its variables on stdin:"
  remote 0 "bash $worker_script start setup ID"
  echo "#   launch/setup.sh $extras"
  ((chips == 0)) || echo "# The servers, going by the config's text. Worker 0 is asked first."
  for tpu in $(server_names); do
    create "$tpu" "$server_type"
    addresses=ADDRESS-OF-$tpu
    list_server "$tpu"
  done
  ((chips == 0)) || model=MODEL dtype=DTYPE context=TOKENS wants_ray=1
  if given .rollout.ray >/dev/null; then wants_ray=''; fi
  compose "$@"
  if ((chips)); then
    show launch/host/prepare_server.sh "$sglang" "$sglang_setup" | sed 's/^/#   /'
    ((${#mount_exports[@]} == 0)) || show "${mount_exports[@]}" | sed 's/^/#   /'
    show "${server[@]}" --host=ADDRESS | sed 's/^/#   /'
  fi
  remote 0 "bash $worker_script start main ID"
  echo "#   Variables: HS_JAX_COORDINATOR HS_JAX_PROCESSES HS_JAX_PROCESS_ID $passed_on" ${secrets[@]+"${secrets[@]%%=*}"}
  show "${trainer[@]}" | sed 's/^/#   /'
  [[ $delete_when_done ]] || return 0
  echo "# When the job has ended for good, from here or else from worker 0:"
  for tpu in "$name" $(server_names); do delete "$tpu"; done
}

check_before_billing() {
  local way_around="If only this machine has that problem, add --skip-check."
  check_run "$action" --copied --with-servers "${arguments[@]}" || true
}

launch() {
  local crashes=0 extras=tpu chips=0 wants_ray=''
  choose_runtime
  if [[ $action == train ]]; then extras=tpu,ray; check_guessed_share; fi
  [[ $action == run ]] || check_before_billing
  if [[ $dry_run ]]; then describe_launch "$@"; return; fi
  first_look
  pack
  order "$name" "$type"
  fingerprint=$(printf '%s\0' "$@" | cksum | tr -cd 0-9) starts=0
  while :; do
    await "$name" "$type"
    if ! attempt "$@"; then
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
  finish "$outcome" "Ended with status $outcome."
}

# Lists the hosts that exist. Servers may outlive their trainer.
visit() {
  first_look
  [[ $state == ACTIVE ]] || { say "$name is $state, so it has no workers."; addresses=''; }
  list_workers
  list_existing_servers
  hosts="$trainers $servers"
  [[ $trainers$servers ]] && greet
}

logs() {
  local host
  if [[ $dry_run ]]; then ask 0 log main; return; fi
  visit && everywhere ask log main || exit 1
  for host in $hosts; do print_output "$host" <"$tmp/$host.out"; done
  find_running main && say "States of the workers${servers:+, then of the servers}: ${states[*]}"
}

stop() { if [[ $dry_run ]]; then ask 0 stop main "$grace_seconds" user; else visit && halt user; fi; }

down() {
  if [[ $dry_run ]]; then delete "$name"; echo "# And likewise every $name-sglang-N."; return; fi
  first_look
  if [[ $state == ABSENT && -z $existing_servers ]]; then say "There is no $name in $zone."; return; fi
  # Lets the job write a checkpoint. A worker that does not answer must not keep the TPU alive.
  [[ $state != ACTIVE ]] || (max_ssh_failures=1 && list_workers && greet && halt user) || true
  delete_all
}

main() {
  parse "$@"
  [[ -z $dry_run ]] || { addresses=ADDRESSES; list_workers; }
  tmp=$(mktemp -d)
  trap 'rm -rf "$tmp"; warn_of_billing' EXIT
  trap 'say "Detached; a started job goes on."; exit 130' INT
  [[ $action != train && $action != sft ]] || check_paths
  check_deletion
  case $action in
    train | sft) launch hs-jax "$action" "${arguments[@]}" ;;
    run)
      ((${#arguments[@]})) || refuse "Give a command: launch/tpu.sh run OPTIONS -- COMMAND..."
      launch "${arguments[@]}"
      ;;
    logs) logs ;;
    stop) stop ;;
    down) down ;;
  esac
  exit
}

main "$@"
