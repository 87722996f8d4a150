import dataclasses

import pytest
import safetensors.torch
import torch

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.memory import files


@pytest.fixture
def saved(tmp_path):
    model, path = tiny_model(), tmp_path / "state.safetensors"
    cache = tieredkv.attach(model, "adaptive:budget=128")
    logits_of(model, random_ids(300), cache)
    cache.save(path)
    return model, cache, path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spec", ["adaptive:budget=128", "evict:budget=128", "exact", "sink:4,60", "kmeans", "tiered"])
def test_a_loaded_state_continues_bit_for_bit(spec, dtype, tmp_path):
    model = tiny_model(dtype=dtype, max_position_embeddings=256)
    cache, more = tieredkv.attach(model, spec), random_ids(200, rows=2, seed=1)
    logits_of(model, random_ids(301, rows=2), cache, attention_mask=torch.arange(301) >= torch.tensor([[0], [77]]))
    cache.save(tmp_path / "state")
    fresh = tiny_model(dtype=dtype, max_position_embeddings=256)
    loaded = tieredkv.load(fresh, str(tmp_path / "state"))
    assert (loaded.spec, loaded.nbytes, loaded.tokens_seen, loaded.counts) == (
        cache.spec,
        cache.nbytes,
        301,
        cache.counts,
    )
    assert torch.equal(logits_of(fresh, more, loaded), logits_of(model, more, cache))


def test_an_empty_cache_saves_and_loads(tmp_path):
    model = tiny_model()
    tieredkv.attach(model).save(tmp_path / "state")
    assert logits_of(model, random_ids(5, rows=3), tieredkv.load(model, tmp_path / "state")).shape[0] == 3


def rewrite(path, **changes):
    header, arenas = files.read(path)
    files.write(path, dataclasses.replace(header, **changes), list(arenas.values()))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def budgets(slots=9, rule="merge/1", heads=2):
    return lambda path: rewrite(path, budgets=[[(rule, slots)] * heads] * 2)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "not a state file": lambda path: torch.save({"a": torch.ones(1)}, path),
    "not a tieredkv state": lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path),
    "newer format 99": lambda path: safetensors.torch.save_file({}, path, {"tieredkv": "99"}),
    "header cannot be read": lambda path: safetensors.torch.save_file({}, path, {"tieredkv": "1", "header": "[]"}),
    "checksum": flip_last_byte,
    "wrong size": lambda path: rewrite(path, spec="adaptive:budget=128,bits=8"),
    "not those of this model's heads": budgets(heads=7),
    "above 0": budgets(0),
    "this machine has": budgets(10**12),
    "no rule 'merge/9'": budgets(rule="merge/9"),
    "natural number": lambda path: rewrite(path, rows=[{"length": -5}]),
    "no memory 'mine'": lambda path: rewrite(path, spec="mine"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_wrong_file_is_named_and_left_alone(saved, cause):
    model, _, path = saved
    DAMAGE[cause](path)
    before = path.read_bytes()
    with pytest.raises(tieredkv.StateError, match=cause):
        tieredkv.load(model, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"seed": 1}, "another model"),
        ({"num_hidden_layers": 3}, "another model"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "another model"),
        ({"dtype": torch.bfloat16}, "in float32, and this one is in bfloat16"),
    ],
)
def test_a_state_of_another_model_is_refused(saved, other, cause):
    with pytest.raises(tieredkv.StateError, match=cause):
        tieredkv.load(tiny_model(**other), saved[2])


def test_missing_files_and_folders_are_named(saved, tmp_path):
    model, cache, _ = saved
    with pytest.raises(tieredkv.StateError, match="No such file"):
        tieredkv.load(model, tmp_path / "absent")
    with pytest.raises(tieredkv.StateError, match="cannot save .* No such file"):
        cache.save(tmp_path / "absent" / "state")


@pytest.mark.parametrize(("failure", "raised"), [(KeyboardInterrupt,) * 2, (OSError(28, "full"), tieredkv.StateError)])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, failure, raised, monkeypatch):
    def fail(descriptor):
        raise failure

    model, cache, path = saved
    before = path.read_bytes()
    logits_of(model, random_ids(10), cache)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(raised):
        cache.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_over_a_file_keeps_its_permissions_and_links(saved):
    _, cache, path = saved
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    cache.save(link, {"note": "kept"})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert files.read_header(path).notes == {"note": "kept"}


def test_a_refused_step_does_not_grow_a_state_past_what_its_file_can_say(tmp_path):
    model = tiny_model()
    logits_of(model, random_ids(256), cache := tieredkv.attach(model, "exact"))
    with pytest.raises(IndexError):
        logits_of(model, torch.tensor([[999]]), cache)
    cache.save(tmp_path / "state")
    assert tieredkv.load(model, tmp_path / "state").tokens_seen == 256
