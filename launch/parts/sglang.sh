# shellcheck shell=bash
# The user's SGLang, the share of the hardware that the config gives it, and the command of one server.

sglang='' sglang_flags=() # The first is python:PATH or image:IMAGE.

take_sglang_option() {
  case $1 in
    --sglang-flag=*) sglang_flags+=("${1#*=}") ;;
    *=) refuse "${1%=} needs a value." ;;
    *)
      [[ -z $sglang ]] || refuse "Give only one --sglang-python or --sglang-image."
      sglang=${1#--sglang-}
      sglang=${sglang/=/:}
      ;;
  esac
}

require_sglang() {
  [[ $sglang ]] || refuse "The config gives $chips chips to SGLang servers. Name your SGLang with --sglang-python=PATH or" \
    "--sglang-image=IMAGE (see docs/launching.md), or do without: --config.sglang.chips=0."
}

# Reads what `python -m hs_jax.cli.share` printed.
# shellcheck disable=SC2034  # Only tpu.sh starts Ray.
read_share() {
  local line
  chips='' routes=''
  while IFS= read -r line; do
    case $line in
      share.chips=*) chips=${line#*=} ;;
      share.tensor=*) tensor=${line#*=} ;;
      share.model=*) model=${line#*=} ;;
      share.dtype=*) dtype=${line#*=} ;;
      share.context=*) context=${line#*=} ;;
      share.exports=*) exports=${line#*=} ;;
      share.routes=*) routes=${line#*=} ;;
      share.wants_ray=*) wants_ray=${line#*=} ;;
    esac
  done
  [[ $chips ]] || fail "Could not read the config's share of the hardware."
}

# Sets server to the command for platform $1, with the further flags. The user's come last, and so win.
server_command() {
  server=("$root/launch/host/server.sh" run "$1" "$sglang" "$exports" "$model")
  server+=(--dtype="$dtype" --context-length="$context" --log-level=warning "${@:2}")
  [[ -z ${routes:-} ]] || server+=(--enable-return-routed-experts) # A model without experts would not start with it.
  server+=(${sglang_flags[@]+"${sglang_flags[@]}"})
}
