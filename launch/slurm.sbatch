#!/usr/bin/env bash
# A template for a GPU cluster, one process per node. NOT RUN under Slurm or on a GPU. From a checkout that all nodes see:
#   sbatch --nodes=4 launch/slurm.sbatch train --config=qwen3_4b_grpo --config.sglang.chips=0 \
#     --config.tasks.train=TASKS --workdir=/shared/run
# First run the same line with `bash` in place of `sbatch --nodes=4`. That checks the config and tasks, and queues nothing.
# A failed job restarts up to three times. Five minutes before its time limit, a job requeues itself.
#
# The trainer takes every GPU of the job, and samples with the embedded engine. For SGLang, run servers in another job
# (docs/scaling.md#sglang), export HS_JAX_TOKEN, and give --config.sglang.servers=URL,URL in place of sglang.chips=0.
#
# Sandboxes: bubblewrap starts as you, directly on the first node, and needs no root. That node must have bubblewrap 0.8
# or later, /usr/bin/python3 and unprivileged user namespaces. Check with: srun .venv/bin/hs-jax doctor
#SBATCH --job-name=hs-jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

root=$PWD
source launch/parts/common.sh # sbatch copies your environment. This drops the variables that would hide the GPUs.
source launch/parts/check.sh

is_checked=''
if [[ ${1:-} == train || ${1:-} == sft ]] && check_run "$@"; then is_checked=1; fi
if [[ -z ${SLURM_JOB_ID:-} ]]; then
  [[ $is_checked ]] || refuse "Outside a job this only checks train and sft, after launch/setup.sh. Submit it with sbatch."
  say "To start it, submit the same arguments with sbatch."
  exit
fi

launch/setup.sh cuda # If the nodes have no internet, run this on the login node first.
PATH=$(realpath "${VENV:-.venv}")/bin:$PATH

# Process 0 binds this address, so on that node it must not resolve to loopback.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export HS_JAX_COORDINATOR=$address:8476 HS_JAX_PROCESSES=$SLURM_JOB_NUM_NODES PYTHONUNBUFFERED=1
# As `hs-jax plan` assumes. JAX refuses to be given both variables.
[[ ${XLA_CLIENT_MEM_FRACTION:-} ]] || export XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}

# Each node alone, since the others would wait for one whose CUDA fails. CUDA 13 needs driver 580 or later.
export JAX_PLATFORMS=cuda,cpu
srun --label python -m hs_jax.cli.backend

# srun returns the highest status, which may be that of a process it killed, so each process notes its own.
notes=$(mktemp -d "$PWD/.slurm-XXXXXX")
trap 'rm -rf "$notes"' EXIT
# shellcheck disable=SC2016  # Expanded on each node.
task='HS_JAX_PROCESS_ID=$SLURM_PROCID hs-jax "$@" &
trap "" TERM # Slurm signals hs-jax too.
wait $!; status=$?; echo $status >>"$0/statuses"; exit $status'

for _ in 1 2 3 4; do
  status=0
  : >"$notes/statuses"
  srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --label bash -c "$task" "$notes" "$@" || status=$?
  ((status)) || exit 0
  if grep -qx 2 "$notes/statuses"; then exit 2; fi
  if [[ $(sed -n 1p "$notes/statuses") == 143 ]]; then # The first to end had SIGTERM: the time limit is near.
    scontrol requeue "$SLURM_JOB_ID"
    exit 143
  fi
  echo "hs-jax crashed with status $status." >&2
done
exit "$status"
