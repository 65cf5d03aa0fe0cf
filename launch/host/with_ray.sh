#!/usr/bin/env bash
# Makes this host of the trainer a Ray node, as docs/scaling.md#ray describes, then becomes the trainer's process.
# Ray stays in the job's process group, and so ends with it. Its token is $RAY_AUTH_TOKEN.
#   with_ray.sh 'ADDRESS...' COMMAND...     the addresses of all hosts, by $HS_JAX_PROCESS_ID
set -euo pipefail
read -ra addresses <<<"$1"
head=${addresses[0]}:6379
: "${RAY_AUTH_TOKEN:?}"

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
role=(--address="$head")
((HS_JAX_PROCESS_ID)) || role=(--head --port="${head##*:}" --include-dashboard=false)

for _ in 1 2 3; do # The head may be slower to start than a node is patient.
  if ray start "${role[@]}" --node-ip-address="${addresses[HS_JAX_PROCESS_ID]}" --num-gpus=0 --resources='{"TPU": 0}' \
    >>~/hs-jax/ray.log 2>&1; then
    exec "${@:2}" --config.rollout.ray="$head"
  fi
done
echo "Ray did not start. To keep episodes on worker 0, add --config.rollout.ray=" >&2
tail -n 20 ~/hs-jax/ray.log >&2
exit 1
