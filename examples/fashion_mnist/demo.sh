#!/usr/bin/env bash
# `make demo`: quantizes the CNN in this folder, then compares INT8 with FP32 in accuracy and in speed.
set -euo pipefail
cd "$(dirname "$0")/../.."
source examples/steps.sh

example=examples/fashion_mnist
quantized=out/demo/model.int8.onnx
mkdir -p out/demo

step "Quantize" quantize $example/model.onnx --data $example/calibration.npz -o $quantized
step "Accuracy of FP32" eval $example/model.onnx --data $example/test.npz --labels labels
step "Accuracy of INT8" eval $quantized --data $example/test.npz --labels labels --reference $example/model.onnx
step "Speed of FP32" bench $example/model.onnx --shape image:64x1x28x28
step "Speed of INT8" bench $quantized --shape image:64x1x28x28
