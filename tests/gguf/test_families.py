"""Hybrids, attention sinks, layers that share keys, and LongRoPE."""

from dataclasses import replace

import numpy as np
import pytest

from tests.gguf import files
from tests.gguf.runs import random_ids
from tieredkv import StateError
from tieredkv.memory import files as state_files
from tieredkv.runtimes.gguf import recurrent
from tieredkv.runtimes.gguf.stock import Stock
from tieredkv.runtimes.loading import load_runtime

FAMILIES = [*files.HYBRIDS, "gpt-oss", "gemma4-shared"]
SPEC = "adaptive:budget=96,heads=uniform"


def read(runtime, spec, ids):
    cache = runtime.new_cache(spec)
    runtime.step([(cache, ids)], logits=False)
    return cache


def decoded(runtime, cache, ids):
    return np.concatenate([runtime.step([(cache, [token])]) for token in ids])


def is_close(got, expected):
    return np.abs(got - expected).mean() < 0.01 * expected.std()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("path", ["core", "watched", "torch"])
def test_it_is_stock_llama_cpp_while_the_text_fits(opened, name, path):
    runtime, ids = opened(name), random_ids(120)
    stock, cache = Stock(runtime.model, 120, 1).predict(ids, range(100, 120)), runtime.new_cache("exact")
    cache.memory.use_kernels = path != "torch"
    cache.memory.watcher = (lambda layer, inputs: None) if path == "watched" else None
    runtime.step([(cache, ids[:100])], logits=False)
    got = [decoded(runtime, cache, ids[100:103]), runtime.predict([(cache, ids[103:])], range(17))]
    assert is_close(np.concatenate(got), stock)


@pytest.mark.parametrize("name", FAMILIES)
def test_bytes_stay_flat_and_a_fork_and_a_saved_state_go_on_alike(opened, tmp_path, name):
    runtime, more = opened(name), random_ids(6, 1)
    cache = read(runtime, SPEC, random_ids(400))
    nbytes, arenas = cache.nbytes, sum(arena.table.nbytes for arena in cache.memory.rows[0].arenas)
    assert nbytes - arenas == cache.architecture.recurrent_bytes
    assert (nbytes > arenas) == (name in files.HYBRIDS)
    runtime.step([(cache, random_ids(400, 2))])
    assert cache.nbytes == nbytes

    twin = cache.fork()
    expected = decoded(runtime, cache, more)  # the fork's state must outlive this
    twin.save(tmp_path / "state")
    assert np.array_equal(decoded(runtime, twin, more), expected)
    assert np.array_equal(decoded(runtime, runtime.load_cache(tmp_path / "state"), more), expected)


@pytest.mark.parametrize(("name", "use_kernels"), [*((name, True) for name in FAMILIES), ("lfm2", False)])
def test_rows_in_a_batch_are_as_they_are_alone(opened, name, use_kernels):
    runtime, count = opened(name), recurrent.MOST_ROWS + 2
    together = [read(runtime, "sink:4,28", random_ids(30 + row, row)) for row in range(count - 2)]
    together += [together[0].fork(), runtime.new_cache("sink:4,28")]
    steps = [
        {row: random_ids(1, row) for row in (0, count - 2, 1)},
        {row: random_ids(1, 20 + row) for row in range(count)},
        {row: random_ids(length, 40 + row) for row, length in [(5, 3), (2, 3), (0, 7), (1, 1), (9, 1)]},
        {row: random_ids(1, 60 + row) for row in reversed(range(count))},
    ]
    alone = [cache.fork() for cache in together]
    for cache in together:
        cache.memory.use_kernels = use_kernels
    got = [runtime.step([(together[row], ids) for row, ids in rows.items()]) for rows in steps]
    for logits, rows in zip(got, steps, strict=True):
        for mine, (row, ids) in zip(logits, rows.items(), strict=True):
            assert is_close(mine, runtime.step([(alone[row], ids)])[0])


@pytest.mark.parametrize("name", files.HYBRIDS)
def test_a_batch_that_fails_leaves_the_recurrent_states_of_other_rows_whole(opened, name):
    runtime = opened(name)
    expected = runtime.step([(read(runtime, "exact", random_ids(10, 1)), [9])])
    first, other, last = caches = [runtime.new_cache("exact") for _ in range(3)]
    runtime.step([(cache, random_ids(10, row)) for row, cache in enumerate(caches)])
    first.memory.watcher = lambda layer, inputs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        runtime.step([(first, [9]), (last, [9])])
    assert is_close(runtime.step([(other, [9])]), expected)


def test_a_row_is_refused_if_its_batch_failed_before_the_first_attention(opened, monkeypatch):
    runtime = opened("lfm2")
    cache = read(runtime, "exact", random_ids(10))
    cache.memory.use_kernels = False
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tieredkv.torch.batch.Batch.attend", lambda *given: 1 / 0)
        runtime.step([(cache, [9])])
    with pytest.raises(StateError, match="interrupted"):
        runtime.step([(cache, [9])])


def test_a_recurrent_state_is_not_copied_while_its_rows_keep_stepping(opened, monkeypatch):
    runtime, copies = opened("qwen3.5"), []
    rows = [(runtime.new_cache(SPEC), [9]) for _ in range(2)]
    runtime.step(rows)
    for name in ("packed", "unpacked"):
        usual = getattr(recurrent.StateFormat, name)
        monkeypatch.setattr(recurrent.StateFormat, name, lambda *given, usual=usual: copies.append(1) or usual(*given))
    for batch in (rows, rows[:1], rows[:1], rows[1:], rows):
        runtime.step(batch)
        assert rows[0][0].nbytes and not copies
    twin = rows[0][0].fork()
    runtime.step(rows)
    assert twin.nbytes and len(copies) == 1


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x.astype(np.float16), lambda x: x * np.nan])
def test_a_damaged_recurrent_state_never_reaches_llama_cpp(opened, tmp_path, damage):
    runtime = opened("lfm2")
    header, arenas = read(runtime, SPEC, random_ids(20)).exported()
    damaged = {name: damage(numbers) for name, numbers in header.recurrent[0].items()}
    state_files.write(tmp_path / "state", replace(header, recurrent=(damaged,)), arenas)
    with pytest.raises(StateError, match="recurrent state"):
        runtime.load_cache(tmp_path / "state")


def test_stock_llama_cpp_forgets_a_branch_of_a_hybrid(opened):
    stock, ids = opened("qwen3.5").stock(64), random_ids(40)
    stock.predict(ids[:30], [])
    with stock.branch():
        expected = stock.predict(ids[30:], range(10))
    assert np.array_equal(stock.predict(ids[30:], range(10)), expected)


def test_longrope_keeps_its_short_factors_for_a_short_length_and_a_state_that_began_with_them(tiny, opened, tmp_path):
    full, ids = opened("phi3-longrope"), random_ids(100)
    short = load_runtime(str(tiny("phi3-longrope").path), trained_length=512)
    stock = Stock(full.model, 100, 1).predict(ids, range(90, 100))
    assert not is_close(decoded(full, read(full, "exact", ids[:90]), ids[90:]), stock)

    cache = read(short, "exact", ids[:90])
    header, arenas = cache.exported()
    assert is_close(decoded(short, cache.fork(), ids[90:]), stock)
    # Earlier releases had the short factors at any length.
    for length in (512, files.TRAINED):
        state_files.write(tmp_path / "state", replace(header, trained_length=length), arenas)
        assert is_close(decoded(full, full.load_cache(tmp_path / "state"), ids[90:]), stock)
