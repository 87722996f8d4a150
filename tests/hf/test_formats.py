"""Files of every format version still open, and continue as they did under the release that wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tieredkv
from tests.models import logits_of, tiny_model
from tests.state.edits import contents, forged
from tieredkv import calibrations
from tieredkv.memory.files import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = {v: json.loads((FIXTURES / f"format-{v}.json").read_text()) for v in range(1, FORMAT_VERSION + 1)}
IDS = (torch.arange(420) ** 2 % 199 + 1)[None]
CHECKPOINT = "4b6d5fbce745d62eda248217a28b0fdf"  # of `fixed_model`


@torch.no_grad()
def fixed_model():
    """Its weights come from a formula, so they are the same under every version of torch."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(max_position_embeddings=256, **sizes)
    for index, (_, weight) in enumerate(sorted(model.named_parameters())):
        numbers = (torch.arange(weight.numel()) ** 2 * (2 * index + 37) % 1009 - 504) / 1024
        weight.copy_(numbers.view_as(weight) + (weight.dim() == 1))
    return model


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in EXPECTED for name in EXPECTED[version]])
def test_a_state_continues_as_it_did_and_saves_again(version, name, tmp_path):
    model = fixed_model()
    tieredkv.load(model, FIXTURES / f"format-{version}-{name}.tkv").save(tmp_path / "again")
    for path in (FIXTURES / f"format-{version}-{name}.tkv", tmp_path / "again"):
        logits = logits_of(model, IDS[:, 350:], tieredkv.load(model, path))
        got, expected = logits[0, ::23, :8].flatten().tolist(), EXPECTED[version][name]
        assert got[:24] == pytest.approx(expected[:24], abs=2e-3)
        # By the last column "opening" has been repacked, where rounding can tip a 4-bit code or a tie between merges.
        assert got[24:] == pytest.approx(expected[24:], abs=0.07 if name == "opening" else 2e-3)


def test_a_calibration_of_the_first_format_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path))
    model = fixed_model()
    fingerprint = tieredkv.attach(model, "exact").architecture.fingerprint
    (tmp_path / "calibrations").mkdir()
    shutil.copy(FIXTURES / "calibration.v1.json", tmp_path / "calibrations" / f"{fingerprint}.v1.json")
    assert calibrations.find(fingerprint, [1, 1]) == [[0.25], [1.5]]
    assert tieredkv.attach(model, tieredkv.attach(model).spec).memory.budgets.retrieval_heads == ((), (0,))


def test_a_scorer_of_the_first_format_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path))
    (tmp_path / "scorers").mkdir()
    shutil.copy(FIXTURES / "scorer.v1.safetensors", tmp_path / "scorers" / f"{CHECKPOINT}.v1.safetensors")
    assert (1, 0) in tieredkv.attach(fixed_model(), "budget=130").memory.budgets.learned


def test_an_older_row_of_padding_alone_may_lack_the_layers_that_grow(tmp_path):
    header, tensors = contents(FIXTURES / "format-2-tiered.tkv")
    header["rows"].append({"length": 0, "checksum": 0, "opening": 0})
    tensors |= {"1" + name[1:]: tensor for name, tensor in tensors.items() if name.startswith("0.1.")}
    (tmp_path / "state").write_bytes(forged(header, tensors, 2))
    assert [row.history.length for row in tieredkv.load(fixed_model(), tmp_path / "state").memory.rows] == [350, 0]
