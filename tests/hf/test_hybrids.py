"""Hybrids: the state of their convolutions and recurrent layers goes wherever the memory goes."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from pathlib import Path

import pytest
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tests.server import harness
from tests.state import edits
from tests.stream.vocabularies import PROSE, TEMPLATE, letters, tokenizer_of
from tieredkv.evaluate.inspection import inspect
from tieredkv.evaluate.transformers_subject import TransformersSubject
from tieredkv.runtimes.base import runtime_of
from tieredkv.runtimes.transformers import CompiledStep, cache_argument
from tieredkv.torch import recurrent
from tieredkv.torch.batch import Batch

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"head_dim": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Each has its options, and its names for a layer that mixes and for one that attends.
ASKED_FOR = {
    "qwen3_5_text": (DELTA, "linear_attention", "full_attention"),
    "qwen3_next": (DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}, "linear_attention", "full_attention"),
    "lfm2": ({"block_multiple_of": 16}, "conv", "full_attention"),
    "granitemoehybrid": (MAMBA | {"position_embedding_type": "nope"}, "mamba", "attention"),
}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
OTHERS = {
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128, "head_dim": 16},  # both in every layer
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "nemotron_h": NEMOTRON | {"layers_block_type": ["mamba", "mlp", "attention"], "head_dim": 16},
}
SMALL = "adaptive:budget=80,bits=16,heads=uniform"
each_family = pytest.mark.parametrize("family", ASKED_FOR)


def new_hybrid(family, attends=(False, True, False, True), **overrides):
    if family in OTHERS:
        model = tiny_model(family, **OTHERS[family] | overrides)
    else:
        options, *names = ASKED_FOR[family]
        layers = {"layer_types": [names[each] for each in attends], "num_hidden_layers": len(attends)}
        model = tiny_model(family, **options | layers | overrides)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as they begin, they forget within a token or two
            weight.data.fill_(-3.0)
    return model


hybrid = once(new_hybrid)


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [*ASKED_FOR, *OTHERS])
def test_exact_before_folding_and_flat_after(family):
    model, ids = hybrid(family), random_ids(60, rows=2)
    cache = tieredkv.attach(model, "adaptive:budget=80")
    close(logits_of(model, ids, cache, [2, 1, 30, 1, 26]), logits_of(model, ids))
    assert {mixer.resumes for mixer in cache.architecture.mixers} == {family != "jamba"}
    logits_of(model, random_ids(40, rows=2), cache)
    early = cache.nbytes
    assert logits_of(model, random_ids(100, rows=2), cache).isfinite().all() and cache.nbytes == early

    subject = TransformersSubject(model)
    logits_of(model, ids, stock := subject.new_cache(None, 0))
    attention = 2 * 60 * sum(shape.token_bytes for shape in cache.architecture.shapes)
    arenas = sum(arena.data.nbytes for row in cache.memory.rows for arena in row.arenas)
    assert cache.nbytes - arenas == subject.nbytes(stock) - attention == 2 * cache.architecture.recurrent_bytes > 0


@each_family
def test_past_the_age_cap_a_token_is_read_as_the_stock_model_reads_one_at_the_cap(family):
    """The one attention layer is the last, so the stock model can be given its positions and its leak."""
    model = new_hybrid(family, (False, True), max_position_embeddings=128)
    model.set_attn_implementation("eager")
    ids, age = random_ids(129), torch.arange(128.0, -1, -1)
    held, leak = age.clamp(max=64), (age - 64).clamp(min=0) / 64
    held[:4], leak[:4] = 68 - torch.arange(4), 0
    inputs = {"position_ids": (128 - held).long()[None], "attention_mask": -leak.expand(1, 1, 129, 129)}
    expected = logits_of(model, ids, **inputs)[0, -1]
    got = logits_of(model, ids, tieredkv.attach(model, "evict:budget=256"), 50)[0, -1]
    assert (got - expected).abs().max() < 2e-4 < (logits_of(model, ids)[0, -1] - expected).abs().max() / 20


@pytest.mark.parametrize(("family", "dtype"), [*((each, "float32") for each in ASKED_FOR), ("qwen3_next", "bfloat16")])
def test_the_same_after_a_fork_and_after_save_and_load(family, dtype, tmp_path):
    model, path = new_hybrid(family, dtype=getattr(torch, dtype)), tmp_path / "state.tkv"
    cache, more = tieredkv.attach(model, "adaptive:budget=80"), random_ids(10, rows=2, seed=1)
    cache.save(path)
    assert tieredkv.load(model, path).nbytes == 0
    with torch.inference_mode():
        logits_of(model, random_ids(120), cache)
    cache.batch_repeat_interleave(2)
    cache.save(path)
    twins = [cache.fork(), tieredkv.load(model, path)]
    expected = logits_of(model, more, cache, [1, 9])
    for twin in twins:
        assert twin.nbytes == cache.nbytes and torch.equal(logits_of(model, more, twin, [1, 9]), expected)
    found = inspect(path, 1)
    assert found.recurrent_bytes + sum(head.nbytes for head in found.heads) == cache.nbytes // 2


@pytest.mark.parametrize("family", [*ASKED_FOR, "jamba"])
def test_the_rows_of_a_ragged_step_equal_each_alone(family):
    runtime = runtime_of(model := hybrid(family), letters())
    caches = [runtime.new_cache(spec) for spec in (SMALL, "sink:2,20", "exact", SMALL)]
    logits_of(model, random_ids(9), caches[3])
    twins = [cache.fork() for cache in caches]
    for seed, lengths in enumerate([(70, 1, 3, 3), (1, 20, 1, 20), (1, 1, 1, 1)]):
        ids = [random_ids(length, seed=4 * seed + row) for row, length in enumerate(lengths)]
        alone = torch.cat([logits_of(model, row, twin)[:, -1] for row, twin in zip(ids, twins, strict=True)])
        close(
            torch.from_numpy(runtime.step([(cache, row[0].tolist()) for cache, row in zip(caches, ids, strict=True)])),
            alone,
        )


@each_family
def test_padding_leaves_no_trace_even_in_a_chunk_that_has_nothing_else(family, monkeypatch):
    monkeypatch.setattr("tieredkv.runtimes.transformers.forward.CHUNK", 16)
    model, ids = hybrid(family), random_ids(50, rows=2)
    mask = torch.arange(50) >= torch.tensor([[17], [35]])
    mask[0, 30:33] = False
    got = logits_of(model, ids, tieredkv.attach(model, "exact"), attention_mask=mask.long())
    for row in range(2):
        close(got[row, mask[row]], logits_of(model, ids[row, mask[row]][None])[0])


@each_family
def test_generate_with_beams_equals_the_stock_model(family):
    model, ids = hybrid(family), random_ids(20, rows=2)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6}
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    cache = tieredkv.attach(model, SMALL)
    logits_of(model, ids[:, :10], cache, attention_mask=mask[:, :10])
    got = model.generate(ids, attention_mask=mask, **options, **cache_argument(model, cache))
    assert torch.equal(got[:3], model.generate(ids[:1], **options))
    assert torch.equal(got[3:, 7:], model.generate(ids[1:, 7:], **options))


def rename(tensors, old, new):
    tensors[new] = tensors.pop(old)


def of_both_rows(change):
    return lambda tensors: tensors.update({name: change(tensors[name]) for name in (FIRST, SECOND)})


FIRST, SECOND = "recurrent.0.1.conv.0", "recurrent.1.1.conv.0"
# Each has its edit, and whether the file alone shows it.
DAMAGE = {
    "NaN": (lambda tensors: tensors[SECOND][0, :1].fill_(torch.nan), True),
    "infinity": (lambda tensors: tensors[FIRST][0, :1].fill_(torch.inf), True),
    "one row lacks a part": (lambda tensors: tensors.pop(SECOND), True),
    "a row too many": (lambda tensors: tensors.update({"recurrent.2.1.conv.0": tensors[FIRST]}), True),
    "a strange name": (lambda tensors: rename(tensors, FIRST, "recurrent.0.x"), True),
    "whole numbers": (of_both_rows(torch.Tensor.int), True),
    "another type": (of_both_rows(torch.Tensor.double), False),
    "another size": (of_both_rows(lambda tensor: tensor[:, 1:]), False),
    "none at all": (lambda tensors: [tensors.pop(name) for name in list(tensors) if "recurrent" in name], False),
}


@each_family
def test_a_damaged_recurrent_part_is_refused(family, tmp_path):
    model, path, edited = hybrid(family), tmp_path / "state.tkv", tmp_path / "edited.tkv"
    logits_of(model, random_ids(9, rows=2), cache := tieredkv.attach(model, SMALL))
    cache.save(path)
    for edit, is_plain in DAMAGE.values():
        header, tensors = edits.contents(path)
        edit(tensors)
        edited.write_bytes(edits.forged(header, tensors))
        with pytest.raises(tieredkv.StateError, match="is damaged.*recurrent state|is damaged.*arena"):
            inspect(edited) if is_plain else tieredkv.load(model, edited)

    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[FIRST]["data_offsets"][0]] ^= 1
    edited.write_bytes(data)
    with pytest.raises(tieredkv.StateError, match="checksum"):
        tieredkv.load(model, edited)
    cache.memory.rows[1].recurrent["0.conv.0"] = cache.memory.rows[1].recurrent["0.conv.0"] * torch.nan
    with pytest.raises(tieredkv.StateError, match="row 1 holds NaN"):
        cache.save(path)


def test_a_model_with_no_mixers_refuses_a_recurrent_part(tmp_path):
    model, path = tiny_model(), tmp_path / "state.tkv"
    logits_of(model, random_ids(9), cache := tieredkv.attach(model, SMALL))
    cache.save(path)
    header, tensors = edits.contents(path)
    assert "recurrent" not in header
    path.write_bytes(edits.forged(header, tensors | {"recurrent.0.0.conv.0": torch.zeros(2, 2)}))
    with pytest.raises(tieredkv.StateError, match="recurrent state is missing or surplus"):
        tieredkv.load(model, path)


def test_a_step_that_stops_after_a_mixer_is_not_taken_for_whole():
    model = new_hybrid("lfm2")
    cache = tieredkv.attach(model, SMALL)
    with model.model.layers[0].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        logits_of(model, random_ids(5), cache)
    with pytest.raises(tieredkv.StateError, match="interrupted"):
        logits_of(model, random_ids(5), cache)


def test_a_stock_pass_inside_a_step_is_left_alone():
    model, other, ids, inner = new_hybrid("lfm2"), hybrid("lfm2"), random_ids(5), []
    cache, stock = tieredkv.attach(model, SMALL), logits_of(other, ids)
    tieredkv.attach(other, SMALL)
    model.model.layers[0].register_forward_hook(lambda *_: inner.append(logits_of(other, ids)))
    close(logits_of(model, ids, cache), stock)
    close(inner[0], stock)


def test_a_state_follows_its_mixer_to_another_device():
    logits_of(model := hybrid("qwen3_5_text"), random_ids(5), cache := tieredkv.attach(model, SMALL))
    batch, inputs = Batch.of(cache.memory, random_ids(1).unbind()), torch.zeros(1, 64, device="meta")
    recurrent.step(batch, cache.architecture.mixers[1], lambda given, states: (given, states), inputs)
    moved = {name for name, state in cache.memory.rows[0].recurrent.items() if state.is_meta}
    assert moved == {"1.conv.0", "1.recurrent.0"}


def test_training_and_a_compiled_step_are_refused_and_torch_compile_falls_back():
    model, ids = new_hybrid("qwen3_5_text"), random_ids(9)
    cache, stock = tieredkv.attach(model, SMALL), logits_of(model, ids)
    with pytest.raises(tieredkv.UnsupportedError, match="hybrid cannot be trained"):
        model.train()(ids, **cache_argument(model, cache))
    with pytest.raises(tieredkv.UnsupportedError, match="hybrid's step cannot be compiled"):
        CompiledStep(model.eval())(ids[:, :1], cache)
    first = model(ids[:, :4], **cache_argument(model, cache)).logits  # with gradients on
    assert not any(each.requires_grad for each in cache.memory.rows[0].recurrent.values())
    close(torch.cat([first, logits_of(torch.compile(model, backend="eager"), ids[:, 4:], cache)], 1), stock)


def test_tune_refuses_one_before_it_writes_anything(tmp_path):
    model = new_hybrid("lfm2", vocab_size=len(tokenizer := tokenizer_of()))
    with pytest.raises(tieredkv.UnsupportedError, match="hybrid cannot be trained"):
        tieredkv.tune(model, tokenizer, PROSE[:3000], tmp_path / "out", "sink:4,20", steps=1, length=64)
    assert not (tmp_path / "out").exists()


def test_a_copy_of_the_model_has_mixers_of_its_own_and_detach_leaves_none():
    model, ids = new_hybrid("granitemoehybrid"), random_ids(9)
    cache, stock = tieredkv.attach(model, SMALL), logits_of(model, ids)
    twin = copy.deepcopy(model)
    tieredkv.detach(model)
    assert not any("forward" in vars(module) for module in model.modules())
    model.model.layers[0].mamba.out_proj.weight.data.zero_()
    close(logits_of(twin, ids, cache, 4), stock)


@pytest.mark.parametrize("family", ["lfm2", "falcon_h1"])
def test_branches_of_a_stock_cache_do_not_read_each_other(family):
    subject, text = TransformersSubject(model := hybrid(family)), random_ids(12)
    rows = [[5, 6, 7], [8, 9]]
    expected = torch.cat([logits_of(model, torch.cat([text, torch.tensor([row])], 1))[0, -2:] for row in rows])
    for spec in (None, "exact"):
        with torch.no_grad():
            subject.read(cache := subject.new_cache(spec, 0), text.tolist(), True)
            close(torch.from_numpy(subject.branch(cache, rows, [2, 2])), expected)


def test_the_commands_take_a_hybrid(command):
    (tokenizer := tokenizer_of("bytes", TEMPLATE)).save_pretrained("model")
    new_hybrid("qwen3_5_text", vocab_size=len(tokenizer), max_position_embeddings=256).save_pretrained("model")
    Path("text.txt").write_text(PROSE[:2500], encoding="utf-8")
    given = "--model", "model", "--memory", "adaptive:budget=128"

    done = command("calibrate", *given)
    scores = json.loads(Path(re.search(r"kept in (.*)", done.err)[1]).read_text())["scores"]
    assert done.code == 0 and [*map(len, scores)] == [2, 2]  # of the four layers, two attend

    done = command("compare", "text.txt", *given, "--memory", "exact", "--length", 200, "--json")
    small, exact = json.loads(done.out)["memories"]
    assert exact["kl"] < 1e-6 < small["kl"]

    assert command("run", "text.txt", *given, "--state", "read.tkv").code == 0
    done = command("chat", "--state", "read.tkv", "--max-new-tokens", 4, stdin=b"Hello\n/stats\n")
    held = re.search(r"([\d,]+) bytes \(adaptive", done.out + done.err)[1]
    assert re.search(rf"in {held} bytes, 4,096 of them recurrent state", command("inspect", "read.tkv").out)


def test_the_server_answers_several_at_once_as_it_does_each_alone_and_resumes_from_disk(tmp_path):
    options, *names = ASKED_FOR["granitemoehybrid"]
    model = {"model_type": "granitemoehybrid", "layer_types": names, **options}
    prompts = [PROSE[at : 4 * at] for at in (10, 100, 200)]
    with harness.in_thread(**model, batch=1) as server:
        alone = [harness.text_of(server.chat(prompt)) for prompt in prompts]
        second = harness.text_of(server.chat(prompts[2], alone[2], "And?"))
    with harness.in_thread(**model, folder=tmp_path) as server, ThreadPoolExecutor(3) as pool:
        assert [*map(harness.text_of, pool.map(server.chat, prompts))] == alone and len(set(alone)) == 3
    with harness.in_thread(**model, folder=tmp_path) as server:
        reply = server.chat(prompts[2], alone[2], "And?")
        assert harness.cached(reply) > 100 and harness.text_of(reply) == second
