import pytest

from tieredkv import calibrations
from tieredkv.fit import corpus, regression


@pytest.fixture(autouse=True)
def _a_small_fit_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(calibrations, "_lent_scorers", {})
    monkeypatch.setattr(calibrations, "_tuned_with_scores", set())
    monkeypatch.setattr(corpus, "PASSAGES", 3)
    monkeypatch.setattr(regression, "STEPS", 150)
