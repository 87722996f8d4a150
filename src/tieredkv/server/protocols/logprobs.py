"""Log probabilities in OpenAI's two forms, which the other protocols borrow."""

from collections.abc import Sequence
from typing import Any

from tieredkv.session.logprobs import Candidate, Chosen


def of_chat(tokens: Sequence[Chosen]) -> dict[str, Any]:
    def described(each: Candidate) -> dict[str, Any]:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.spelling)}

    content = [described(each.own) | {"top_logprobs": [*map(described, each.likeliest)]} for each in tokens]
    return {"content": content, "refusal": None}


def of_completion(tokens: Sequence[Chosen]) -> dict[str, Any]:
    return {
        "tokens": [each.own.token for each in tokens],
        "token_logprobs": [each.own.logprob for each in tokens],
        "top_logprobs": [{one.token: one.logprob for one in (*each.likeliest, each.own)} for each in tokens],
        "text_offset": [each.offset for each in tokens],
    }
