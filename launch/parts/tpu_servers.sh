# shellcheck shell=bash
# The servers' TPUs. Each has one host with four chips, and runs one server, since libtpu gives a host's chips to one
# process. That server divides them into replicas of sglang.tensor chips.

server_port=30000 checked_on_worker=''

# Sets server_type, and mount_exports if the exports are to lie in the workdir's bucket.
check_share() {
  require_sglang
  case $type in
    v4-* | v5p-*) server_type=${type%-*}-8 ;;
    v5litepod-* | v6e-*) server_type=${type%-*}-4 ;;
    *) refuse "No TPU for servers is known beside a $type. Run your own and set sglang.servers, or set sglang.chips=0." ;;
  esac
  ((chips % 4 == 0 && 4 % tensor == 0)) || refuse "Servers get hosts of 4 chips, so sglang.chips=$chips must be a" \
    "multiple of 4, and sglang.tensor=$tensor must be 1, 2 or 4."
  [[ -z $exports || $exports == /* ]] ||
    refuse "sglang.exports=$exports must be the absolute path of a mount that all VMs share. Or leave it out."
  mount_exports=()
  if [[ -z $exports && $workdir == gs://* ]]; then
    exports=${_HS_JAX_MOUNTS:-/mnt}/hs-jax-exports-$(cksum <<<"$workdir" | tr -cd 0-9)
    mount_exports=(launch/host/mount.sh "${workdir%/}/exports" "$exports")
  fi
}

server_names() {
  local n
  for ((n = 0; n < chips / 4; n++)); do echo "$name-sglang-$n"; done
}

# Asks worker 0, which has a Python by now. That also finds a mistake in the config before a server is billed.
learn_share() {
  on 0 start_and_follow share python -m hs_jax.cli.share "${arguments[@]}" || return 1
  [[ $outcome == 0 ]] || finish "$outcome" "Could not read the config."
  offsets=()
  on 0 everywhere news_of share || return 1
  read_share <"$tmp/0.out"
  ((chips)) || return 0
  (check_share) || finish 2 "No server was requested."
  check_share
  # This machine may not have been able to, and the trainer would do so only when the servers are billed too.
  [[ -z $skip_check$checked_on_worker ]] || return 0
  on 0 start_and_follow check python -m hs_jax.cli.check train --with-servers "${arguments[@]}" || return 1
  [[ $outcome == 0 ]] || finish "$outcome" "No server was requested."
  checked_on_worker=1
}

acquire_servers() {
  local tpu
  look_again "$name"
  for tpu in $existing_servers; do
    server_names | grep -x "$tpu" >/dev/null && continue
    say "Deleting $tpu, which this config has no use for."
    delete "$tpu" || fail "Could not delete $tpu."
  done
  for tpu in $(server_names); do look_patiently "$tpu" && order "$tpu" "$server_type"; done
  for tpu in $(server_names); do await "$tpu" "$server_type" && list_server "$tpu"; done
}

set_up_servers() {
  ((chips)) || return 0
  say "Setting up $((chips / 4)) servers."
  on "$servers" everywhere ask stop main "$grace_seconds" || return 1 # They outlive a pre-empted trainer.
  on "$servers" ship_and_set_up launch/host/prepare_server.sh "$sglang" "$sglang_setup" || return 1
  ((${#mount_exports[@]} == 0)) || on "0 $servers" set_up "${mount_exports[@]}"
}

# Sets trainer, server and secrets, for the command in the arguments. Every start has new tokens.
compose() {
  local host urls=''
  trainer=("$@") secrets=()
  if ((chips)); then
    for host in $servers; do urls=$urls,http://${host_address[host]}:$server_port; done
    trainer+=(--config.sglang.servers="${urls#,}" --config.sglang.exports="$exports")
    secrets+=("HS_JAX_TOKEN=$(new_token)")
    # While weights are swapped there are two copies, hence the room.
    server_command tpu --device=tpu --tp-size=4 --dp-size=$((4 / tensor)) --page-size=128 --mem-fraction-static=0.7 \
      --port=$server_port
  fi
  if [[ $wants_ray ]]; then
    trainer=(launch/host/with_ray.sh "${host_address[*]:0:workers}" "${trainer[@]}")
    secrets+=("RAY_AUTH_TOKEN=$(new_token)")
  fi
}

start_part() {
  if (($1 < workers)); then
    start "$1" main "${trainer[@]}"
  else
    [[ -z $wants_ray ]] || unset 'secrets[1]' # Ray's. This runs in a subshell.
    start "$1" main "${server[@]}" --host="${host_address[$1]}"
  fi
}
