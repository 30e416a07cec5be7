#!/usr/bin/env bash
# Exports DistilBERT and tokenizes two tables, then quantizes, evaluates, times and inspects. README.md has the details.
set -euo pipefail
if [[ $# != 2 ]]; then
  echo "Usage: $0 CALIBRATION.tsv EVALUATION.tsv" >&2
  exit 2
fi
example=$(dirname "$0")
source "$example/../steps.sh"
python=${PYTHON:-python3}

out=out/text_classifier
float=$out/distilbert.onnx
quantized=$out/distilbert.int8.onnx
[[ -f $float ]] || "$python" "$example/export_classifier.py" $float
rm -rf $out/calibration
"$python" "$example/samples.py" "$1" $out/calibration
"$python" "$example/samples.py" "$2" $out/evaluation.npz

step "Quantize, each sentence at its own length" quantize $float --data $out/calibration -o $quantized
step "Accuracy of INT8, in padded batches" eval $quantized --data $out/evaluation.npz --reference $float
step "Speed of float" bench $float --dim batch=1 --dim seq=128 --float fp16
step "Speed of INT8" bench $quantized --dim batch=1 --dim seq=128 --float fp16
step "What runs" inspect $quantized --dim batch=1 --dim seq=128 --float fp16
step "One engine for all lengths" build $quantized --dim batch=1..8 --dim seq=8..128 --float fp16 -o $out/distilbert.engine
