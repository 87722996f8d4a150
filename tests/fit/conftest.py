import pytest

from tieredkv import calibrations
from tieredkv.fit import corpus, regression
from tieredkv.runtimes import sizing


@pytest.fixture(autouse=True)
def _a_small_fit_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(calibrations, "_inheritances", {})
    monkeypatch.setattr(sizing, "_after_failure", {})
    monkeypatch.setattr(corpus, "PASSAGES", 3)
    monkeypatch.setattr(regression, "STEPS", 150)
