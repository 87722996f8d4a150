"""Log probabilities, through the official client."""

import pytest
import torch

from tests.server.harness import in_thread, say, text_of
from tests.server.test_answers import CALL
from tests.server.test_process import TOOLS


def spelled(tokens):
    return bytes(byte for each in tokens for byte in each.bytes).decode()


def test_a_completions_are_the_stock_models_whatever_the_sampling():
    with in_thread(template=None) as server:
        prompt, forced = server.tokenizer.encode("The keeper"), server.tokenizer.encode("a")[-1]
        options = {"model": "tiny", "prompt": prompt, "max_tokens": 3, "temperature": 0.5, "logit_bias": {forced: 100}}
        found = server.client.completions.create(**options, logprobs=2).choices[0].logprobs
        assert server.client.completions.create(**options).choices[0].logprobs is None
        with torch.no_grad():
            expected = server.model(torch.tensor([prompt + [forced] * 2])).logits[0, -3:].log_softmax(-1)
    assert (found.tokens, found.text_offset) == (["a"] * 3, [0, 1, 2])
    assert found.token_logprobs == pytest.approx(expected[:, forced].tolist(), abs=1e-4)
    for top, row in zip(found.top_logprobs, expected, strict=True):
        assert list(top.values()) == pytest.approx([*row.topk(2).values.tolist(), row[forced].item()], abs=1e-4)


@pytest.mark.parametrize(
    ("written", "options", "sent"),
    [
        ("A crab 🦀 walks.", {}, "A crab 🦀 walks."),
        ("One: ZQ, two.ZX three", {"stop": "ZX"}, "One: ZQ, two."),
        ("Wait.\n<tool_call>\n" + CALL, {"tools": TOOLS}, "Wait.\n"),
    ],
)
def test_a_chats_cover_the_text_that_is_sent_and_no_more(server, written, options, sent):
    options = options | {"logprobs": True, "top_logprobs": 3, "max_tokens": 99}
    say(server, written)
    reply = server.chat("Hello", **options)
    tokens = reply.choices[0].logprobs.content
    assert spelled(tokens) == text_of(reply) == sent
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].bytes == each.bytes for each in tokens)

    say(server, written)
    chunks = [chunk.choices[0] for chunk in server.chat("Hello", stream=True, **options)]
    assert [spelled(chunk.logprobs.content) for chunk in chunks] == [chunk.delta.content or "" for chunk in chunks]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == sent
