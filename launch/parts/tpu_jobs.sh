# shellcheck shell=bash
# Jobs on the hosts: finding, following and ending them. Each function fails if a TPU is gone.

# Reads the hosts' answers into ids and states, and prints any output in them.
read_answers() {
  local host header line bytes
  ids=() states=()
  for host in $hosts; do
    # A login script may have printed something first.
    header=$(LC_ALL=C grep -an -m 1 'hs-jax-job ' "$tmp/$host.out" || echo '0:hs-jax-job none lost 0')
    line=${header%%:*}
    read -r "ids[$host]" "states[$host]" bytes <<<"${header##*hs-jax-job }"
    offsets[host]=$bytes
    ((line == 0)) || tail -n +$((line + 1)) "$tmp/$host.out" | print_output "$host"
  done
}

# Sets id to that of the job if it runs on any host, and otherwise to nothing.
find_running() {
  local host
  everywhere status_of "$1" || return 1
  read_answers
  id=''
  for host in $hosts; do
    [[ ${states[host]} != running ]] || id=${ids[host]}
  done
}

# The trainer first, since it may need its servers to reach a checkpoint.
halt() {
  on "$trainers" everywhere ask stop main "$grace_seconds" "$@" &&
    on "$servers" everywhere ask stop main "$grace_seconds" "$@"
}

# Sets outcome from the answers, and busy if a host has yet to finish. Servers never finish their main job.
judge() {
  local job=$1 host
  outcome=0 busy=''
  for host in $hosts; do
    if [[ ${ids[host]} != "$id" ]]; then
      [[ ${states[host]} != running ]] || fail "Another launch/tpu.sh has taken over $name."
      states[host]=lost
    fi
    if [[ $job == main ]] && ((host >= workers)); then
      [[ ${states[host]} != running && $busy ]] || continue
    fi
    case ${states[host]} in
      0) ;;
      running) busy=1 ;;
      stopped) fail "The job was stopped." ;;
      *) say "Worker $(label "$host"): $job ended (${states[host]})."; outcome=${states[host]/lost/1} ;;
    esac
  done
  # Judged before the rest are ended, because that makes them exit with 143 too.
  [[ $outcome == 0 || " ${states[*]} " != *" 143 "* ]] || outcome=143
}

# Prints the job's output until the hosts are done or one has failed, and ends the rest. Sets outcome.
follow() {
  local job=$1 host busy
  offsets=()
  while :; do
    everywhere news_of "$job" || return 1
    read_answers
    judge "$job"
    [[ $busy ]] || break
    [[ $outcome == 0 || $job != main ]] || break # A set-up goes on: apt must not be cut short.
    sleep "$poll_seconds"
  done
  if [[ " ${states[*]} " == *" running "* ]]; then
    halt && everywhere news_of "$job" || return 1
    read_answers
  fi
  for host in $hosts; do
    [[ ${ids[host]}/${states[host]} != "$id/2" ]] || outcome=2
  done
}

new_id() { id=$fingerprint-$(date +%s)-$$-$((++starts)); }
start_and_follow() { new_id && everywhere start "$@" && follow "$1"; }

set_up() {
  start_and_follow setup "$@" || return 1
  [[ $outcome == 0 ]] || finish 1 "Set-up failed; its output is above."
}

ship_and_set_up() {
  find_running setup || return 1
  [[ -z $id ]] || follow setup || return 1
  everywhere ship && set_up "$@"
}
