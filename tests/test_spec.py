from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tests.state.fuzzing import fuzzed
from tieredkv import SpecError
from tieredkv.memory.spec import in_full, parse


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("adaptive", "adaptive:budget=auto"),
        ("Auto", "adaptive:budget=auto"),
        ("Adaptive: budget = 256", "adaptive:budget=256"),
        ("adaptive:budget=64mib", "adaptive:budget=64MiB"),
        ("adaptive:budget=1.5 GiB, pins=0,", "adaptive:budget=1536MiB,pins=0"),
        ("budget=300", "adaptive:budget=300"),
        ("64mib", "adaptive:budget=64MiB"),
        ("evict:budget=20MB", "evict:budget=20MB"),
        (" exact ", "exact"),
        ("sink:4, 252", "sink:4,252"),
        ("sink:window=60", "sink:4,60"),
        ("kmeans:m=64,leak=0,rope=REINDEX", "kmeans:m=64,leak=0.0,rope=reindex"),
        ("tiered", "tiered:e=16,m=64"),
        ("tiered:e=16,m=64,nerode=32,tau=0.2,tv=0.05", "tiered:e=16,m=64"),
    ],
)
def test_a_spec_is_read_as_people_write_it(written, canonical):
    policy = parse(written)
    assert str(policy) == canonical
    assert parse(canonical) == parse(in_full(policy)) == policy


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("adaptive:budget=8", "80 to 1,048,576 tokens"),
        ("adaptve", "did you mean adaptive"),
        ("sink:4", "sink:PINS,WINDOW"),
        ("sink:4,0", "window must be a whole number from 1"),
        ("tiered:tau=-1", "tau must be a number of at least 0"),
        ("tiered:tau=nan", "tau must be"),
        ("tiered:tv=inf", "tv must be"),
        ("budget=1TiB", "up to 256GiB"),
        ("adaptive:budget=1TiB", "up to 256GiB"),
        ("adaptive:budget=12 parsecs", "a size such as 64MiB"),
        ("adaptive:budget=", "budget must be"),
        ("adaptive:256", "the form is adaptive:budget=auto"),
        ("adaptive:buget=256", "no option 'buget'"),
        ("adaptive:pins=1,pins=2", "given twice"),
        ("kmeans:m=1.5", "m must be a whole number"),
        ("kmeans:rope=yes", "raw or none or reindex"),
        ("adaptive:bits=a\nb", r"not 'a\\nb'"),
        ("exact:budget=256", "the form is exact$"),
        ("", "choose from adaptive"),
        (256, "is a string"),
    ],
)
def test_a_bad_spec_gets_the_valid_form(spec, message):
    with pytest.raises(SpecError, match=message):
        parse(spec)


NAMES = ["adaptive", "evict", "exact", "sink", "kmeans", "tiered"]
OPTIONS = {name: [option.name for option in fields(parse(name))] for name in NAMES}
WORDS = ["8/4", "4", "16", "uniform", "reindex", "none", "dpmeans", "max", "0.5", "1e-320", "1e308", "20KiB", "90kB"]
ODD = [
    "",
    "nan",
    "-inf",
    "1e999",
    "-0",
    "1_0",
    "١٢٨",
    "²",
    "9" * 400,
    "9" * 5000,
    "0B",
    "0.1B",
    "1e3MiB",
    "true",
    "a\nb",
]
PLAUSIBLE = st.integers(0, 6).map(str) | st.integers(60, 140).map(str) | st.sampled_from(WORDS)


@st.composite
def specs(draw, values, extra_keys):
    name = draw(st.sampled_from(NAMES))
    keys = draw(st.lists(st.sampled_from([*OPTIONS[name], *extra_keys] or [""]), max_size=3, unique=True))
    return f"{name}:" + ",".join(f"{key}{'=' * bool(key)}{draw(values)}" for key in keys)


@fuzzed(500)
@given(specs(PLAUSIBLE | st.sampled_from(ODD) | st.text(max_size=4), ["", "m"]) | st.text() | st.sampled_from(ODD))
def test_any_text_is_refused_in_one_line_or_is_a_spec_that_reads_back(text):
    try:
        policy = parse(text)
    except SpecError as error:
        assert "\n" not in str(error)
    else:
        assert parse(str(policy)) == parse(in_full(policy)) == policy


@pytest.fixture(scope="module")
def models():
    return [tiny_model(kind, max_position_embeddings=160, sliding_window=100) for kind in ("llama", "mistral")]


@fuzzed(80)
@given(text=specs(PLAUSIBLE, []), slides=st.booleans())
def test_any_spec_that_is_accepted_reads_saves_and_loads(models, tmp_path_factory, text, slides):
    model, path = models[slides], tmp_path_factory.getbasetemp() / "fuzzed.tkv"
    try:
        cache = tieredkv.attach(model, text)
    except SpecError:
        return
    assert logits_of(model, random_ids(200), cache).isfinite().all()
    cache.save(path)
    assert logits_of(model, random_ids(3), tieredkv.load(model, path)).equal(logits_of(model, random_ids(3), cache))
