# shellcheck shell=bash
# What tpu.sh and gpu_node.sh share. Like everything in this folder, it is sourced, and written for bash 3.2.

# These make libtpu compile for a TPU that is not there, and would hide an accelerator that is.
offline="JAX_PLATFORMS TPU_SKIP_MDS_QUERY TPU_WORKER_HOSTNAMES TPU_WORKER_ID TPU_ACCELERATOR_TYPE TPU_LIBRARY_PATH"
offline="$offline ALLOW_MULTIPLE_LIBTPU_LOAD"
for variable in $offline; do unset "$variable"; done

say() { echo "${0##*/}: $*" >&2; }
refuse() { say "$@"; exit 2; }
fail() { say "$@"; exit 1; }
new_token() { od -An -N32 -tx1 /dev/urandom | tr -cd 0-9a-f; }

show() {
  local word line='' quote="'\\''"
  for word; do
    case $word in '' | *[!A-Za-z0-9_./:=,@-]*) word="'${word//\'/$quote}'" ;; esac
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# Adds hs-jax's option $1 to arguments. Fails if it took $2 for its value.
keep_for_hs_jax() {
  if [[ $1 == *=* || $1 == --change ]]; then arguments+=("$1"); return; fi
  [[ $# -gt 1 && $2 != --* ]] || refuse "$1 needs a value: $1=VALUE."
  arguments+=("$1=$2")
  return 1
}
