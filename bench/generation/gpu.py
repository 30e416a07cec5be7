"""Tokens a second on a GPU at batch 1: a Llama of 1.2B parameters with random weights, beside torch.compile's FP16.

usage: gpu.py FOLDER

The model has the sizes of Llama 3.2 1B. It is exported by Optimum and quantized without samples into FOLDER, unless it
is there already. Each figure is the median over runs of 128 tokens after a prompt of 128, on the host's clock.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import octile
import torch
import transformers

TOKENS = 128
RUNS = 10
CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
PROMPT = list(range(1000, 1000 + TOKENS))


def random_model() -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model: torch.nn.Module = transformers.LlamaForCausalLM(CONFIG)
    return model.eval()


def quantized_files(folder: Path) -> dict[int, Path]:
    files = {bits: folder / f"w{bits}.onnx" for bits in (8, 4)}
    if not (folder / "float" / "model.onnx").exists():
        from optimum.exporters.onnx import onnx_export_from_model

        task = "text-generation-with-past"
        onnx_export_from_model(
            random_model().cpu(), folder / "float", task=task, do_validation=False, no_post_process=True
        )
    for bits, file in files.items():
        if not file.exists():
            octile.quantize(folder / "float", output=file, bits=f"w{bits}")
    return files


def milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def memory_bandwidth() -> float:
    """Bytes a millisecond that a sum over 4 GiB reads."""
    values = torch.ones(2**30, device="cuda")
    return 2**32 / min(milliseconds(values.sum) for _ in range(RUNS))


@torch.inference_mode()
def time_baseline() -> float:
    """The whole step, with the choice of the token, is one CUDA graph, and the host only replays it."""
    model = random_model().half()
    cache = transformers.StaticCache(config=CONFIG, max_cache_len=2 * TOKENS + 8)
    token = torch.tensor([PROMPT], device="cuda")
    position = torch.arange(TOKENS, device="cuda")

    def next_token(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        result = model(tokens, past_key_values=cache, cache_position=positions, position_ids=positions[None])
        return torch.argmax(result.logits[:, -1:], -1)

    token, position = next_token(token, position), position[-1:] + 1
    compiled = torch.compile(next_token, fullgraph=True, options={"coordinate_descent_tuning": True})
    for _ in range(2):
        compiled(token, position)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token.copy_(compiled(token, position))
        position += 1

    def decode() -> None:
        position.fill_(TOKENS)
        for _ in range(TOKENS):
            graph.replay()

    return statistics.median(milliseconds(decode) for _ in range(RUNS)) / TOKENS


def time_octile(file: Path) -> tuple[list[float], list[float]]:
    """Of each run: the milliseconds of the prompt, and of a token."""
    generator = octile.Generator(file, device="cuda")
    prompts, tokens = [], []
    for _ in range(RUNS):
        start = time.perf_counter()
        stream = generator.stream(PROMPT, max_new_tokens=TOKENS + 1, stop_tokens=[])
        read = time.perf_counter()
        count = len(list(stream)) - 1
        tokens.append((time.perf_counter() - read) * 1000 / count)
        prompts.append((read - start) * 1000)
    return prompts, tokens


def main() -> None:
    files = quantized_files(Path(sys.argv[1]))
    baseline, bandwidth = time_baseline(), memory_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.2f} TB/s; FP16: {baseline:.3f} ms a token")
    for bits, file in files.items():
        prompts, tokens = time_octile(file)
        token = statistics.median(tokens)
        print(
            f"{bits} bits: {token:.3f} ms a token (first run {tokens[0]:.3f}, tenth {tokens[-1]:.3f}), "
            f"{baseline / token:.2f} times FP16, {file.stat().st_size / token / bandwidth:.0%} of the bandwidth; "
            f"the prompt {statistics.median(prompts):.2f} ms (first {prompts[0]:.2f})"
        )


if __name__ == "__main__":
    main()
