import pytest

import tieredkv
from tests.hf.test_families import MIXED
from tests.hf.test_formats import FIXTURES
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.evaluate.inspection import inspect
from tieredkv.memory.policies.head_budgets import RETRIEVES


def saved(path, spec, tokens, model=None, rows=1):
    model = model or tiny_model(max_position_embeddings=512)
    cache = tieredkv.attach(model, spec)
    logits_of(model, random_ids(tokens, rows), cache)
    cache.save(path)
    return cache


@pytest.mark.parametrize("spec", ["exact", "sink:4,96", "evict:budget=128", "adaptive:budget=128", "tiered", "kmeans"])
def test_a_short_text_is_exact_and_the_bytes_add_up(spec, tmp_path):
    cache = saved(tmp_path / "s", spec, 75, rows=2)
    found = inspect(tmp_path / "s", row=1)
    assert [(head.layer, head.index) for head in found.heads] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert 2 * sum(head.nbytes for head in found.heads) == cache.nbytes
    assert all(head.pinned + head.recent + len(head.ages) == 75 for head in found.heads)
    assert (found.fates(75)[..., 0] == 1).all()


def test_each_stretch_has_its_fate(tmp_path):
    def fates(spec, tokens=400, model=None):
        saved(tmp_path / "s", spec, tokens, model)
        found = inspect(tmp_path / "s")
        return found, found.fates(4)

    assert fates("sink:4,100")[1][0].tolist() == [[0.04, 0, 0.96], [0, 0, 1], [0, 0, 1], [1, 0, 0]]
    found, evicted = fates("evict:budget=128")
    head = found.heads[0]
    assert not evicted[..., 1].any() and 100 * evicted[0, :, 0].sum() == pytest.approx(4 + head.recent + head.capacity)
    assert not fates("budget=128,heads=uniform,bits=16")[1][..., 2].any()  # nothing leaks within the trained length
    found, long = fates("budget=128,heads=uniform,bits=8", 1024)
    assert found.age_cap == 256 and found.heads[0].bits == "8/8" and not long[:, :3, 1].any() and long[:, 3, 1].all()
    assert fates("kmeans:m=8,leak=0")[0].heads[0].weights.sum() == pytest.approx(400, rel=1e-3)

    found, mixed = fates("sink:4,100", model=tiny_model("gemma3_text", head_dim=16, **MIXED))
    assert [(head.pinned, head.recent) for head in found.heads[1:3]] == [(0, 24), (4, 100)]
    assert mixed.sum(-1).tolist() == [pytest.approx([1] * 4)] * 4


def test_retrieval_heads_are_told_apart(command, tmp_path):
    cache = saved(tmp_path / "s", "adaptive:budget=128", 900)
    budgets = cache.memory.budgets
    retrieving = [(head.layer, head.index) for head in inspect(tmp_path / "s").heads if head.kind == "retrieves"]
    assert retrieving == [(layer, head) for layer, heads in enumerate(budgets.retrieval_heads) for head in heads] != []
    done = command("inspect", "s", "--plot", "s.png")
    assert f"900 tokens in {cache.nbytes:,} bytes" in done.out and f"{budgets.most_slots(RETRIEVES):,}" in done.out
    assert "mean weight" in done.out and (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("*.tkv")))
def test_every_format_can_be_inspected(command, name):
    assert " tokens in " in command("inspect", FIXTURES / name).out


def test_what_cannot_be_inspected_is_named(command, tmp_path):
    tieredkv.attach(tiny_model(), "sink").save(tmp_path / "empty")
    saved(tmp_path / "s", "sink", 1)
    (tmp_path / "text").write_text("no state")
    assert command("inspect", "s", "--plot", "s.svg").code == 0
    for arguments, message in [
        (["absent"], "cannot open"),
        (["text"], "not a state file"),
        (["empty"], "read nothing"),
        (["s", "--row", 1], "no row 1"),
    ]:
        done = command("inspect", *arguments)
        assert done.code == 1 and message in done.err
