# shellcheck shell=bash
# The end of a run, and --delete-when-done. This script deletes the TPUs if it is there, and otherwise worker 0 does.

patience_seconds=${_HS_JAX_PATIENCE:-600} # How long worker 0 leaves the deletion to this script.
is_idle='' # Whether the trainer's TPU is known to have no job running.

# Only a bucket is known to outlive the TPUs.
check_deletion() {
  [[ $delete_when_done ]] || return 0
  [[ $action == train || $action == sft ]] ||
    refuse "--delete-when-done is for train and sft, whose results are known to be in a bucket. Use down afterwards."
  [[ ${workdir:-} == gs://* ]] || refuse "--delete-when-done needs --workdir=gs://BUCKET/DIR. $workdir may lie on" \
    "the TPU's own disk, which would take the only copy of the results with it."
}

# Exits with status $1, at an end that this script will not start again from. The rest is a message.
finish() {
  local status=$1
  shift
  if [[ $delete_when_done ]]; then
    say "$@" "Deleting the TPUs."
    look_patiently "$name"
    delete_all
    say "Deleted. What the run stored is in $workdir."
  else
    say "$@"
  fi
  exit "$status"
}

# For a host that does not answer. A job that may be running unseen must keep its TPUs.
give_up() { if [[ $is_idle ]]; then finish 1 "$@"; else fail "$@"; fi; }

# After a look at the trainer's TPU.
delete_all() {
  local tpu left=''
  [[ $state == ABSENT ]] || delete "$name" || left=$name
  look_patiently "$name" # A running launcher may have requested servers meanwhile.
  for tpu in $existing_servers; do delete "$tpu" || left="$left $tpu"; done
  is_billed=$left
  [[ -z $left ]] || fail "Could not delete ${left# }."
}

# What an earlier job left waiting must not delete the TPUs under a new one.
call_off_deletion() { on 0 everywhere ask stop deletion 0; }

# The latest command decides, also when it only attaches.
withdraw_deletion() {
  local id # The main job keeps its own.
  on 0 find_running deletion || return 1
  [[ $id ]] || return 0
  call_off_deletion && say "Called off the deletion, since this command has no --delete-when-done."
}

leave_deletion_to_worker() {
  local host tpus=() flags=("--zone=$zone" ${project:+"--project=$project"})
  [[ $delete_when_done ]] || return 0
  for host in $servers; do tpus+=("${host_tpu[host]}"); done
  local id secrets=() passed_on='' # The main job keeps its own.
  new_id
  call_off_deletion && on 0 everywhere start deletion launch/host/delete_when_done.sh "$patience_seconds" "$workdir" \
    "${flags[@]}" -- ${tpus[@]+"${tpus[@]}"} "$name" || return 1
  remote 0 "$(show gcloud compute tpus queued-resources describe "$name" "${flags[@]}" '--format=value(state.state)')" \
    </dev/null >/dev/null 2>&1 ||
    say "Worker 0 cannot manage TPUs, so they are deleted only if this script is running. See docs/launching.md#deleting."
}
