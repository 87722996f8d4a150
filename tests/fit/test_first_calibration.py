"""The short fit of a model's first use, and the provisional memory that lets it wait."""

import copy
import pickle
import signal

import numpy as np
import pytest
import torch

import tieredkv
from tests.cli.test_loading import save_adapter
from tests.evaluate.folders import save_model_and_text
from tests.gguf import files
from tests.hf.test_compiled import stepped
from tests.hf.test_hybrids import new_hybrid
from tests.models import divergence, logits_of, random_ids, tiny_model
from tests.state.edits import contents, forged
from tests.stream.vocabularies import PROSE, letters, model_for, tokenizer_of
from tieredkv import calibrations, tuned
from tieredkv.cli.loading import load_model
from tieredkv.evaluate.transformers_subject import TransformersSubject
from tieredkv.fit import scorers
from tieredkv.memory.formats import widened
from tieredkv.runtimes.base import runtime_of
from tieredkv.runtimes.loading import load_runtime
from tieredkv.runtimes.sizing import scorer_of
from tieredkv.runtimes.transformers import cache_argument, calibration
from tieredkv.server.store import Store
from tieredkv.stream.conversation import Conversation

SPEC, AUTO, TRAINED = "adaptive:budget=100", "adaptive:budget=auto", 512
IDS = random_ids(900)[0].tolist()


def new_runtime(**options):
    tokenizer = tokenizer_of()
    return runtime_of(model_for(tokenizer, **{"max_position_embeddings": TRAINED} | options), tokenizer)


@pytest.fixture
def fits(monkeypatch):
    """The ids that each first calibration has read."""
    found, usual = [], scorers.first_scorer

    def counting(read, *rest):
        found.append(seen := [])
        return usual(lambda memory, ids: seen.extend(ids) or read(memory, ids), *rest)

    monkeypatch.setattr(scorers, "first_scorer", counting)
    return found


def assert_same(cache, other):
    assert not cache.memory.is_provisional and cache.memory.budgets == other.memory.budgets
    for row, its in zip(cache.memory.rows, other.memory.rows, strict=True):
        (mine,), (theirs,) = ([arena.in_numpy() for arena in each.arenas] for each in (row, its))
        assert mine.table.groups == theirs.table.groups
        for group in range(len(mine.table.groups)):
            for name, field in mine.fields(group).items():
                got, expected = (x if x.dtype.kind in "iu" else widened(x) for x in (field, theirs.field(group, name)))
                np.testing.assert_allclose(got, expected, atol=1e-3, rtol=1e-4, err_msg=name)


def test_it_reads_at_most_4000_tokens_in_all_and_only_once():
    runtime, counts = new_runtime(max_position_embeddings=32768), []
    runtime.new_cache("exact")
    runtime.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    assert runtime.new_cache(SPEC).memory.budgets.scorer and 3000 < sum(counts) <= 4000
    counts.clear()
    assert runtime.new_cache(AUTO).memory.budgets.scorer and not counts


def test_a_full_fit_and_a_shipped_scorer_outrank_it(tmp_path, monkeypatch):
    model = (runtime := new_runtime()).new_cache(SPEC).architecture
    first, fitted = scorer_of(model), scorers.fit_scorer(runtime)
    assert scorer_of(model) == fitted != first
    monkeypatch.setattr(calibrations, "SHIPPED", tmp_path)
    calibrations.scorer_path(model.checkpoint).rename(tmp_path / f"tiny.none.{model.checkpoint}.safetensors")
    assert scorer_of(model) == fitted


def test_retrieval_scores_remain_where_no_scorer_can_be_used(fits):
    assert new_runtime().new_cache(f"{SPEC},heads=retrieval").memory.budgets.retrieval_heads
    new_runtime(max_position_embeddings=200).new_cache(SPEC)
    tieredkv.attach(tiny_model(), SPEC)  # it has no tokenizer
    assert not fits and len(list(calibrations.cache_folder().rglob("*.json"))) == 3


def test_attach_finds_the_tokenizer_that_is_stored_with_the_model(tmp_path, fits):
    model = load_model(save_model_and_text(tmp_path)[0])[0]
    logits_of(model, random_ids(TRAINED - 1), cache := tieredkv.attach(model))
    assert not fits
    logits_of(model, random_ids(1), cache)
    assert len(fits) == 1 and cache.memory.budgets.scorer
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    calibrations.first_scorer_path(cache.architecture.checkpoint).unlink()
    assert not tieredkv.attach(model, SPEC).memory.budgets.scorer


@pytest.mark.parametrize(
    ("options", "pins", "tokens"),
    [
        ({}, 0, 500),
        ({}, 0, 9),
        ({}, 37, 304),
        ({"dtype": torch.bfloat16}, 0, 400),
        ({"max_position_embeddings": 200}, 0, 150),  # which goes by retrieval scores
        ({"model_type": "gemma2", "sliding_window": 100, "head_dim": 16}, 0, 400),
        ({"model_type": "mistral", "sliding_window": 3000}, 21, 400),
    ],
)
def test_a_late_calibration_gives_the_memory_of_an_early_one(options, pins, tokens):
    runtime = new_runtime(**options)

    def filled():
        (cache := runtime.new_cache(AUTO)).pin(pins)
        runtime.step([(cache, IDS[:tokens])])
        return cache

    late = filled()
    assert late.memory.is_provisional and not calibrations.cache_folder().exists()
    promised = late.memory.exact_tokens
    runtime.calibrate_for(late)
    assert_same(late, early := filled())
    assert any(late.memory.budgets.retrieval_heads) and late.memory.exact_tokens >= promised
    if "dtype" not in options:
        got, expected = (torch.tensor(runtime.predict([(each, IDS)], range(len(IDS)))) for each in (late, early))
        assert divergence(expected, got) < 1e-4 and late.counts == early.counts


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_gguf_model_calibrates_in_the_step_that_ends_its_opening(tmp_path, fits, family):
    runtime = load_runtime(str(files.build(family, tmp_path).path), trained_length=TRAINED)
    late = runtime.new_cache(AUTO)
    runtime.step([(late, IDS[: late.memory.exact_tokens - 1])])
    assert not fits
    got, early = runtime.step([(late, IDS[:200])]), runtime.new_cache(AUTO)
    runtime.step([(early, IDS[: late.tokens_seen - 200])])
    np.testing.assert_allclose(got, runtime.step([(early, IDS[:200])]), atol=1e-3)
    assert len(fits) == 1 and late.memory.budgets == early.memory.budgets and late.memory.budgets.scorer


def test_a_padded_batch_of_a_hybrid_is_calibrated_late():
    model, ids = new_hybrid("lfm2", max_position_embeddings=300), random_ids(400, rows=2)
    mask, results = torch.ones(2, 100), []
    mask[1, :60] = 0
    for is_late in (True, False):
        cache = tieredkv.attach(model)
        if not is_late:
            calibration.calibrate_for(model, cache, 300)
        logits_of(model, ids[:, :100], cache, attention_mask=mask)
        assert cache.memory.is_provisional == is_late
        results.append(logits_of(model, ids[:, 100:], cache))
    assert divergence(*results) < 1e-5


def test_forks_and_the_rows_of_a_batch_each_go_on_from_one_calibration(fits, tmp_path):
    runtime = new_runtime()
    runtime.step([(short := runtime.new_cache(AUTO), IDS[:400])])
    first, second = short.fork(), pickle.loads(pickle.dumps(short))
    runtime.step([(short, IDS[:5]), (first, IDS[:150])])
    runtime.step([(second, IDS[:150])])
    assert len(fits) == 1 and short.memory.is_provisional
    for each in (short, first):
        each.save(tmp_path / "state")
        assert runtime.load_cache(tmp_path / "state").memory.budgets == each.memory.budgets
    assert first.memory.budgets == second.memory.budgets and first.memory.budgets.scorer


def test_a_draft_that_brings_the_calibration_can_be_taken_back():
    runtime = new_runtime()
    runtime.step([(cache := runtime.new_cache(AUTO), IDS[: TRAINED - 4])])
    plain = cache.fork()
    cache.memory.only_row().set_mark(8)
    runtime.step([(cache, IDS[:8])])
    cache.memory.only_row().take_back(6)
    runtime.step([(plain, IDS[:2])])
    runtime.calibrate_for(plain)
    assert_same(cache, plain)


@pytest.mark.parametrize("by_user", [False, True])
def test_a_compiled_step_calibrates_too(graphs, by_user):
    model = tiny_model(max_position_embeddings=300)
    logits_of(model, random_ids(295), cache := tieredkv.attach(model))
    plain, ids = cache.fork(), random_ids(40)
    if by_user:
        got = logits_of(torch.compile(model, backend="eager", fullgraph=True), ids, cache, 1)
    else:
        got = stepped(tieredkv.CompiledStep(model), ids, cache)
    assert not cache.memory.is_provisional and divergence(logits_of(model, ids, plain), got) < 1e-5


def test_the_compiled_copy_of_an_attached_model_calibrates_too():
    model = tiny_model(max_position_embeddings=301)
    logits_of(model, random_ids(300), cache := tieredkv.attach(model))
    compiled = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
    tieredkv.detach(model)
    logits_of(compiled, random_ids(1), cache)
    assert not cache.memory.is_provisional


@pytest.mark.parametrize("tokens", [0, 300])
def test_a_provisional_state_resumes_and_calibrates_later(tmp_path, fits, tokens):
    runtime = new_runtime()
    (cache := runtime.new_cache(AUTO)).pin(20)
    if tokens:
        runtime.step([(cache, IDS[:tokens])])
    cache.save(path := tmp_path / "state")
    loaded = runtime.load_cache(path)
    assert loaded.memory.is_provisional and not fits
    assert np.array_equal(runtime.step([(loaded, IDS)]), runtime.step([(cache, IDS)])) and loaded.memory.budgets.scorer

    header, tensors = contents(path)
    for wrong in ("sink:4,60", "no such memory"):
        path.write_bytes(forged(header | {"provisional": wrong}, tensors))
        with pytest.raises(tieredkv.StateError):
            runtime.load_cache(path)


def test_ctrl_c_stops_a_calibration_in_an_answer_and_loses_nothing(tmp_path, monkeypatch):
    runtime = load_runtime(str(files.build("llama", tmp_path).path), trained_length=TRAINED)
    stream, options = tieredkv.Stream(runtime), {"do_sample": False, "eos_token_id": None}
    stream.feed(PROSE[:300])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            scorers, "regress", lambda *_, **__: signal.raise_signal(signal.SIGINT) or pytest.fail("it was put off")
        )
        for _ in stream.generate(TRAINED, **options):
            pass
    assert stream.cache.memory.is_provisional and TRAINED - 20 < stream.tokens < TRAINED
    assert "".join(stream.generate(40, **options)) and stream.cache.memory.budgets.scorer


def test_a_folder_that_cannot_be_written_costs_one_fit_a_process(tmp_path, fits):
    (tmp_path / "cache").write_text("a file stands in the way, even of root")
    with pytest.warns(tieredkv.CalibrationWarning, match="TIEREDKV_CACHE") as told:
        assert all(new_runtime().new_cache(SPEC).memory.budgets.scorer for _ in range(2))
    assert len(fits) == len(told) == 1


def test_a_fit_that_fails_is_told_and_not_tried_again():
    runtime, passes = new_runtime(), []
    runtime.step([(cache := runtime.new_cache(AUTO), IDS[:400])])
    runtime.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: passes.append(ids) or out * np.nan)
    with pytest.warns(tieredkv.CalibrationWarning, match="not finite"):
        runtime.calibrate_for(cache.fork())
    passes.clear()
    runtime.calibrate_for(cache)
    assert not (passes or cache.memory.is_provisional or runtime.new_cache(AUTO).memory.is_provisional)


def test_a_pass_that_fails_is_an_error_and_no_reason_to_do_without_a_scorer():
    runtime = new_runtime()
    runtime.calibrate(None)
    runtime.step([(cache := runtime.new_cache(AUTO), IDS[:400])])
    tieredkv.detach(runtime.model)
    with pytest.raises(tieredkv.StateError, match="not attached"):
        runtime.step([(cache, IDS)])
    runtime.new_cache("exact")
    runtime.step([(cache, IDS)])
    assert cache.memory.budgets.scorer


def test_a_scorer_that_another_process_kept_meanwhile_stands(monkeypatch):
    runtime, usual = new_runtime(), scorers.first_scorer
    model = runtime.new_cache("exact").architecture
    path = runtime.calibrator(model).fit_first_scorer([PROSE])
    theirs, budgets = path.read_bytes(), runtime.new_cache(SPEC).memory.budgets
    path.unlink()
    monkeypatch.setattr(scorers, "first_scorer", lambda *given: path.write_bytes(theirs) and usual(*given))
    assert runtime.new_cache(SPEC).memory.budgets == budgets and path.read_bytes() == theirs


@pytest.mark.parametrize("in_full", [False, True])
def test_a_tokenizer_that_was_left_to_pad_and_truncate_gives_the_same_scorer(in_full):
    def fitted(tokenizer):
        runtime = runtime_of(model_for(tokenizer, max_position_embeddings=TRAINED), tokenizer)
        calibrator = runtime.calibrator(runtime.new_cache("exact").architecture)
        return scorers.fit_scorer(runtime) if in_full else calibrator.fit_first_scorer().read_bytes()

    used = copy.deepcopy(tokenizer_of())
    used.pad_token = used.eos_token
    used("a batch of the user's", padding="max_length", truncation=True, max_length=80)
    assert fitted(used) == fitted(tokenizer_of()) and used.backend_tokenizer.truncation


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_scorer_owes_nothing_to_what_the_cache_has_read(tmp_path, family):
    runtime, found = load_runtime(str(files.build(family, tmp_path).path), trained_length=TRAINED), set()
    for ids in (IDS[:300], IDS[300:700]):
        runtime.step([(cache := runtime.new_cache(AUTO), ids)])
        runtime.calibrate_for(cache)
        found.add((path := calibrations.first_scorer_path(cache.architecture.checkpoint)).read_bytes())
        path.unlink()
    assert len(found) == 1


def test_a_gguf_model_does_not_calibrate_for_the_cache_of_another(tmp_path, fits):
    runtime = load_runtime(str(files.build("llama", tmp_path).path), trained_length=TRAINED)
    with pytest.raises(tieredkv.InputError, match="another model"):
        runtime.calibrate_for(new_runtime().new_cache(AUTO))
    assert not fits


def test_a_model_that_begins_to_train_is_calibrated_before_its_weights_change():
    model = tiny_model(max_position_embeddings=300)
    cache = tieredkv.attach(model)
    assert cache.memory.is_provisional
    model.train()(ids := random_ids(20), labels=ids, **cache_argument(model, cache)).loss.backward()
    assert not cache.memory.is_provisional


def test_a_measure_whose_branches_end_the_opening_is_of_the_calibrated_memory():
    subject, results = TransformersSubject(tiny_model(max_position_embeddings=300)), []
    for is_late in (True, False):
        cache = subject.new_cache(AUTO, 0)
        if not is_late:
            calibration.calibrate_for(subject._model, cache, 300)
        subject.read(cache, [IDS[:290]], True)
        results.append(torch.tensor(subject.branch(cache, [IDS[:400], IDS[:3]], [50, 3])))
        assert not cache.memory.is_provisional
    assert divergence(*results) < 1e-5


def test_keeping_an_answer_never_calibrates_since_ctrl_c_could_not_stop_that(fits, tmp_path):
    tokenizer, options = letters(), {"do_sample": False, "eos_token_id": None, "suppress_tokens": [0, 1, 2, 3, 4]}
    runtime = runtime_of(model_for(tokenizer, max_position_embeddings=TRAINED), tokenizer)
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content +", "m.content + '.' * 40 +")
    chat = Conversation(tieredkv.Stream(runtime))
    assert "".join(chat.answer("a" * 410, 10, **options)) and chat.keep()
    assert not fits and chat.stream.tokens > chat.stream.cache.memory.exact_tokens
    chat.stream.save(tmp_path / "state")
    streams = chat.stream, tieredkv.Stream.load(runtime, None, tmp_path / "state")
    assert len({"".join(each.ask("And then?", 10, **options)) for each in streams}) == len(fits) == 1
    assert_same(*(each.cache for each in streams))


def test_the_server_calibrates_as_it_starts(fits):
    assert Store(new_runtime(), AUTO, 1, None, 0).pinned(0).memory.budgets.scorer and len(fits) == 1


def test_the_command_calibrates_ahead_of_time_and_on_a_text(command, tmp_path, fits):
    folder, text = save_model_and_text(tmp_path)
    done = command("calibrate", "--model", folder)
    assert done.code == 0 and "number of slots" in done.out and "first" in done.err
    before = scorer_of(model := tieredkv.attach(load_model(folder)[0], SPEC).architecture)
    assert len(fits) == 1
    assert command("calibrate", text, "--model", folder).code == 0 and scorer_of(model) != before
    assert PROSE[:30] in tokenizer_of().decode(fits[1]) and PROSE[:30] not in tokenizer_of().decode(fits[0])


def test_the_command_does_not_take_a_damaged_scorer_for_a_fitted_one(command, tmp_path):
    folder, text = save_model_and_text(tmp_path)
    calibrations.keep_scorer(tieredkv.attach(load_model(folder)[0], "exact").architecture.checkpoint, b"damaged")
    done = command("calibrate", text, "--model", folder)
    assert done.code == 0 and "scorer kept in" in done.err and "is not used" in done.err


def test_a_tuned_folder_carries_the_first_scorer(tmp_path, fits):
    folder, out = save_model_and_text(tmp_path)[0], tmp_path / "tuned"
    tieredkv.tune(*load_model(folder), PROSE[:6000], out, SPEC, steps=1, length=128, chunk=128, learning_rate=0.01)
    before = tieredkv.attach(load_model(folder)[0], SPEC)
    assert (out / tuned.SCORER).read_bytes() == scorer_of(before.architecture)
    calibrations.first_scorer_path(before.architecture.checkpoint).unlink()
    calibrations._inheritances.clear()
    assert tieredkv.attach(load_model(str(out))[0], SPEC).memory.budgets == before.memory.budgets and len(fits) == 1


def test_an_adapter_whose_base_has_no_scorer_gets_a_first_one(tmp_path, fits):
    save_adapter(load_model(save_model_and_text(tmp_path)[0])[0], tmp_path / "adapter")
    for _ in range(2):
        assert runtime_of(*load_model(str(tmp_path / "adapter"))).new_cache(SPEC).memory.budgets.scorer
    assert len(fits) == 1
