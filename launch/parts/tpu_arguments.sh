# shellcheck shell=bash
# The command line of tpu.sh, and what can be refused before anything is billed.

usage() {
  cat <<'END'
launch/tpu.sh train|sft OPTIONS [--config=NAME|FILE] --workdir=gs://BUCKET/DIR [--config.a.b=VALUE ...] [--change]
launch/tpu.sh run OPTIONS -- COMMAND...     any command, on every worker
launch/tpu.sh logs|stop|down OPTIONS        print the output | end the job | end it and delete the TPUs

  --name=NAME --zone=ZONE   the queued resource and its TPU; always required
  --type=TYPE               such as v5p-32; required to start a job
  --project=PROJECT         default: gcloud's
  --spot                    ask for Spot VMs
  --runtime=VERSION         default: the one that fits the type
  --create-flag=FLAG        a further flag for `queued-resources create`; may be repeated
  --internal-ip             connect to the workers' internal addresses
  --env=NAME                pass this variable on, as HF_TOKEN is; may be repeated
  --restarts=N              restarts after crashes in a row; default: 3
  --sglang-python=PATH      the servers' Python, which has SGLang-JAX
  --sglang-image=IMAGE      or a Docker image whose python3 has it
  --sglang-setup=COMMAND    runs on each server's VM first, to make that Python, say
  --sglang-flag=FLAG        a further flag for the servers; may be repeated
  --delete-when-done        delete the TPUs when train or sft has ended for good
  --skip-check              do not load the config and its tasks here first
  --dry-run                 check, print the gcloud commands, and run none

The checkout is copied with links followed, and without runs, dist and hidden top-level names.

`run` restarts only after a pre-emption. A stopping worker has two minutes to save.

The values of variables appear in no command line or log. A server's Docker image gets only HF_TOKEN and SGLANG_*.
JAX_PLATFORMS and the variables for compiling without a TPU are refused.

With --delete-when-done, the TPUs are deleted after success, a mistake, a failed set-up or the last allowed crash, but
not after a pre-emption or `stop`. Attaching without the flag calls it off. If this script is no longer running,
worker 0 deletes them ten minutes after a success or a mistake, and saves its output as the workdir's launch.log. Its
service account must be allowed to delete TPUs. After a crash they then stay billed, as do the servers if the trainer
is pre-empted.
END
}

parse() {
  action=${1:-} name='' zone='' type='' project='' runtime='' restarts=3 dry_run='' internal_ip='' sglang_setup=''
  delete_when_done='' arguments=() create_flags=() passed_on=${HF_TOKEN:+HF_TOKEN}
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
      --sglang-python=* | --sglang-image=* | --sglang-flag=*) take_sglang_option "$1" ;;
      --sglang-setup=*) sglang_setup=${1#*=} ;;
      --delete-when-done) delete_when_done=1 ;;
      --skip-check) skip_check=1 ;;
      --dry-run) dry_run=1 ;;
      -h | --help) usage; exit 0 ;;
      --) shift; arguments+=("$@"); break ;;
      --config | --config[=.]* | --workdir | --workdir=* | --change)
        [[ $action != run ]] || refuse "Put the command and its arguments after --."
        keep_for_hs_jax "$@" || shift
        ;;
      *) refuse "Unknown argument ${1%%=*}. Options are written --name=VALUE; see launch/tpu.sh --help." ;;
    esac
    shift
  done
  local label='^[a-z]([-a-z0-9]*[a-z0-9])?$'
  [[ $name =~ $label ]] || refuse "Give --name=NAME, in lower-case letters, digits and hyphens."
  [[ $name != *-sglang-[0-9]* ]] || refuse "Names like $name are those of servers. Give the trainer's --name."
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
  [[ $type != *+* ]] || refuse "Give only the trainer's TPU: --type=${type%%+*}. Those of the servers follow from sglang.chips."
  [[ -z $runtime ]] || return 0
  case $type in
    v[234]-*) runtime='tpu-ubuntu2204-base' ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) refuse "No runtime is known for $type. Use v4-N, v5litepod-N (v5e), v5p-N or v6e-N, or give --runtime." ;;
  esac
}

# Finds now what would otherwise fail after hours in the queue.
check_paths() {
  local argument value
  workdir=''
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

# The value of the last --config$1=VALUE.
given() {
  local argument status=1 value=''
  for argument in "${arguments[@]}"; do
    [[ $argument != "--config$1="* ]] || value=${argument#*=} status=0
  done
  echo "$value"
  return $status
}

# This machine may have no Python, so this reads a key off the overrides, or else off the text of the config and of
# those that it builds on, with ? for an expression. It only refuses early and serves --dry-run: worker 0 decides.
guess() {
  local config value literal='^([0-9]+|"[^"]*")$'
  given ".$1" >/dev/null && { given ".$1"; return; }
  config=$(given '') || return 0
  for _ in 1 2 3 4 5; do
    [[ $config == *.py ]] || config=configs/$config.py
    [[ -f $config ]] || return 0
    value=$(sed -n "s/  #.*//; s/^ *config\.$1 = //p" "$config" | tail -n 1)
    [[ -z $value ]] || { if [[ $value =~ $literal ]]; then echo "${value//\"/}"; else echo '?'; fi; return; }
    config=$(sed -n 's/.*load_config("\([^"]*\)").*/\1/p' "$config" | tail -n 1)
  done
}

check_guessed_share() {
  chips=$(guess sglang.chips) tensor=$(guess sglang.tensor) exports=$(guess sglang.exports)
  case $chips in '' | 0* | *[!0-9]*) chips=0 ;; esac
  case $tensor in '' | 0* | *[!0-9]*) tensor=1 ;; esac
  [[ -z $(guess sglang.servers) && $exports != '?' ]] || chips=0
  ((chips == 0)) || check_share
}
