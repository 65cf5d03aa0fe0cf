# shellcheck shell=bash
# The VMs, by number: first the trainer's workers, then the servers. `hosts` lists those that a call goes to.

max_ssh_failures=10
worker_script=hs-jax/code/launch/tpu_worker.sh

# Starts the table anew, with the workers of the TPU that was last looked at.
list_workers() {
  local address
  host_tpu=() host_address=() trainers='' servers=''
  for address in ${addresses//;/ }; do
    trainers="$trainers ${#host_tpu[@]}" host_tpu+=("$name") host_address+=("$address")
  done
  workers=${#host_tpu[@]} hosts=$trainers
}

list_server() { servers="$servers ${#host_tpu[@]}" host_tpu+=("$1") host_address+=("$addresses"); }

list_existing_servers() {
  local tpu
  for tpu in $existing_servers; do
    look_patiently "$tpu"
    if [[ $state == ACTIVE ]]; then list_server "$tpu"; else say "$tpu is $state."; fi
  done
}

on() {
  local hosts=$1
  "${@:2}"
}

# Calls a function for all hosts at once, into $tmp/N.out, until each has succeeded. Fails if a TPU is gone.
everywhere() {
  local host pending=$hosts failed failures=0 pids=() checked
  while :; do
    for host in $pending; do
      "$1" "$host" "${@:2}" </dev/null >"$tmp/$host.out" 2>"$tmp/$host.err" &
      pids[host]=$!
    done
    failed='' checked=''
    for host in $pending; do wait "${pids[host]}" || failed="$failed $host"; done
    [[ $failed ]] || return 0
    for host in $failed; do
      [[ ${host_tpu[host]} == "$checked" ]] || is_active "${host_tpu[host]}" || return 1
      checked=${host_tpu[host]}
    done
    pending=$failed
    ((++failures < max_ssh_failures)) || give_up "Giving up on worker $(label "$host"): $(cat "$tmp/$host.err")"
    say "No answer from worker $(label "$host"); trying again. $(tail -n 1 "$tmp/$host.err")"
    sleep "$poll_seconds"
  done
}

# gcloud makes and uploads its ssh key on first use, which must not happen several times at once.
greet() { on 0 everywhere remote true; }

# ---- Each of these takes a host's number first.

label() { if (($1 < workers)); then echo "$1"; else echo "${host_tpu[$1]#"$name"-}"; fi; }
print_output() { if (($1 || !workers)); then LC_ALL=C sed "s/^/[$(label "$1")] /"; else cat; fi; }

remote() {
  tpus tpu-vm ssh "${host_tpu[$1]}" --worker=$(($1 < workers ? $1 : 0)) --command="$2" ${internal_ip:+--internal-ip} \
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
  local host=$1 job=$2 variable
  shift 2
  {
    ((host >= workers)) ||
      printf '%s\0' "HS_JAX_COORDINATOR=${host_address[0]}:$port" "HS_JAX_PROCESSES=$workers" "HS_JAX_PROCESS_ID=$host"
    for variable in $passed_on; do
      printf '%s=' "$variable"
      printenv "$variable" | { IFS= read -rd '' value || printf '%s\0' "${value%?}"; }
    done
    printf '%s\0' ${secrets[@]+"${secrets[@]}"} -- "$@" end
  } | remote "$host" "bash $worker_script start $job $id"
}
