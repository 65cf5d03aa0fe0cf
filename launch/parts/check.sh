# shellcheck shell=bash
# Checks a command line of hs-jax with whatever this machine has, and installs nothing.

skip_check=''

# Runs Python $1 on the checkout's own code. A plugin that imports JAX must not take the accelerators.
on_checkout() { PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} JAX_PLATFORMS=cpu "$@" </dev/null >/dev/null; }

# Takes the arguments of `python -m hs_jax.cli.check`, and exits for a mistake. Fails if no Python here can run that.
check_run() {
  local python status=0 venv=${VENV:-.venv}
  [[ -z $skip_check ]] || return 0
  [[ $venv == /* ]] || venv=$root/$venv
  for python in "$venv/bin/python" python3 python; do
    on_checkout "$python" -c 'import hs_jax.cli.check' 2>/dev/null || continue
    on_checkout "$python" -m hs_jax.cli.check "$@" || status=$?
    ((status)) || return 0
    say "Nothing was started.${way_around:+ $way_around}"
    exit "$status"
  done
  check_keys "$@"
  say "NOT checked: the config, its tasks and its plugins, since no Python here has hs_jax's packages." \
    "launch/setup.sh installs them."
  return 1
}

# Without Python, the manual's table still knows every key.
check_keys() {
  local argument key table=$root/docs/configuration.md
  [[ -f $table ]] || return 0
  for argument; do
    [[ $argument == --config.* ]] || continue
    key=${argument%%=*} key=${key#--config.}
    grep -qF "| \`$key\` |" "$table" || refuse "Unknown config key $key. docs/configuration.md lists all keys."
  done
}
