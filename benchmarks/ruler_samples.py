"""Samples of RULER (Hsieh et al., 2024), from lm-evaluation-harness's generators with its arguments."""

import io
import random
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import numpy as np
import records

NEW_TOKENS = {"niah_single_1": 128, "niah_multikey_2": 128, "vt": 30, "fwe": 50}
SHORTEST = 1024
NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."


def make(task, tokenizer, length, count, chat=False):
    """The first samples are the same whatever `count` is."""
    random.seed(0)
    np.random.seed(0)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # they report every step
        documents = _documents(task, tokenizer, length, count)
    return [_sample(task, tokenizer, document, chat) for document in documents]


def _documents(task, tokenizer, length, count):
    """The harness's own entry points always make 500 samples."""
    if task == "fwe":
        from lm_eval.tasks.ruler.fwe_utils import sys_kwext

        return sys_kwext(tokenizer, length, count)
    if task == "vt":
        from lm_eval.tasks.ruler.vt_utils import sys_vartrack_w_noise_random as generate

        # With too little room the harness searches for ever. Its own 500 tokens suit an ordinary tokenizer.
        room = max(500, 16 * len(tokenizer.encode(NOISE)))
        if length < 3 * room:
            raise SystemExit(f"vt needs at least {3 * room:,} tokens with this tokenizer")
        (example,) = generate(tokenizer, 1, room, incremental=5)
        return generate(tokenizer, count, length, icl_example=example)
    with patch("nltk.download"):  # the import fetches a sentence splitter, which only the tasks with essays use
        from lm_eval.tasks.ruler.niah_utils import TEMPLATE, generate_samples, get_haystack

    kind = "repeat" if task == "niah_single_1" else "needle"
    kinds = {"type_haystack": kind, "type_needle_k": "words", "type_needle_v": "numbers"}
    haystack = get_haystack(kind)
    return generate_samples(haystack, tokenizer, max_seq_length=length, template=TEMPLATE, num_samples=count, **kinds)


def _sample(task, tokenizer, document, chat):
    given, prefix = document["input"], document["gen_prefix"]
    prompt = f"{given} {prefix}"
    if chat:
        messages = [{"role": "user", "content": given}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + prefix
    asked = prompt.rindex(given.rpartition("\n")[2])  # the question is the last line
    tokens = tokenizer(prompt, add_special_tokens=not chat, return_offsets_mapping=True)
    cut = next(index for index, (_, end) in enumerate(tokens.offset_mapping) if end > asked)
    sample = {"text": tokens.input_ids[:cut], "question": tokens.input_ids[cut:], "answers": document["outputs"]}
    return sample | {"new tokens": NEW_TOKENS[task], "digest": records.digest(sample)}
