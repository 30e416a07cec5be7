#!/usr/bin/env bash
# Exports ViT-B/16, then quantizes, evaluates, times and inspects it. README.md has the details.
set -euo pipefail
if [[ $# != 2 ]]; then
  echo "Usage: $0 CALIBRATION_IMAGES EVALUATION_IMAGES" >&2
  exit 2
fi
example=$(dirname "$0")
source "$example/../steps.sh"

float=out/vit/vit.onnx
quantized=out/vit/vit.int8.onnx
[[ -f $float ]] || "${PYTHON:-python3}" "$example/export_vit.py" $float

step "Quantize" quantize $float --data "$1" --samples 128 --resize 224x224 --mean 0.5 --std 0.5 -o $quantized
step "Accuracy of INT8" eval $quantized --data "$2" --reference $float
step "Speed of float" bench $float --dim batch=1 --float fp16
step "Speed of INT8" bench $quantized --dim batch=1 --float fp16
step "What runs" inspect $quantized --dim batch=1 --float fp16
