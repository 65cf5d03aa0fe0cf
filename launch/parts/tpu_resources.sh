# shellcheck shell=bash
# Queued resources: the trainer's, and one for each server. A function's first argument names one.

is_billed='' # Whether any of them existed at the last look, or has been requested since.

warn_of_billing() {
  [[ -z $is_billed ]] ||
    say "TPUs are billed until: launch/tpu.sh down --name=$name --zone=$zone${project:+ --project=$project}"
}

tpus() {
  set -- gcloud compute tpus "$@" --zone="$zone" ${project:+"--project=$project"} --quiet
  if [[ $dry_run ]]; then show "$@"; else "$@"; fi
}

create() {
  tpus queued-resources create "$1" --node-id="$1" --accelerator-type="$2" --runtime-version="$runtime" \
    ${create_flags[@]+"${create_flags[@]}"}
}

delete() { tpus queued-resources delete "$1" --force; }

# Sets state, initiator, actual_type, addresses if the TPU exists, existing_servers and is_billed.
# It lists, since a failed `describe` could mean either no resource or no network.
look() {
  local rows node
  local fields='name.basename(),state.state,state.stateInitiator,tpu.nodeSpec[0].node.acceleratorType.basename()'
  rows=$(tpus queued-resources list --format="value($fields)" 2>"$tmp/error" </dev/null) || return 1
  rows=$(tr '\t' '|' <<<"$rows")
  existing_servers=$(sed -n "s/^\($name-sglang-[0-9][0-9]*\)|.*/\1/p" <<<"$rows")
  is_billed=$(sed -En "/\|DELETING\|/d; s/^$name(-sglang-[0-9]+)?\|.*/1/p" <<<"$rows")
  IFS='|' read -r _ state initiator actual_type <<<"$(grep "^$1|" <<<"$rows" || echo '|ABSENT')"
  [[ $state == ACTIVE ]] || return 0
  node=$(tpus tpu-vm describe "$1" --format='value(state,networkEndpoints[].ipAddress)' 2>"$tmp/error" </dev/null) ||
    return 1
  read -r node addresses <<<"$node"
  case $node in
    READY) ;;
    PREEMPTED | TERMINATED) state=SUSPENDED ;;
    *) state=NODE_$node ;;
  esac
}

first_look() {
  command -v gcloud >/dev/null || refuse "gcloud is not installed. Install the Google Cloud CLI, then: gcloud auth login"
  look "$name" || fail "gcloud failed: $(cat "$tmp/error")"
}

look_patiently() {
  until look "$1"; do
    say "gcloud failed; trying again. $(cat "$tmp/error")"
    sleep "$poll_seconds"
  done
}

# A TPU that somebody deleted on purpose must not come back.
look_again() {
  local hint=''
  [[ -z $delete_when_done || $1 != "$name" ]] ||
    hint=" If it did that itself at the job's end, the output is in $workdir/launch.log."
  look_patiently "$1"
  case $state/$initiator in ABSENT/* | DELETING/* | SUSPEND*/USER) fail "$1 was deleted.$hint" ;; esac
}

is_active() {
  look_again "$1"
  [[ $state == ACTIVE ]] || { say "$1 was pre-empted or is under repair ($state)."; return 1; }
}

request() {
  [[ $state == ABSENT ]] || delete "$1" || fail "Could not delete what is left of $1."
  say "Requesting $1, a $2."
  is_billed=1 # Even a request that seems to fail may have arrived.
  if create "$@"; then
    [[ $1 != "$name" ]] || is_idle=1
    return 0
  fi
  # A trainer of this name may be somebody else's, whose request was quicker.
  [[ $1 == "$name" ]] || finish 1 "Could not request $1."
  fail "Could not request $1."
}

# After a look: requests a TPU of type $2 unless there is one, or one on its way.
order() {
  case $state in
    ABSENT | FAILED | SUSPENDED) request "$@" ;;
    *) [[ ${actual_type:-$2} == "$2" ]] || refuse "$1 is a $actual_type, not a $2. Choose another --name." ;;
  esac
}

await() {
  local shown=''
  while look_again "$1" && [[ $state != ACTIVE ]]; do
    case $state in
      SUSPENDED) request "$@"; continue ;;
      FAILED)
        finish 1 "The request for $1 failed:" \
          "$(tpus queued-resources describe "$1" --format='value(state.failedData.error.message)')"
        ;;
    esac
    [[ $state == "$shown" ]] || say "$1 is $state."
    shown=$state
    sleep "$poll_seconds"
  done
}
