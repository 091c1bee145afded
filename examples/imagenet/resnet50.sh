#!/usr/bin/env bash
# ResNet-50 on ImageNet for 90 epochs, on 8 hosts of 8 GPUs. NOT YET RUN AT THAT SIZE.
#   resnet50.sh /data/train.rec /data/val.rec -H hosts --out runs/resnet50
# The options after the two paths go to the launcher. The same command continues a stopped run.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 TRAIN VALIDATION -H HOSTS --out DIR [LAUNCHER OPTIONS]" >&2
  exit 2
fi

# One worker and one server on each host. 32 images on each GPU make a global batch of 2,048, and
# the rate is 0.1 for each 256 of those.
exec paceline launch -n 8 --resume auto --max-restarts 3 "${@:3}" \
  paceline-worker --network resnet50 --data-train "$1" --data-val "$2" \
  --num-classes 1000 --num-epochs 90 --batch-size 256 --dtype bfloat16 \
  --optimizer nag --mom 0.9 --lr 0.8 --warmup-epochs 5 --lr-step-epochs 30,60,80 --lr-factor 0.1 \
  --wd 0.0001 --no-wd-norm --zero-init-residual --augment standard --top-k 5
