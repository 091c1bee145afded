#!/usr/bin/env bash
# One worker and one server on each node. The arguments go to the worker:
#   sbatch --nodes=4 --gpus-per-node=8 train.sh --network resnet50 --data-train train.rec
# A requeued job keeps its id, so it continues its run directory from the last checkpoint.
#SBATCH --job-name=paceline
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# `paceline` is on PATH. Each worker takes the GPUs that Slurm grants its node.
paceline launch --launcher slurm -n "${SLURM_JOB_NUM_NODES:?}" --out "runs/${SLURM_JOB_ID:?}" \
  --resume auto --checkpoint-steps 1000 --stop-timeout 100 --max-restarts 3 paceline-worker "$@" &
launcher=$!

# The time limit is near: stop with a last checkpoint, and queue again.
out_of_time=false
trap 'out_of_time=true; kill -TERM "$launcher"' USR1
# Preempted or cancelled. The launcher has got this signal too, and a second would cut it short.
trap : TERM

# A signal ends a wait early.
until wait "$launcher" || ! kill -0 "$launcher" 2>/dev/null; do :; done
status=0
wait "$launcher" || status=$?
if $out_of_time && ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
