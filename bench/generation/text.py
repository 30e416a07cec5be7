"""SmolLM2-135M on the CPU: quantizing, accuracy, and 128 tokens after a prompt of 128, beside llama.cpp and GenAI.

usage: text.py FOLDER LLAMA_BIN CALIBRATION.npy EVALUATION.npy

LLAMA_BIN holds llama-bench and llama-quantize. The arrays hold rows of token ids. What FOLDER already has of the
exports and the peers' files is used again. Speeds are medians of three runs, in tokens a second.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import numpy as np
import octile
import onnxruntime_genai as genai
import torch
import transformers
from to_gguf import convert

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
PEERS = {8: "Q8_0", 4: "Q4_0"}


def run(*words: object) -> str:
    return subprocess.run([str(word) for word in words], check=True, capture_output=True, text=True).stdout


def prepare(folder: Path, llama: Path) -> None:
    if not (folder / "smol").exists():
        run(sys.executable, "-m", "optimum.exporters.onnx", "-m", NAME, folder / "smol")
    if not (folder / "genai_int4").exists():
        builder = (
            "onnxruntime_genai.models.builder",
            "-m",
            NAME,
            "-p",
            "int4",
            "-e",
            "cpu",
            "--extra_options",
            "hf_token=false",
        )
        # This builder needs a newer transformers than Optimum takes.
        run(sys.executable, "-m", "pip", "install", "--target", folder / "newer", "transformers>=5")
        run("env", f"PYTHONPATH={folder / 'newer'}", sys.executable, "-m", *builder, "-o", folder / "genai_int4")
    if not (folder / "f16.gguf").exists():
        convert(NAME, folder / "f16.gguf")
        for kind in PEERS.values():
            run(llama / "llama-quantize", folder / "f16.gguf", folder / f"{kind}.gguf", kind)


def quantize(folder: Path, bits: int, calibration: str, evaluation: str) -> None:
    """The job is timed on its defaults, and then done again to be checked on the evaluation rows."""
    output = folder / f"w{bits}.onnx"
    words = ["octile", "quantize", str(folder / "smol"), "-o", str(output), "--bits", f"w{bits}", "--data", calibration]
    start = time.perf_counter()
    peak = os.wait4(subprocess.Popen(words).pid, 0)[2].ru_maxrss / 1e6
    print(f"{bits} bits: {time.perf_counter() - start:.0f} s, {peak:.2f} GB, {output.stat().st_size:,} bytes")
    print(run(*words, "--eval-data", evaluation))


@torch.inference_mode()
def judge_peers(folder: Path, rows: list[list[int]]) -> None:
    exact = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    files = [folder / f"{kind}.gguf" for kind in PEERS.values()]
    peers = [llama_cpp.Llama(str(file), n_ctx=len(rows[0]), logits_all=True, verbose=False) for file in files]
    sums = np.zeros((len(peers), 2))
    for row in rows:
        expected = exact(torch.tensor([row])).logits[0].log_softmax(-1)
        for own, peer in zip(sums, peers, strict=True):
            peer.reset()
            peer.eval(row)
            actual = torch.tensor(peer.scores[: len(row)]).log_softmax(-1)
            own[0] += float((expected.argmax(-1) == actual.argmax(-1)).float().mean())
            own[1] += float((expected.exp() * (expected - actual)).sum(-1).mean())
    for file, (same, divergence) in zip(files, sums / len(rows), strict=True):
        print(f"{file.stem}: the same top token {same:.1%}, KL {divergence:.4f}, {file.stat().st_size:,} bytes")


def speeds(begin: Callable[[], Callable[[], object]]) -> tuple[float, float]:
    """`begin` reads the prompt, and returns what makes one more token."""
    prefill, decoding = [], []
    for _ in range(3):
        start = time.perf_counter()
        step = begin()
        read = time.perf_counter()
        for _ in range(TOKENS):
            step()
        decoding.append(TOKENS / (time.perf_counter() - read))
        prefill.append(TOKENS / (read - start))
    return statistics.median(prefill), statistics.median(decoding)


def time_octile(file: Path, threads: int, prompt: list[int]) -> tuple[float, float]:
    generator = octile.Generator(file, threads=threads)

    def begin() -> Callable[[], object]:
        stream = generator.stream(prompt, max_new_tokens=TOKENS + 1, stop_tokens=[])
        next(stream)
        return lambda: next(stream)

    return speeds(begin)


def time_llama_bench(llama: Path, file: Path, threads: int) -> tuple[float, float]:
    words = (llama / "llama-bench", "-m", file, "-t", threads, "-r", 3, "-o", "json")
    prefill, decoding = (
        statistics.median(json.loads(run(*words, *part))[0]["samples_ts"])
        for part in (("-p", TOKENS, "-n", 0), ("-p", 0, "-n", TOKENS, "-d", TOKENS))
    )
    return prefill, decoding


def time_llama_module(file: Path, threads: int, prompt: list[int]) -> tuple[float, float]:
    """pip compiles this one for the machine at hand. No token is chosen, as in llama-bench."""
    model = llama_cpp.Llama(str(file), n_threads=threads, n_threads_batch=threads, verbose=False)

    def begin() -> Callable[[], object]:
        model.reset()
        model.eval(prompt)
        return lambda: model.eval(prompt[:1])

    return speeds(begin)


def time_genai(folder: Path, threads: int, prompt: list[int]) -> tuple[float, float]:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, min_length=2 * TOKENS + 1, max_length=2 * TOKENS + 2)

    def begin() -> Callable[[], object]:
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        generator.generate_next_token()
        return lambda: generator.generate_next_token()

    return speeds(begin)


def main() -> None:
    folder, llama = Path(sys.argv[1]), Path(sys.argv[2])
    rows = np.load(sys.argv[4]).tolist()
    prompt = rows[0][:TOKENS]
    prepare(folder, llama)
    for bits in PEERS:
        quantize(folder, bits, sys.argv[3], sys.argv[4])
    for threads in (1, 2):
        for bits, kind in PEERS.items():
            results = {
                "Octile": time_octile(folder / f"w{bits}.onnx", threads, prompt),
                "llama-bench": time_llama_bench(llama, folder / f"{kind}.gguf", threads),
                "llama-cpp-python": time_llama_module(folder / f"{kind}.gguf", threads, prompt),
            }
            if bits == 4:
                results["GenAI"] = time_genai(folder / "genai_int4", threads, prompt)
            for name, (prefill, decoding) in results.items():
                print(f"{bits} bits, {threads} threads, {name}: prefill {prefill:.0f}, decoding {decoding:.1f}")
    judge_peers(folder, rows)


if __name__ == "__main__":
    main()
