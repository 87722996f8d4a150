"""A real model, through `vllm.LLM` and `vllm serve`."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import torch
from in_vllm import LONG, MODEL, POOL, ROOMY, divergence, engine, fitting, generate, predictions

from tests.server.harness import until
from tests.stream.vocabularies import PROSE
from tieredkv.runtimes.transformers.loading import load_model

# With keys of 4 bits, one code that rounds the other way sets two runs as far apart as the quantisation itself does.
SPEC = "adaptive:budget=256,bits=8/4"


def test_it_is_stock_while_the_text_fits_and_far_more_requests_fit(monkeypatch):
    ids = load_model(MODEL, "cpu", "float32")[1].encode(PROSE[:8000])
    found, pool = [], {"kv_cache_memory_bytes": POOL, "max_model_len": LONG}
    for spec in (ROOMY, None):
        with engine(MODEL, spec, **pool) as llm:
            results = generate(llm, [ids[:20], ids[100:300], ids[400:1200]], 24, with_logprobs=False)
            found.append(([each.tokens for each in results], fitting(llm)))
        monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")  # only stock vLLM needs it
    (ours, count), (stock, stock_count) = found
    assert ours == stock and count >= 25 * stock_count


def test_at_eight_times_the_budget_it_is_the_transformers_runtime():
    model, tokenizer = load_model(MODEL, "cpu", "float32")
    with engine(MODEL, SPEC, max_num_batched_tokens=700) as llm:
        (result,) = generate(llm, [tokenizer.encode(PROSE[:12_000])[:2048]], 16)
    assert len(result.prompt) == 2048 and divergence(model, SPEC, result) <= 0.005


def test_vllm_serve_takes_the_option_and_pins_a_system_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    line += ["--additional-config", json.dumps({"tieredkv": SPEC}), "--max-model-len", "1000000"]
    line += ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(1 << 27), "--max-num-seqs", "4"]
    client, log = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300), tmp_path / "log"
    usual = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

    def is_up():
        assert server.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with log.open("w") as file, subprocess.Popen(line, stdout=file, stderr=file, env=usual) as server:
        try:
            until(is_up, 600)
            message = {"role": "user", "content": f"{PROSE[:3000]}\n\nWhat is the capital of France?"}
            body = {"model": MODEL, "messages": [message], "temperature": 0, "max_tokens": 16}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            messages = [{"role": "system", "content": PROSE[:500]}, {"role": "user", "content": PROSE[4000:5200]}]
            body |= {"messages": messages, "max_tokens": 8, "n": 2, "temperature": 1, "seed": 0}
            body |= {"logprobs": True, "return_token_ids": True}
            instructed = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        finally:
            server.terminate()
    assert "Paris" in reply["choices"][0]["message"]["content"] and reply["usage"]["prompt_tokens"] > 512
    assert "Maximum concurrency for 1,000,000 tokens per request: 11.00x" in log.read_text()

    model, tokenizer = load_model(MODEL, "cpu", "float32")
    before, opener, _ = tokenizer.apply_chat_template(messages, tokenize=False).partition("<|im_start|>user\n")
    pins, prompt, choice = (
        len(tokenizer.encode(before + opener)),
        instructed["prompt_token_ids"],
        instructed["choices"][1],
    )
    served = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])
    pinned, unpinned = (
        (predictions(model, SPEC, prompt, choice["token_ids"], each)[range(len(served)), choice["token_ids"]] - served)
        for each in (pins, 0)
    )
    assert pinned.abs().max() < 0.01 and unpinned.abs().max() > 0.1
