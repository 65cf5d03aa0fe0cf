#!/usr/bin/env bash
# Runs on worker 0 beside the job, and deletes the TPUs if the job has ended for good and tpu.sh is not there to do so.
# A new launch ends this script before it changes anything.
#   delete_when_done.sh SECONDS WORKDIR FLAG... -- TPU...     gcloud's flags; the last TPU is this one
set -euo pipefail
patience=$1 workdir=$2 flags=()
shift 2
while [[ $1 != -- ]]; do flags+=("$1") && shift; done
shift
job() { bash launch/tpu_worker.sh "$1" main; }

while read -r _ _ state _ <<<"$(job status)" && [[ $state == running ]]; do sleep "${_HS_JAX_POLL:-15}"; done
# After any other end a restart may go on, or the user has stopped the job and wants the TPUs.
[[ $state == 0 || $state == 2 ]] || exit 0
sleep "$patience"

job log >~/hs-jax/launch.log # Nobody has seen it, and it goes with the disk.
gcloud storage cp ~/hs-jax/launch.log "${workdir%/}/launch.log" --quiet || true
for tpu; do
  for _ in 1 2 3; do
    gcloud compute tpus queued-resources delete "$tpu" --force --async "${flags[@]}" --quiet && break
    sleep "${_HS_JAX_POLL:-15}"
  done
done
