"""The runtime interface: its transformers form, and a stream on one that has no transformers model."""

import numpy as np
import pytest
import torch

from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, tokenizer_of, whole
from tieredkv import Stream
from tieredkv.runtimes.base import Runtime, runtime_of
from tieredkv.session.tokenizer import Decoder, Encoder

SPEC = "adaptive:budget=128"
TOKENIZER = tokenizer_of("marker-first", TEMPLATE)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (5, 1, 3)])
def test_a_row_of_a_step_gets_what_it_gets_alone(lengths):
    runtime = runtime_of(model_for(TOKENIZER), TOKENIZER)
    caches = [runtime.new_cache(SPEC) for _ in lengths]
    prompts = [(cache, range(10, 10 + count)) for cache, count in zip(caches, (200, 3, 40), strict=True)]
    assert runtime.step(prompts, logits=False).shape == (3, 0)
    rows = [(cache, range(7, 7 + length)) for cache, length in zip(caches, lengths, strict=True)]
    alone = np.concatenate([runtime.step([(cache.fork(), ids)]) for cache, ids in rows])
    torch.testing.assert_close(runtime.step(rows), alone, atol=1e-4, rtol=0)
    assert [cache.tokens_seen for cache in caches] == [200 + lengths[0], 3 + lengths[1], 40 + lengths[2]]


def test_a_stream_needs_nothing_but_the_interface(tmp_path):
    model = model_for(TOKENIZER)
    whole_runtime = runtime_of(model, TOKENIZER)
    names = {*Runtime.__abstractmethods__, *Runtime.__annotations__} - {"model", "tokenizer"}
    bare = type("Bare", (Runtime,), {name: getattr(whole_runtime, name) for name in names})()
    answers = []
    for given in ((model, TOKENIZER), (bare, None)):
        stream = Stream(*given, SPEC, archive="1MiB")
        stream.feed(PROSE[:2000])
        stream.save(tmp_path / "state")
        stream = Stream.load(*given, tmp_path / "state")
        answers.append(["".join(stream.ask(question, 8)) for question in ("What is an assertion?", "Why?")])
    assert answers[0] == answers[1] and stream.model is None


def test_padding_that_was_left_on_changes_nothing():
    tokenizer = tokenizer_of.__wrapped__("marker-first")
    ids = whole(tokenizer, "0 and 1")[len(whole(tokenizer, "0")) :]
    tokenizer.backend_tokenizer.enable_padding(direction="left", length=16, pad_id=ids[0])
    assert Encoder(tokenizer).first_tokens == [tokenizer.bos_token_id]
    assert "".join(map(Decoder(tokenizer.backend_tokenizer).push, ids)) == " and 1"
