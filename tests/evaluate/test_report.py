import pytest

from tieredkv.evaluate.report import format_bytes, render

LONG_SPEC = "tiered:e=16,m=64,nerode=32,tau=0.2,tv=0.05,g=1,merge=max,probes=16,rope=reindex,birth=dpmeans,pins=4"


def summary_of(spec, kl=12.3456):
    figures = {
        "memory": spec,
        "cross_entropy": 12.345,
        "kl": kl,
        "top1_agreement": kl and 1.0,
        "bytes": 1023 * 2**20,
        "read_tokens_per_second": 1_234_567.0,
        "decode_tokens_per_second": 12.34,
        "counts": dict.fromkeys(["births", "merges", "nerode_merges", "deaths", "refusals"], 123_456_789),
    }
    return {"tokens": 1_000_000, "full": None, "memories": [figures], "notes": ["a long note " * 20]}


def test_large_figures_and_a_long_spec_fit_80_columns_whole():
    text = render(summary_of(LONG_SPEC))
    assert max(map(len, text.splitlines())) <= 80
    assert LONG_SPEC in "".join(line.split()[0] for line in text.splitlines() if line)
    assert all(cell in text for cell in ("12.345 ", "12.3456", "100.0%", "1023.0 MiB", "1,234,567", "123,456,789"))


def test_columns_without_figures_are_left_out():
    assert "KL" in render(summary_of("exact"))
    assert "KL" not in render(summary_of("exact", kl=None))


@pytest.mark.parametrize(("nbytes", "text"), [(512, "0.5 KiB"), (2**20, "1.0 MiB"), (2**40, "1024.0 GiB")])
def test_bytes(nbytes, text):
    assert format_bytes(nbytes) == text
