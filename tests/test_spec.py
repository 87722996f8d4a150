import pytest

from tieredkv import SpecError
from tieredkv.spec import in_full, parse


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("adaptive", "adaptive:budget=1024"),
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
        ("adaptive:256", "the form is adaptive:budget=1024"),
        ("adaptive:buget=256", "no option 'buget'"),
        ("adaptive:pins=1,pins=2", "given twice"),
        ("kmeans:m=1.5", "m must be a whole number"),
        ("kmeans:rope=yes", "raw or none or reindex"),
        ("exact:budget=256", "the form is exact$"),
        ("", "choose from adaptive"),
        (256, "is a string"),
    ],
)
def test_a_bad_spec_gets_the_valid_form(spec, message):
    with pytest.raises(SpecError, match=message):
        parse(spec)
