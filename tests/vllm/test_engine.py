"""The plugin in vLLM's real engine, on tiny random models. A request is compared with our transformers runtime."""

from bisect import bisect_left

import pytest
import torch
from in_vllm import SMALL_POOL, divergence, engine, fitting, generate
from torch._dynamo.utils import counters

import tieredkv
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, tokenizer_of
from tests.test_vllm_parts import uneven_scorer
from tieredkv import calibrations
from tieredkv.errors import SpecError
from tieredkv.memory.layout import cache_bytes
from tieredkv.runtimes.transformers.families import describe
from tieredkv.runtimes.vllm.pages import Pager
from tieredkv.torch import trial

SPEC, CLOSE = "adaptive:budget=128", 0.001  # even heads in place of the uneven ones would give 0.02
LENGTHS = [1, 7, 30, 64, 90, 110, 111, 112, 128, 200, 255, 256, 257, 400, 700, 1024]
SLIDING = {"sliding_window": 48, "layer_types": 2 * ["sliding_attention", "full_attention"], "head_dim": 16}
FAMILIES = {  # vLLM has code of its own for all but the first
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 200},
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, "attn_implementation": "eager"},
    "gemma3_text": SLIDING,
}
TOKENIZER, CHAT = tokenizer_of("bytes", TEMPLATE), {"skip_tokenizer_init": False}


def saved(folder, family="llama", **overrides):
    """Its heads differ in size, and go by a scorer. With larger weights, one near-tie would upset all that follows."""
    overrides["initializer_range"] = 0.08
    model = model_for(TOKENIZER, model_type=family, num_hidden_layers=4, **FAMILIES.get(family, {}) | overrides)
    for part in (model, TOKENIZER):
        part.save_pretrained(folder)
    calibrations.keep_scorer(describe(model).checkpoint, uneven_scorer(4 * model.config.num_key_value_heads))
    return model


def prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(5, 700, (length,), generator=generator).tolist() for length in lengths]


def text(tokens, start=0):
    return TOKENIZER.decode(TOKENIZER.encode(PROSE[start : start + 8 * tokens])[:tokens])


def chat(instructions, question):
    """Messages of about so many tokens. Instructions of different lengths begin alike."""
    system = [{"role": "system", "content": text(instructions)}] if instructions else []
    return [*system, {"role": "user", "content": text(question, 20_000)}]


def opening(messages):
    """The tokens before the user's first message."""
    before, opener, _ = TOKENIZER.apply_chat_template(messages, tokenize=False).partition("<|im_start|>user\n")
    return len(TOKENIZER.encode(before + opener))


def check_pinned(model, chats, results, spec=SPEC):
    """Each is what the transformers runtime gives with its instructions pinned, and not what it gives without."""
    for messages, result in zip(chats, results, strict=True):
        pinned = divergence(model, spec, result, opening(messages))
        assert pinned < CLOSE
        if messages[0]["role"] == "system":
            assert divergence(model, spec, result) > 5 * pinned + CLOSE / 2


def preemptions(llm):
    return sum(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions")


def worst(model, results, spec=SPEC):
    return max(divergence(model, spec, each) for each in results)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_what_it_gets_on_transformers_far_past_its_trained_length(family, tmp_path):
    model = saved(tmp_path, family, max_position_embeddings=512)
    with engine(tmp_path, SPEC, max_model_len=1_000_000, max_num_batched_tokens=100, **CHAT) as llm:
        results = generate(llm, prompts([20, 100, 1500]), 24)
        answers = generate(llm, chats := [chat(40, 600)], 8)
        memory = tieredkv.attach(model, SPEC).memory
        budget_bytes = cache_bytes(memory.shapes, memory.policy.budget)
        assert SMALL_POOL / (1.03 * budget_bytes) <= fitting(llm) <= SMALL_POOL / memory.row_bytes
    assert worst(model, results) < CLOSE < divergence(model, "sink:4,124", results[-1])
    check_pinned(model, chats, answers)


@pytest.mark.parametrize(("max_model_len", "tokens"), [(None, 100), (1024, 300)])
def test_longrope_has_its_short_factors_unless_requests_may_be_longer(max_model_len, tokens, tmp_path):
    """The stock model switches factors by the length of its input, so each prompt is on its own side of 256."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": 8 * [1.0], "long_factor": 8 * [4.0]}
    model = saved(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=256)
    with engine(tmp_path, "adaptive", max_model_len=max_model_len) as llm:
        (result,) = generate(llm, prompts([tokens]), 1)
    expected = model(torch.tensor([result.prompt])).logits[0, -1:].log_softmax(-1)
    torch.testing.assert_close(result.logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}],
    ids=["one worker", "two tensor ranks", "two pipeline stages"],
)
def test_each_of_sixteen_requests_gets_what_it_gets_alone_though_some_are_preempted(options, tmp_path):
    """Only with the prefix cache does a running request need another page, so only then can the pool run out."""
    model = saved(tmp_path)
    crowded = {"num_gpu_blocks_override": 9, "enable_prefix_caching": True, "block_size": 32} | CHAT
    chats = [chat(*each) for each in ((70, 260), (40, 300), (0, 200), (25, 240), (55, 250), (70, 200), (40, 220))]
    with engine(tmp_path, SPEC, max_model_len=2048, max_num_batched_tokens=160, **crowded, **options) as llm:
        before = preemptions(llm)
        results = generate(llm, prompts(LENGTHS), 48)
        assert (between := preemptions(llm)) > before
        answers = generate(llm, chats, 36)
        assert preemptions(llm) > between
    assert worst(model, results) < CLOSE
    check_pinned(model, chats, answers)


def test_a_request_that_is_preempted_without_the_prefix_cache_is_read_again(tmp_path):
    model = saved(tmp_path)
    with engine(tmp_path, SPEC, max_model_len=2048) as llm:
        scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, iter(range(1 << 30))
        usual, before = scheduler.schedule, preemptions(llm)

        def schedule(*args, **kwargs):
            if next(steps) == 10:
                assert scheduler.reset_prefix_cache(reset_running_requests=True)
            return usual(*args, **kwargs)

        scheduler.schedule = schedule
        results = generate(llm, prompts(LENGTHS), 24)
        assert preemptions(llm) >= before + len(LENGTHS)
    assert worst(model, results) < CLOSE


def test_the_prefix_cache_resumes_a_folded_state(tmp_path):
    model, (start, *endings) = saved(tmp_path), prompts([800, 30, 300, 5])
    with engine(tmp_path, SPEC, max_model_len=2048, enable_prefix_caching=True) as llm:
        (first,) = generate(llm, [start], 250)
        later = generate(llm, [*(start + each for each in endings), start + first.tokens + endings[0]], 16)
    assert [each.cached for each in later] == [768, 768, 768, 1024]
    assert worst(model, [first, *later]) < CLOSE


def test_the_prefix_cache_shares_a_state_only_between_chats_that_pin_alike(tmp_path):
    """A chat, its next turn, and one with instructions too long for the budget. Then the first as a plain prompt."""
    turn = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": text(30)}]
    model, chats = saved(tmp_path), [chat(70, 300), chat(70, 300) + turn, chat(200, 100)]
    with engine(tmp_path, SPEC, max_model_len=2048, enable_prefix_caching=True, block_size=32, **CHAT) as llm:
        answers = [generate(llm, [each], 8)[0] for each in chats]
        (plain,) = generate(llm, [answers[0].prompt], 8)
    assert [each.cached for each in (*answers, plain)] == [0, 384, 0, 0]
    check_pinned(model, chats[:2], answers[:2])
    assert divergence(model, SPEC, answers[2], pins=most_pins(model, SPEC) // 2) < CLOSE
    assert divergence(model, SPEC, plain) < CLOSE


def most_pins(model, spec):
    def is_refused(pins):
        try:
            tieredkv.attach(model, spec).pin(pins)
        except SpecError:
            return True
        return False

    return bisect_left(range(1, 1024), True, key=is_refused)


def test_by_default_long_instructions_and_the_next_4096_tokens_are_exact(tmp_path, log):
    model, chats = saved(tmp_path, "qwen3", max_position_embeddings=16_384), [chat(6000, 4000), chat(900, 4600)]
    with engine(tmp_path, "adaptive", kv_cache_memory_bytes=1 << 27, **CHAT) as llm:
        fits, folded = generate(llm, chats, 8)
    assert len(fits.prompt) > 10_000 and divergence(model, "exact", fits) < 1e-6
    assert divergence(model, "adaptive", folded, opening(chats[1])) < 1e-5 < divergence(model, "adaptive", folded)
    budget, (line,) = tieredkv.attach(model, "adaptive").spec, [each for each in log() if each.startswith("tieredkv:")]
    assert (
        line.startswith(f"tieredkv: {budget} keeps 4,")
        and "pins up to 16,352 tokens of instructions, the first 1" in line
    )


def test_a_devices_kernels_are_all_tried_as_the_model_loads(tmp_path, monkeypatch):
    """That is before vLLM measures its memory or captures a graph. The CPU's kernels stand in for a GPU's."""
    from tieredkv.runtimes.vllm import worker

    usual_blueprint, usual_load, loaded = worker.blueprint_of, worker.Tiering.load_model, []

    def blueprint_of(*args):
        found = usual_blueprint(*args)  # which itself takes some steps on the CPU
        monkeypatch.setattr(trial, "DEVICE_TYPES", {"cpu"})
        return found

    def load_model(*args, **kwargs):
        usual_load(*args, **kwargs)
        loaded.append(set(trial._passed))

    saved(tmp_path, "gemma2")
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(trial, "_failed", set())
    monkeypatch.setattr(worker, "blueprint_of", blueprint_of)
    monkeypatch.setattr(worker.Tiering, "load_model", load_model)
    with engine(tmp_path, f"{SPEC},heads=uniform", **CHAT) as llm:
        generate(llm, [chat(40, 120), chat(0, 150)], 2)
    assert loaded == [trial._passed] and not trial._failed
    assert len(trial._passed) == 3  # a sliding layer, and a full one before and after its repack


def test_scratch_is_kept_for_prompts_that_all_pass_their_repack_in_one_step(tmp_path, monkeypatch):
    saved(tmp_path)
    (start, *endings), usual, passing = prompts([100, *12 * [30]]), Pager.attend, []

    def attend(pager, layer, requests, *rest):
        steps = [(pager.parts[each.slot], each.position, each.position + each.tokens) for each in requests]
        passing.append([part.nbytes for part, start, end in steps if start < part.opening.repack_at < end])
        usual(pager, layer, requests, *rest)

    monkeypatch.setattr(Pager, "attend", attend)
    with engine(tmp_path, SPEC, enable_prefix_caching=True, block_size=32, max_num_batched_tokens=512) as llm:
        from tieredkv.runtimes.vllm.worker import KERNEL_SCRATCH

        generate(llm, [start], 1)
        generate(llm, [start[:96] + each for each in endings], 1)
        layer, *_ = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert max(map(len, passing)) == 12 and max(map(sum, passing)) <= layer.impl._scratch_bytes - KERNEL_SCRATCH


def test_more_ranks_than_kv_heads_each_hold_a_copy(tmp_path):
    model = saved(tmp_path, "qwen3", num_key_value_heads=1)
    with engine(tmp_path, SPEC, max_model_len=2048, tensor_parallel_size=2) as llm:
        fits, folded = generate(llm, prompts([50, 600]), 16)
    assert divergence(model, SPEC, fits) < CLOSE
    # Each copy folds by its own queries, so it parts from one device, though by less than folding parts from stock.
    assert divergence(model, SPEC, folded) < divergence(model, "exact", folded)


def test_a_compiled_model_in_bfloat16_has_the_memory_too(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # it is traced, and inductor is left out
    model, graphs = saved(tmp_path, "qwen3").bfloat16(), counters["stats"]["unique_graphs"]
    with engine(tmp_path, "sink:4,124", max_model_len=2048, enforce_eager=False, dtype="bfloat16") as llm:
        results = generate(llm, prompts([50, 600]), 16)
        assert counters["stats"]["unique_graphs"] > graphs
    assert worst(model.float(), results, "sink:4,124") < 0.02 < divergence(model, "exact", results[1])
