"""Whisper on the CPU, from features to greedy tokens, beside the INT8 of CTranslate2, which faster-whisper runs on.

usage: speech.py NAME EXPORT CONVERTED FEATURES.npy THREADS...

EXPORT is Optimum's export of the model NAME, and CONVERTED what ct2-transformers-converter makes of it. FEATURES holds
clips of English speech. Octile quantizes without samples. Words are counted against the transcript of transformers.
"""

import difflib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import octile
import torch
import transformers

MOST_TOKENS = 200


def differing_words(expected: str, actual: str) -> int:
    edits = difflib.SequenceMatcher(None, expected.split(), actual.split(), autojunk=False).get_opcodes()
    return sum(max(end - start, stop - begin) for kind, start, end, begin, stop in edits if kind != "equal")


def transcribers(file: Path, converted: str, threads: int, prompt: list[int]) -> dict[str, Callable[[Any], Any]]:
    own = octile.Generator(file, threads=threads)
    peer = ctranslate2.models.Whisper(converted, compute_type="int8", intra_threads=threads)

    def by_peer(clip: Any) -> Any:
        features = ctranslate2.StorageView.from_array(clip[None])
        return peer.generate(features, [prompt], beam_size=1, max_length=2 * MOST_TOKENS)[0].sequences_ids[0]

    return {"Octile": lambda clip: own.generate(clip, prompt, max_new_tokens=MOST_TOKENS), "CTranslate2": by_peer}


def main() -> None:
    name, export, converted = sys.argv[1:4]
    clips = np.load(sys.argv[4])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    exact = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tokens = exact.generate(torch.tensor(clips), language="en", task="transcribe", max_new_tokens=MOST_TOKENS)
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(f"{name}: {len(clips)} clips, {sum(len(text.split()) for text in expected)} words")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "whisper.onnx"
        octile.quantize(export, output=file)
        for threads in map(int, sys.argv[5:]):
            for runtime, transcribe in transcribers(file, converted, threads, prompt).items():
                start = time.perf_counter()
                made = [transcribe(clip) for clip in clips]
                seconds = (time.perf_counter() - start) / len(clips)
                wrong = sum(map(differing_words, expected, tokenizer.batch_decode(made, skip_special_tokens=True)))
                print(f"{threads} threads, {runtime}: {seconds:.2f} s a clip, {wrong} words differ")


if __name__ == "__main__":
    main()
