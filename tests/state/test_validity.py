"""Each edit is refused by `load`, and by `inspect` wherever the file alone shows it."""

import math

import pytest
import torch

import tieredkv
from tests.hf.test_formats import FIXTURES
from tests.models import logits_of, random_ids, tiny_model
from tests.state.edits import contents, fields, forged, put
from tieredkv.evaluate.inspection import inspect

SPEC = "adaptive:budget=128,bits=8/4,heads=uniform"


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


def saved(model, path, spec=SPEC, length=300):
    cache = tieredkv.attach(model, spec)
    logits_of(model, random_ids(length), cache)
    assert cache.counts["merges"] or (spec, length) != (SPEC, 300)
    cache.save(path)
    return contents(path)


def assert_refused(model, path, header, tensors, cause, by_inspect=True):
    path.write_bytes(forged(header, tensors))
    for attempt in [lambda: tieredkv.load(model, path), lambda: inspect(path)][: 1 + by_inspect]:
        with pytest.raises(tieredkv.StateError, match=cause) as refusal:
            attempt()
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (["rows", 0, "length"], -1, "natural number"),
        (["rows", 0, "length"], 2**70, "more tokens than were read"),
        (["rows", 0, "length"], 40, "a number that it cannot"),
        (["rows", 0, "checksum"], 2**32, "32 bits"),
        (["rows", 0, "first"], [1.5], "not ids"),
        (["rows", 0, "embedded"], 301, "more tokens than were read"),
        (["rows", 0], {}, "a field too few"),
        (["rows"], [], "0 rows cannot have read 300"),
        (["tokens_seen"], 0, "more tokens than were read"),
        (["tokens_seen"], 2**40, "cannot have read"),
        (["notes"], [], "notes"),
        (["dtype"], "int8\n", "dtype"),
        (["spec"], "mine\n:", "no memory 'mine'"),
        (["budgets", 0, 0, 1], True, "Expected `int`, got `bool`"),
        (["tables", 0, 0, "heads"], [1, 1], "each head of each layer once"),
        (["tables", 0, 1, "layer"], 2, "each head of each layer once"),
        (["tables", 0, 0, "layout", "bank"], 2**50, "wrong size"),
        (["tables", 0, 0, "layout", "block"], 0, "no room"),
        (["tables", 0, 0, "layout", "key_codec"], "3", "no format '3'"),
    ],
)
def test_an_edited_header_is_refused(model, path, place, value, cause):
    header, tensors = saved(model, path)
    put(header, place, value)
    assert_refused(model, path, header, tensors, cause)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("keys", (0, 0, 0), math.nan),
        ("probes", (1, 0, 3), math.inf),
        ("bank_keys", (0, 0, slice(2)), 255),  # its scale is now NaN
        ("age", (0, 0), -1),
        ("age", (0, 0), 1e30),
        ("ranges", (0, 1, 0), 0),
        ("events", (0, 0), -1),
    ],
)
def test_a_number_that_no_memory_writes_is_refused(model, path, name, place, value):
    header, tensors = saved(model, path)
    fields(header, tensors)[1, 0, name][place] = value
    assert_refused(model, path, header, tensors, f"{name} in layer 1 holds")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("arena.0", lambda tensor: tensor[:-1]),
        ("arena.0", lambda tensor: tensor.view(torch.int8)),
        ("arena.1", lambda _: torch.zeros(1)),
        ("0.0.0.bank_keys", lambda tensor: tensor[:, :-1]),
        ("0.0.0.bank_values", lambda tensor: tensor[..., :-1]),
        ("0.0.0.values", lambda tensor: tensor[:0]),
        ("0.1.0.bank_stats", torch.Tensor.double),
        ("0.1.0.more", lambda _: torch.zeros(1)),
        ("1.0.0.keys", lambda _: torch.zeros(2, 36, 16)),
        ("keys", lambda _: torch.zeros(1)),
    ],
)
def test_a_tensor_that_does_not_fit_the_others_is_refused(model, path, name, change):
    header, tensors = saved(model, path) if "arena" in name else contents(FIXTURES / "format-2-adaptive.tkv")
    assert_refused(model, path, header, tensors | {name: change(tensors.get(name))}, "do not match its header")


def test_a_length_takes_no_memory_that_the_file_does_not_bear_out(model, path):
    header, tensors = saved(model, path, "exact")
    header["tokens_seen"] = header["rows"][0]["length"] = 2**38
    assert_refused(model, path, header, tensors, "wrong size", by_inspect=False)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (["budgets", 0, 0, 1], 100_000, "budgets do not fit"),
        (["tables", 0, 1, "rule"], "merge/2", "filled by the rule 'merge/2'"),
        (["trained_length"], 0, "trained length"),
        (["trained_length"], 2**50, "trained length"),
        (["kept"], 3, "cannot have kept"),
    ],
)
def test_what_would_go_wrong_only_at_the_repack_is_refused_at_once(model, path, place, value, cause):
    header, tensors = saved(model, path, length=10)
    put(header, place, value)
    assert_refused(model, path, header, tensors, cause, by_inspect=False)


def test_a_row_of_padding_alone_loads_and_has_nothing_to_inspect(model, path):
    cache = tieredkv.attach(model, "exact")
    logits_of(model, random_ids(5, rows=3), cache, attention_mask=torch.tensor([[0], [1], [0]]).expand(3, 5))
    cache.save(path)
    assert tieredkv.load(model, path).batch_size == 3 and inspect(path, 1).length == 5
    with pytest.raises(tieredkv.InputError, match="read nothing yet in row 2"):
        inspect(path, 2)
