#!/usr/bin/env bash
# With Octile alone: trains compact.onnx from random weights, quantizes it to 8 and to 4 bits, trains it at 4
# bits, builds an engine, and compares. Needs `make plugins` and the data set (Debian, Ubuntu: dataset-fashion-mnist).
#
# train.sh [FOLDER WITH THE IDX FILES]
set -euo pipefail
data=$(realpath "${1:-/usr/share/datasets/fashion-mnist}")
cd "$(dirname "$0")/../.."
source examples/steps.sh

training=$data/train-images-idx3-ubyte.gz
testing=$data/t10k-images-idx3-ubyte.gz
out=out/fashion_mnist
mkdir -p $out

step "Train" train examples/fashion_mnist/compact.onnx --fresh --data "$training" --epochs 8 --batch 128 --rate 0.2 \
  -o $out/float.onnx
step "PTQ at 8 bits" quantize $out/float.onnx --data "$training" --samples 512 -o $out/int8.onnx
step "Accuracy at 8 bits" eval $out/int8.onnx --data "$testing" --reference $out/float.onnx
step "PTQ and QAT at 4 bits" compare $out/float.onnx --data "$training" --eval-data "$testing" --bits 4 --epochs 6 \
  --train-batch 128 --rate 0.003 --batch 64 -o $out/4-bits
step "Build an engine" build $out/4-bits/qat-batch-norm.onnx --shape image:64x1x28x28 -o $out/qat.engine
for ptq in ptq ptq-batch-norm; do
  step "QAT against $ptq.onnx" eval $out/qat.engine --data "$testing" --reference $out/4-bits/$ptq.onnx
done
