"""Steps through llama.cpp: batches, states, Ctrl-C, and the kernels against Python."""

import gc
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tieredkv
from tests.gguf import files
from tests.gguf.runs import divergence, logits_of, random_ids, step
from tests.policies.outside import register_policies
from tieredkv import calibrations
from tieredkv.fit import corpus, regression
from tieredkv.fit.scorers import fit_scorer
from tieredkv.memory.policies import registry
from tieredkv.runtimes.gguf.library import api
from tieredkv.runtimes.loading import load_runtime
from tieredkv.runtimes.sizing import scorer_of
from tieredkv.torch.batch import Batch

SPEC = "adaptive:budget=128"


@pytest.fixture
def runtime(opened):
    return opened("llama")


@pytest.mark.parametrize("spec", [SPEC, "exact", "sink:4,60", "evict:budget=96", "tiered:e=8,m=32", "kmeans:m=32"])
def test_no_python_runs_while_llama_cpp_decodes(runtime, spec, monkeypatch):
    cache, decode, calls = runtime.new_cache(spec), api.llama_decode, []

    def watched(*arguments):
        calls.append("decode")
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        try:
            return decode(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(api, "llama_decode", watched)
    assert logits_of(runtime, cache, random_ids(1500), [700, 1, 1, 798]).isfinite().all()
    assert set(calls) == {"decode"} and cache.tokens_seen == 1500


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3-longrope"])
@pytest.mark.parametrize("spec", [SPEC + ",bits=16", "tiered:e=8,m=32"])
def test_python_in_each_layer_gives_what_the_whole_step_gives(opened, name, spec):
    runtime, ids, layers = opened(name), random_ids(420), []
    native, watched = runtime.new_cache(spec), runtime.new_cache(spec)
    watched.memory.watcher = lambda layer, inputs: layers.append(layer)
    expected, got = (logits_of(runtime, cache, ids, [300, 1, 119]) for cache in (watched, native))
    assert layers and divergence(expected, got) < 1e-4 and native.counts == watched.counts


def test_the_memory_stays_one_size_and_threads_change_nothing(runtime, monkeypatch):
    ids, (one, three) = random_ids(3 * files.TRAINED), (runtime.new_cache(SPEC) for _ in range(2))
    monkeypatch.setattr(runtime.stepper, "threads", 1)
    expected = logits_of(runtime, one, ids[:300], 300)
    size = one.nbytes
    monkeypatch.setattr(runtime.stepper, "threads", 3)
    assert torch.equal(logits_of(runtime, three, ids[:300], 300), expected)
    monkeypatch.setattr(runtime.stepper, "threads", 1)
    assert step(runtime, [(one, ids)]).isfinite().all() and one.nbytes == size


def test_each_row_of_a_batch_gets_what_it_gets_alone(runtime):
    """Some rows repack within the step, and together they take several of llama.cpp's batches."""
    specs, seen, counts = [SPEC, SPEC, "sink:4,60", "exact", SPEC], [0, 400, 30, 250, 90], [600, 1, 70, 9, 200]
    caches = [runtime.new_cache(spec + ",bits=16" * (spec == SPEC)) for spec in specs]
    for seed, (cache, count) in enumerate(zip(caches, seen, strict=True)):
        if count:
            runtime.step([(cache, random_ids(count, seed))], logits=False)
    rows = [(cache, random_ids(count, 9 + count)) for cache, count in zip(caches, counts, strict=True)]
    alone = torch.cat([step(runtime, [(cache.fork(), ids)]) for cache, ids in rows])
    assert divergence(alone, step(runtime, rows)) < 1e-3 < divergence(alone, alone.roll(1, 0))
    assert [cache.tokens_seen for cache in caches] == [*map(sum, zip(seen, counts, strict=True))]


def test_threads_of_python_can_share_a_runtime(runtime):
    def read(seed):
        return logits_of(runtime, empty.emptied(), random_ids(60, seed), 1)

    empty = runtime.new_cache("sink:4,28")
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(read, range(3))), list(map(read, range(3))), atol=0, rtol=0)


def test_a_row_that_grows_under_auto_gives_what_its_full_size_does(runtime):
    growing, ids = runtime.new_cache("adaptive"), random_ids(files.TRAINED + 100)
    assert growing.memory.exact_tokens == files.TRAINED
    expected = logits_of(runtime, runtime.new_cache(growing.spec), ids, 65)
    assert torch.equal(logits_of(runtime, growing, ids, 65), expected)


@pytest.mark.parametrize("past_repack", [-1, 0, 1, 300])
def test_a_state_goes_on_as_if_it_had_never_stopped(runtime, tmp_path, past_repack):
    cache = runtime.new_cache(SPEC)
    runtime.step([(cache, random_ids(cache.memory.plans[0][0].repack_at + past_repack))], logits=False)
    cache.save(tmp_path / "state")
    loaded, ids = runtime.load_cache(tmp_path / "state"), random_ids(50, 1)
    assert torch.equal(logits_of(runtime, loaded, ids, 7), logits_of(runtime, cache, ids, 7))


def test_a_state_knows_its_file_whatever_the_name_or_the_splitting(runtime, tiny, opened, tmp_path):
    path, cache = tiny("llama").path, runtime.new_cache("sink")
    runtime.step([(cache, [9])])
    cache.save(tmp_path / "state")
    parts = load_runtime(str(files.split(path, 3)))
    assert torch.equal(step(parts, [(parts.load_cache(tmp_path / "state"), [10])]), step(runtime, [(cache, [10])]))
    for other in (load_runtime(str(files.quantised(path, "Q8_0"))), opened("linear")):
        with pytest.raises(tieredkv.StateError, match="another model"):
            other.load_cache(tmp_path / "state")
        with pytest.raises(tieredkv.InputError, match="another model"):
            other.step([(cache, [9])])


@pytest.mark.parametrize("ids", [[], [-1], [files.VOCABULARY]])
def test_ids_that_the_model_lacks_are_refused_and_cost_nothing(runtime, ids):
    with pytest.raises(tieredkv.InputError, match="one or more ids"):
        runtime.step([(cache := runtime.new_cache("sink"), ids)])
    assert step(runtime, [(cache, [9])]).isfinite().all() and cache.tokens_seen == 1


def test_ctrl_c_stops_a_long_prompt_and_the_stream_can_go_on(tiny, monkeypatch):
    stream, whole = (tieredkv.Stream.from_pretrained(tiny("llama").path, "sink:4,60") for _ in range(2))
    text, decode, calls = "the keeper of the lighthouse went down to the sea. " * 120, api.llama_decode, []

    def interrupted(*arguments):
        calls.append(decode(*arguments))
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return calls[-1]

    whole.feed(text[:2000])
    monkeypatch.setattr(stream.runtime.model, "batch", 32)  # so that it comes within one of the stream's steps
    monkeypatch.setattr(api, "llama_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stream.feed(text[:2000])
    assert stream.cache.tokens_seen <= 96 < stream.tokens == whole.tokens
    assert "".join(stream.generate(8)) == "".join(whole.generate(8))

    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        list(stream.generate(8, eos_token_id=None))
    monkeypatch.undo()
    list(whole.generate(3, eos_token_id=None))
    assert stream.tokens == whole.tokens and list(stream.generate(4))[1:] == list(whole.generate(4))[1:]


def test_ctrl_c_waits_for_the_end_of_a_batch_that_runs_in_python(runtime):
    cache = runtime.new_cache("exact")
    cache.memory.watcher = lambda layer, inputs: layer or signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        runtime.step([(cache, random_ids(runtime.model.batch + 9))])
    assert cache.fork().tokens_seen == runtime.model.batch


def test_an_error_in_a_policy_comes_through_llama_cpp(runtime, monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    register_policies()
    cache = runtime.new_cache("longest:budget=96")
    assert step(runtime, [(cache, random_ids(300))]).isfinite().all() and cache.counts["merges"]
    monkeypatch.setattr(Batch, "attend", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runtime.step([(cache, [9])])
    assert step(runtime, [(runtime.new_cache("sink"), [9])]).isfinite().all()


def test_a_policy_of_ones_own_names_the_extra_that_it_lacks_and_costs_nothing(runtime, monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", dict(registry._POLICIES))
    register_policies()
    cache = runtime.new_cache("longest:budget=96")
    with monkeypatch.context() as patch, pytest.raises(tieredkv.UnsupportedError, match=r"torch is not.*transformers"):
        patch.setattr("tieredkv.errors.find_spec", lambda name: None)
        runtime.step([(cache, [9])])
    assert step(runtime, [(cache, [9])]).isfinite().all() and cache.tokens_seen == 1


def test_a_batch_that_ran_in_python_is_not_kept_alive(runtime):
    runtime.step([(cache := runtime.new_cache("exact"), [9])])
    cache.memory.watcher, arena = lambda layer, inputs: None, weakref.ref(cache.memory.rows[0].arenas[0])
    runtime.step([(cache, [9])])
    del cache
    gc.collect()
    assert arena() is None


def test_calibration_through_llama_cpp_finds_what_transformers_finds(runtime, tiny):
    source = load_runtime(str(tiny("llama").folder), dtype="float32")
    torch.testing.assert_close(runtime.calibrate(None), source.calibrate(None), rtol=0.02, atol=0)


@pytest.mark.parametrize("fitted_in", ["transformers", "llama.cpp"])
def test_every_quantisation_finds_the_scorer_of_its_source(tiny, opened, tmp_path, monkeypatch, fitted_in):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(corpus, "PASSAGES", 2)
    monkeypatch.setattr(regression, "STEPS", 20)
    made = tiny("llama")
    runtime = load_runtime(str(files.quantised(made.path, "Q8_0")))
    assert not scorer_of(model := runtime.new_cache("exact").architecture)
    fitted = fit_scorer(load_runtime(str(made.folder)) if fitted_in == "transformers" else opened("llama"))
    assert (cache := runtime.new_cache(SPEC)).memory.budgets.learned and scorer_of(model) == fitted
    assert step(runtime, [(cache, random_ids(400))]).isfinite().all()
    assert not scorer_of(opened("qwen2").new_cache("exact").architecture)

    fit_scorer(opened("llama"), seed=1)  # which changes that file's alone
    scorers = [each.new_cache(SPEC).memory.budgets.scorer for each in (runtime, opened("llama"))]
    assert scorers[0] == cache.memory.budgets.scorer != scorers[1]
