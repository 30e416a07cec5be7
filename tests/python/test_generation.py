"""`Generator`, against a plain loop over ONNX Runtime."""

import json
import shutil

import numpy as np
import octile
import pytest
from tiny_models import CONTEXT, VOCABULARY, PlainLoop, log_softmax, random_tokens, write_decoder

CPU = {"device": "cpu", "threads": 1, "strict": True}
PROMPTS = random_tokens(7, 1, 40, 18)
PROMPT = PROMPTS[0]


@pytest.fixture(scope="module", params=["optimum", "genai"])
def decoder(request, tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def generator(decoder):
    return octile.Generator(decoder.parent, **CPU)


@pytest.fixture(scope="module")
def loop(decoder):
    return PlainLoop(decoder)


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
def test_greedy_tokens_are_the_loops(generator, loop, prompt):
    expected = loop.greedy(prompt, 24)
    assert len(set(expected)) > 8  # A model that repeats itself would hide a wrong cache.
    assert generator.generate(prompt, max_new_tokens=24) == expected


def test_a_batch_of_unequal_prompts_equals_single_runs(generator):
    singles = [generator.generate(prompt, max_new_tokens=16) for prompt in PROMPTS]
    assert generator.generate(PROMPTS, max_new_tokens=16) == singles


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_padding_is_left_out(generator, loop, side):
    def padded(row):
        return np.pad(row, (40 - len(row), 0) if side == "left" else (0, 40 - len(row)))

    inputs = {
        "input_ids": np.array([padded(prompt) for prompt in PROMPTS]),
        "attention_mask": np.array([padded([1] * len(prompt)) for prompt in PROMPTS]),
    }
    assert generator.generate(inputs, max_new_tokens=8) == [loop.greedy(prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3}], ids=["greedy", "drawn"])
def test_a_stream_equals_generate(generator, options):
    options = {"max_new_tokens": 12, **options}
    assert list(generator.stream(PROMPT, **options)) == generator.generate(PROMPT, **options)
    pairs = list(generator.stream(PROMPTS, **options))
    sorted_out = [[token for owner, token in pairs if owner == index] for index in range(len(PROMPTS))]
    assert sorted_out == generator.generate(PROMPTS, **options)


def test_a_later_call_ends_a_stream(generator, loop):
    stream = generator.stream(PROMPT)
    next(stream)
    assert generator.generate(PROMPTS[2], max_new_tokens=4) == loop.greedy(PROMPTS[2], 4)
    with pytest.raises(octile.InputError, match="a later call has ended it"):
        next(stream)


def test_a_stop_token_is_the_last_of_its_own_sequence(generator, loop):
    free = [loop.greedy(prompt, 20) for prompt in PROMPTS]
    stops = [free[0][5], free[1][0]]
    ends = [next((index + 1 for index, token in enumerate(row) if token in stops), 20) for row in free]
    assert len(set(ends)) > 2
    expected = [row[:end] for row, end in zip(free, ends, strict=True)]
    for given in (stops, set(stops), iter(stops), np.array(stops)):
        assert generator.generate(PROMPTS, max_new_tokens=20, stop_tokens=given) == expected


def test_the_exports_stop_token_holds_unless_replaced(decoder, loop, tmp_path):
    free = loop.greedy(PROMPT, 12)
    folder = shutil.copytree(decoder.parent, tmp_path / "export")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": free[4]}))
    generator = octile.Generator(folder / "model.onnx", **CPU)
    assert generator.generate(PROMPT, max_new_tokens=12) == free[: free.index(free[4]) + 1]
    assert generator.generate(PROMPT, max_new_tokens=12, stop_tokens=[]) == free


def test_suppressed_tokens_give_way_to_the_next_best(generator, loop):
    banned = loop.greedy(PROMPT, 6)
    assert generator.generate(PROMPT, max_new_tokens=16, suppressed_tokens=banned) == loop.greedy(PROMPT, 16, banned)
    all_but_one = range(1, VOCABULARY)
    expected = loop.greedy(PROMPT, 16, suppressed_first=all_but_one)
    assert generator.generate(PROMPT, max_new_tokens=16, suppressed_first_tokens=all_but_one) == expected


def test_seeds_repeat(generator):
    def draw(seed):
        return generator.generate(PROMPT, max_new_tokens=24, temperature=1, seed=seed)

    first, other = draw(0), draw(1)
    assert first == draw(0) != other
    assert draw(None) != draw(None)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"top_k": 1, "top_p": None}], ids=str)
def test_a_draw_among_one_token_is_greedy(generator, loop, narrowing):
    assert generator.generate(PROMPT, max_new_tokens=16, temperature=2, seed=0, **narrowing) == loop.greedy(PROMPT, 16)


def test_draws_follow_the_models_probabilities(generator, loop):
    logits = loop.logits(PROMPT)[-1]
    best = np.argsort(logits)[-5:]
    options = {"max_new_tokens": 1, "temperature": 0.5, "top_k": 5}
    drawn = np.ravel([generator.generate([PROMPT] * 50, seed=seed, **options) for seed in range(20)])
    assert set(drawn) == set(best)
    shares = np.bincount(drawn, minlength=VOCABULARY)[best] / drawn.size
    np.testing.assert_allclose(shares, np.exp(log_softmax(logits[best] / 0.5)), atol=0.05)


def test_a_sequence_ends_when_the_context_is_full(generator, loop):
    long, full = random_tokens(CONTEXT - 5, CONTEXT)
    assert (generator.context, generator.device) == (CONTEXT, "cpu")
    # The last token is given out, but never read.
    expected = [loop.greedy(long, 6), loop.greedy(full, 1), loop.greedy(PROMPT, 20)]
    assert generator.generate([long, full, PROMPT], max_new_tokens=20) == expected


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([1] * (CONTEXT + 1), {}, f"a prompt has {CONTEXT + 1} tokens, and its context is {CONTEXT}"),
        ([1, VOCABULARY], {}, f"a prompt holds {VOCABULARY}, but its tokens are 0 to {VOCABULARY - 1}"),
        ([[1], [2, -1]], {}, "a prompt holds -1"),
        ([], {}, "a prompt is empty"),
        ("Hello", {}, "Give token ids"),
        ([1.5], {}, "Give token ids"),
        ({"ids": [1]}, {}, "no 'input_ids'"),
        ([1], {"prompt": [2]}, "no encoder"),
        ([1], {"stop_tokens": VOCABULARY}, f"stop tokens holds {VOCABULARY}"),
        ([1], {"suppressed_tokens": range(VOCABULARY)}, "every token is suppressed"),
        ([1], {"temperature": -1}, "may not be negative"),
        ([1], {"top_k": 5}, "at a temperature of 0"),
    ],
)
def test_a_refusal_is_clear_and_does_no_harm(generator, loop, inputs, options, message):
    with pytest.raises(octile.InputError, match=message):
        generator.generate(inputs, **options)
    assert generator.generate(PROMPT, max_new_tokens=3) == loop.greedy(PROMPT, 3)


def test_a_model_that_is_no_decoder_is_refused(model):
    with pytest.raises(octile.InputError, match=r"^Cannot generate with"):
        octile.Generator(model, **CPU)
