"""Generates tokens in this process."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from octile._arrays import to_numpy
from octile._engine import native_options
from octile._errors import InputError
from octile._flags import check_keywords
from octile._native.lib import _engine as native
from octile.options import EngineOptions, File, GenerationOptions


def checked_array(value: Any, role: str, whole: bool) -> NDArray[Any]:
    array = to_numpy(value)
    if array.size and array.dtype.kind not in ("iu" if whole else "iuf"):
        wanted = "token ids, from the model's tokenizer" if whole else "numbers"
        raise InputError(f"Cannot use {role}: it holds {array.dtype}. Give {wanted}.")
    return array.astype(np.int64) if whole else array


def token_list(value: Any, role: str) -> list[int] | None:
    if value is None:
        return None
    # NumPy takes a set or an iterator for one object.
    listed = list(value) if isinstance(value, Set | Iterator) else value
    return list(checked_array(listed, role, True).ravel().tolist())


def samples_of(value: Any, rank: int, role: str, whole: bool) -> tuple[list[NDArray[Any]], bool]:
    """Arrays of `rank` axes each, and whether they came as a batch."""
    is_ragged = isinstance(value, list | tuple) and len(value) > 0 and np.ndim(value[0]) >= rank
    arrays = [checked_array(each, role, whole) for each in (value if is_ragged else [value])]
    if any(array.ndim not in (rank, rank + 1) for array in arrays):
        raise InputError(f"Cannot use {role} of the shape {arrays[0].shape}. Give {rank} axes, or a batch of such.")
    samples = [sample for array in arrays for sample in (array if array.ndim > rank else [array])]
    return samples, is_ragged or arrays[0].ndim > rank


def without_padding(samples: list[NDArray[Any]], mask: Any) -> list[NDArray[Any]]:
    masks, _ = samples_of(mask, 1, "the attention mask", False)
    if [own.shape for own in masks] != [sample.shape for sample in samples]:
        raise InputError("Cannot use the attention mask: its shape is not that of the tokens. Give the tokenizer's.")
    return [sample[own != 0] for sample, own in zip(samples, masks, strict=True)]


def native_generation_options(options: GenerationOptions) -> native.GenerationOptions:
    seed, top_p = options.get("seed"), options.get("top_p")
    return native.GenerationOptions(
        min(operator.index(options.get("max_new_tokens", 256)), 2**62),
        float(options.get("temperature") or 0),
        min(operator.index(options.get("top_k") or 0), 2**62),
        1.0 if top_p is None else float(top_p),
        None if seed is None else operator.index(seed) % 2**64,
        token_list(options.get("stop_tokens"), "stop_tokens"),
        token_list(options.get("suppressed_tokens"), "suppressed_tokens"),
        token_list(options.get("suppressed_first_tokens"), "suppressed_first_tokens"),
    )


class Generator:
    """A language model or an encoder-decoder model, from the folder of its export or from its decoder's ONNX file.

    Calls release the GIL, and those on one generator take turns.
    """

    def __init__(
        self,
        model: File,
        *,
        context: int | None = None,
        cache_bits: int | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        engine = native_options("Generator", options)
        self._native = native.open_generator(Path(model), engine, context or 0, cache_bits or 0)
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._generations = 0

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._native.device

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        return self._native.context

    def generate(self, inputs: Any, prompt: Any = None, **options: Unpack[GenerationOptions]) -> Any:
        """Returns the new tokens: a list for one input, and a list of lists for a batch.

        `inputs` are token ids or audio features, or what a tokenizer or a feature extractor returns. For a model with
        an encoder, `prompt` replaces the decoder's first tokens.
        """
        check_keywords("generate", options, GenerationOptions.__annotations__)
        with self._turn():
            count, is_batch = self._start(inputs, prompt, options)
            sequences: list[list[int]] = [[] for _ in range(count)]
            while (made := self._native.next()) is not None:
                sequences[made.sequence].append(made.token)
        return sequences if is_batch else sequences[0]

    def stream(self, inputs: Any, prompt: Any = None, **options: Unpack[GenerationOptions]) -> Iterator[Any]:
        """Like `generate`, but yields each token as it comes. For a batch of several it yields (sequence, token)."""
        check_keywords("stream", options, GenerationOptions.__annotations__)
        with self._turn():
            count, _ = self._start(inputs, prompt, options)
            return self._tokens(self._generations, count > 1)

    def _turn(self) -> threading.Lock:
        if os.getpid() != self._process:
            raise InputError("Cannot use a Generator after a fork, which leaves its threads behind. Open another here.")
        return self._lock

    def _tokens(self, generation: int, numbered: bool) -> Iterator[Any]:
        while True:
            with self._turn():
                if generation != self._generations:
                    raise InputError("Cannot go on with this stream: a later call has ended it. Finish it first.")
                made = self._native.next()
            if made is None:
                return
            yield (made.sequence, made.token) if numbered else made.token

    def _start(self, inputs: Any, prompt: Any, options: GenerationOptions) -> tuple[int, bool]:
        spec = self._native.source
        name, rank = (spec.name, len(spec.shape) - 1) if spec else ("input_ids", 1)
        takes_tokens = not spec or spec.type.startswith("int")
        mask = None
        if isinstance(inputs, Mapping):
            if name not in inputs:
                raise InputError(f"Cannot use these inputs: they have {list(inputs)}, and no '{name}'. Give that.")
            inputs, mask = inputs[name], inputs.get("attention_mask") if takes_tokens else None
        samples, is_batch = samples_of(inputs, rank, f"'{name}'", takes_tokens)
        if mask is not None:
            samples = without_padding(samples, mask)
        if not spec and prompt is not None:
            raise InputError("Cannot use a prompt beside the inputs: this model has no encoder. Give the tokens first.")
        prompts = samples_of([] if prompt is None else prompt, 1, "the prompt", True)[0] if spec else samples
        if len(prompts) not in (1, len(samples)):
            raise InputError(f"Cannot use {len(prompts)} prompts for {len(samples)} inputs. Give one, or one for each.")
        tokens = [prompts[index % len(prompts)].tolist() for index in range(len(samples))]
        self._generations += 1
        self._native.start(tokens, samples if spec else [], native_generation_options(options))
        return len(samples), is_batch
