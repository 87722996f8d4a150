"""The plugin in vLLM's engine: its tokens against stock vLLM's, its KL from our transformers runtime, and what fits.

With no GPU, run it with .venv-vllm/bin/python, which `make test-vllm` sets up.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from common import make_parser, read_tokens, verdict
from records import PACKAGES, Recorder

import tieredkv
from tieredkv.memory.spec import parse
from tieredkv.runtimes.transformers.loading import load_model

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
MODEL, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", 32_768
POOL, SMALL_POOL = 2 << 30, 1 << 26  # bytes
ROOMY, PROMPTS, ANSWER = "adaptive:budget=1024", 8, 32


class Result(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: torch.Tensor  # [tokens, vocabulary]
    cached: int


@contextmanager
def engine(model, spec, **options):
    """Stock vLLM if `spec` is None."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    usual = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_logprobs": -1}
    usual |= {"kv_cache_memory_bytes": SMALL_POOL, "max_num_seqs": 16, "disable_log_stats": False}
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **usual | ({"additional_config": {"tieredkv": spec}} if spec else {}) | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts, tokens, with_logprobs=True, **chat_options):
    """Greedily, and all at once. The `prompts` are lists of ids, or else they are all lists of messages."""
    from vllm import SamplingParams

    wanted = {"logprobs": -1, "flat_logprobs": True} if with_logprobs else {}
    options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **wanted)
    if isinstance(prompts[0][0], dict):
        replies = llm.chat(prompts, options, use_tqdm=False, **chat_options)
    else:
        replies = llm.generate([{"prompt_token_ids": each} for each in prompts], options, use_tqdm=False)
    results = []
    for reply in replies:
        (answer,), logprobs = reply.outputs, None
        if flat := answer.logprobs:
            ids, values = (torch.tensor(each).view(tokens, -1) for each in (flat.token_ids, flat.logprobs))
            logprobs = torch.zeros(tokens, ids.max() + 1).scatter(1, ids, values)
        results.append(Result(reply.prompt_token_ids, list(answer.token_ids), logprobs, reply.num_cached_tokens))
    return results


@torch.no_grad()
def predictions(model, spec, prompt, answer, pins=0):
    """The log-probabilities [answer, vocabulary] of our transformers runtime, which reads the request alone."""
    cache, ids = tieredkv.attach(model, spec), torch.tensor([prompt + answer[:-1]])
    cache.pin(pins)
    return model(ids, past_key_values=cache, logits_to_keep=len(answer)).logits[0].log_softmax(-1)


def divergence(model, spec, result, pins=0):
    """The mean KL of an answer's predictions from those."""
    expected = predictions(model, spec, result.prompt, result.tokens, pins)
    return (expected.exp() * (expected - result.logprobs)).sum(-1).mean().item()


def fitting(llm):
    """How many requests of the greatest length fit the pool, by the figure that vLLM logs."""
    return llm.llm_engine.vllm_config.cache_config.kv_cache_max_concurrency


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    args = parser.parse_args(arguments)
    recorder = Recorder("in_vllm", args, (*PACKAGES, "vllm"))
    model, tokenizer = load_model(args.model, "cpu", "float32")
    length, pool = 8 * parse(args.memory).budget, {"kv_cache_memory_bytes": POOL, "max_model_len": LONG}
    texts = {path.name: read_tokens(tokenizer, path, args.skip, max(length, 8192)).tolist() for path in args.texts}
    short = [ids[900 * at :][: 100 * (at + 1)] for ids in texts.values() for at in range(PROMPTS)]

    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # for stock vLLM, which is only to count
    answers, counts = [], []
    for spec, options in ((None, {}), (ROOMY, {}), (ROOMY, {"enable_prefix_caching": True})):
        with engine(args.model, spec, **pool, **options) as llm:
            answers.append([each.tokens for each in generate(llm, short, ANSWER, with_logprobs=False)])
            counts.append(fitting(llm))
    with engine(args.model, args.memory, **pool) as llm:
        results = generate(llm, [ids[:length] for ids in texts.values()], ANSWER)
    distances = [divergence(model, args.memory, each) for each in results]

    same = sum(ours == stock for ours, stock in zip(answers[1], answers[0], strict=True))
    figures = {f"answers of {ANSWER} greedy tokens that are stock vLLM's, of {len(short)} that fit {ROOMY}": same}
    figures |= {
        f"KL from the transformers runtime after {length:,} tokens of {x}": y
        for x, y in zip(texts, distances, strict=True)
    }
    figures[f"requests of {LONG:,} tokens that fit a pool with {ROOMY}, as a multiple of stock"] = counts[1] / counts[0]
    figures["the same with the prefix cache"] = counts[2] / counts[0]
    recorder.save(recorder.part("model", "memory"), figures)
    met = [verdict("the same answers", same, at_least=len(short)), verdict("KL", max(distances), at_most=0.005)]
    return all([*met, verdict("requests that fit / stock", counts[1] / counts[0], at_least=25)])


if __name__ == "__main__":
    sys.exit(not main())
