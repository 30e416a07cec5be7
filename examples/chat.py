"""Answers a question with a small language model. It needs: pip install 'optimum-onnx[onnxruntime]'

The first run downloads, exports and quantizes the model, in the current folder.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import octile
import transformers
from optimum.exporters.onnx import main_export

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = Path("smollm2")
QUANTIZED = EXPORT / "w8.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if not QUANTIZED.exists():
        main_export(MODEL, EXPORT, task="text-generation-with-past", do_validation=False)
        # Python's own manual stands in for your texts, on which the result is checked.
        texts = tokenizer(list(topics.values())[:16], truncation=True, max_length=256)["input_ids"]
        octile.quantize(EXPORT, texts, QUANTIZED, bits="w8")

    prompt = tokenizer.apply_chat_template([{"role": "user", "content": args.question}], add_generation_prompt=True)
    # A token may be part of a character, so the streamer prints whole words.
    printer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    for token in octile.Generator(QUANTIZED).stream(prompt):
        printer.put(np.array([token]))
    printer.end()


if __name__ == "__main__":
    main()
