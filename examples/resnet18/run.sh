#!/usr/bin/env bash
# Exports ResNet-18, then quantizes, evaluates, times and inspects it. README.md has the details.
set -euo pipefail
if [[ $# != 2 ]]; then
  echo "Usage: $0 CALIBRATION_IMAGES EVALUATION_IMAGES" >&2
  exit 2
fi
example=$(dirname "$0")
source "$example/../steps.sh"

float=out/resnet18/resnet18.onnx
quantized=out/resnet18/resnet18.int8.onnx
[[ -f $float ]] || "${PYTHON:-python3}" "$example/export.py" $float

step "Quantize" quantize $float --data "$1" --preprocess imagenet -o $quantized
step "Accuracy of INT8" eval $quantized --data "$2" --reference $float
step "Speed of FP32" bench $float --shape x:1x3x224x224
step "Speed of INT8" bench $quantized --shape x:1x3x224x224
step "What runs" inspect $quantized --shape x:1x3x224x224
