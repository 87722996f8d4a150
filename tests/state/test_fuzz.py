"""Whatever is done to a state file, it is refused in one line, or it can be inspected, continued and saved."""

import json
import math
from contextlib import contextmanager, suppress

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import tieredkv
from tests.hf.test_formats import FIXTURES, fixed_model
from tests.models import logits_of, random_ids, tiny_model
from tests.state.edits import contents, fields, forged, put
from tests.state.fuzzing import fuzzed
from tests.stream.vocabularies import letters
from tieredkv import container
from tieredkv.archive import records
from tieredkv.evaluate import inspection, inspection_report

SPECS = ["adaptive:budget=96", "evict:budget=96", "exact", "sink:4,20", "kmeans:m=8", "tiered:e=4,m=8,rope=reindex"]
TEXT = "The keeper's key is under the third stone. " * 5
NUMBERS = st.integers(-2, 300) | st.sampled_from([2**k + d for k in (16, 31, 32, 39, 40, 53, 63, 70) for d in (-1, 0)])
WORDS = st.text(max_size=6) | st.sampled_from(["\ud800", "a\nb", "float16", "user", "assistant", *SPECS])
SCALARS = NUMBERS | WORDS | st.none() | st.booleans() | st.floats()
VALUES = NUMBERS | SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(WORDS, SCALARS, max_size=2)


class Subject:
    def __init__(self, folder):
        self.tokenizer, self.path, self.originals = letters(), folder / "state", []
        self.old_model = fixed_model()
        self.model = tiny_model(vocab_size=len(self.tokenizer), max_position_embeddings=128)
        for spec, text in [*((spec, TEXT) for spec in SPECS), (SPECS[0], TEXT[:60]), (SPECS[0], "")]:
            stream = tieredkv.Stream(self.model, self.tokenizer, spec)
            stream.feed(text)
            stream.save(self.path)
            self.originals.append(self.path.read_bytes())
        stream = tieredkv.Stream(self.model, self.tokenizer, SPECS[0], archive="1MiB")
        stream.feed(TEXT, source="notes.txt")
        "".join(stream.ask("Where is the key?", 2))
        assert stream.cache.counts["merges"]
        stream.save(self.path)
        self.archived = self.path.read_bytes()
        with container.opened(self.path) as file:
            self.passages, self.memory = b"".join(file.passages()), file.memory()

    def write(self, data):
        self.path.unlink()  # tensors that were read from it may still be mapped
        self.path.write_bytes(data)

    def use(self):
        with one_line_refusals():
            inspection_report.archive_of(self.path)
            inspection_report.render(inspection.inspect(self.path))
        with one_line_refusals():
            logits_of(self.model, random_ids(100) % 100, tieredkv.load(self.model, self.path))
        with one_line_refusals():
            stream = tieredkv.Stream.load(self.model, self.tokenizer, self.path)
            "".join(stream.generate(2))
            stream.feed("More.")
            "".join(stream.ask("Which stone?", 1))
            stream.save(self.path.with_name("again"))


@contextmanager
def one_line_refusals():
    try:
        yield
    except tieredkv.TieredKVError as error:
        assert "\n" not in str(error)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("fuzz"))


def places(tree, above=()):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree[:2]) if isinstance(tree, list) else ()
    return [place for key, value in items for place in [(*above, key), *places(value, (*above, key))]]


def edit(data, tree):
    put(tree, data.draw(st.sampled_from(places(tree))), data.draw(VALUES))


def spliced(data, original, reach):
    at = data.draw(st.integers(0, min(reach, len(original))))
    new = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 8, b"9", b"-"]))
    return original[:at] + new + original[at + data.draw(st.sampled_from([len(new), len(new), 0, 1 << 30])) :]


def with_memory(subject, data, change):
    """Changes the header and tensors of a plain state, or of the memory beside an archive."""
    original = data.draw(st.sampled_from(range(len(subject.originals) + 1)))
    subject.write([*subject.originals, subject.memory][original])
    header, tensors = contents(subject.path)
    change(header, tensors)
    subject.write(memory := forged(header, tensors))
    if original == len(subject.originals):
        container.write(subject.path, [subject.passages], memory)
    subject.use()


@fuzzed(60)
@given(st.data())
def test_an_edited_header(subject, data):
    def change(header, _):
        edit(data, header)
        with suppress(KeyError, TypeError):  # so that a length gets past the first check
            header["tokens_seen"] = max([header["tokens_seen"], *(row["length"] for row in header["rows"])])

    with_memory(subject, data, change)


@fuzzed(40)
@given(st.data())
def test_an_edited_note(subject, data):
    def change(header, _):
        name = data.draw(st.sampled_from(sorted(header["notes"])))
        edit(data, note := json.loads(header["notes"][name]))
        header["notes"][name] = json.dumps(note)

    with_memory(subject, data, change)


def fill(data, tensor):
    numbers = [0, -1, 100, 1e-40, 3e38, -3e38, -1e30, math.nan] if tensor.is_floating_point() else [0, 127]
    tensor[data.draw(st.sampled_from([..., 0, (0,) * min(2, tensor.dim()), (..., 0)]))] = data.draw(
        st.sampled_from(numbers)
    )


def edit_tensor(data, tensors):
    name = data.draw(st.sampled_from(sorted(tensors)))
    tensor, how = tensors.pop(name), data.draw(st.sampled_from(["fill", "cut", "cast", "rename", "drop"]))
    if how == "fill":
        fill(data, tensor)
    elif how == "cut":
        tensor = tensor.narrow(data.draw(st.integers(0, tensor.dim() - 1)), 0, data.draw(st.integers(0, 1)))
    elif how == "cast":
        tensor = tensor.to(data.draw(st.sampled_from([torch.bool, torch.uint8, torch.float8_e5m2, torch.float64])))
    elif how == "rename":
        name = name.replace(data.draw(st.sampled_from("01.")), data.draw(st.text("012.-", max_size=2)), 1)
    if how != "drop":
        tensors[name] = tensor


@fuzzed(50)
@given(st.data())
def test_an_edited_arena(subject, data):
    def change(header, tensors):
        assume(tensors)
        if name := data.draw(st.sampled_from([None] * 5 + sorted(views := fields(header, tensors)))):
            fill(data, views[name])
        else:
            edit_tensor(data, tensors)

    with_memory(subject, data, change)


@fuzzed(150)
@given(st.data())
def test_an_edited_state_of_an_older_format(subject, data):
    path = data.draw(st.sampled_from(sorted(FIXTURES.glob("format-[12]-*.tkv"))))
    header, tensors = contents(path)
    if data.draw(st.booleans()):
        edit(data, header)
    else:
        edit_tensor(data, tensors)
    subject.write(forged(header, tensors, path.name[7]))
    with one_line_refusals():
        inspection_report.render(inspection.inspect(subject.path))
    with one_line_refusals():
        logits_of(subject.old_model, random_ids(100), tieredkv.load(subject.old_model, subject.path))


@fuzzed(100)
@given(st.data())
def test_damaged_bytes(subject, data):
    original = data.draw(st.sampled_from([0, 2, None]))
    reach = data.draw(st.sampled_from([8, 512, 4000, 1 << 30]))
    subject.write(spliced(data, subject.archived if original is None else subject.originals[original], reach))
    subject.use()


@fuzzed(40)
@given(st.data())
def test_an_edited_container(subject, data):
    passages, memory = subject.passages, subject.memory
    if data.draw(st.booleans()):
        passages = spliced(data, passages, data.draw(st.sampled_from([32, 1 << 30])))
    else:
        memory = spliced(data, memory, 4000)
    container.write(subject.path, [passages], memory)
    subject.use()


@fuzzed(200)
@given(st.data())
def test_records_are_refused_or_read_alike_however_they_are_cut(subject, data):
    def decoded(blocks):
        with suppress(ValueError):
            return [entry for entries in records.decode(blocks) for entry in entries]

    passages = spliced(data, subject.passages, 1 << 30)
    cut = data.draw(st.integers(0, len(passages)))
    whole = decoded([passages])
    assert whole == decoded([passages[:cut], passages[cut:]])
    assert whole is None or decoded(map(records.encode, whole)) == whole
