"""The default on a processor with bfloat16 arithmetic, and what was stored before in float32."""

import pytest
import torch

from tests.cli.test_calibrate import kept
from tests.cli.test_loading import save_adapter
from tests.stream.vocabularies import PROSE, save_model
from tieredkv import calibrations, tuned
from tieredkv.cli.loading import load_model, load_runtime
from tieredkv.memory.files import read_header
from tieredkv.native.library import Feature

SPEC, BF16 = "adaptive:budget=128", Feature.BFLOAT16_PRODUCTS


@pytest.fixture
def features(monkeypatch):
    """The processor's."""
    found = {BF16}
    monkeypatch.setattr("tieredkv.runtimes.transformers.linear.FEATURES", found)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    return found


@pytest.fixture
def folder(tmp_path, features, monkeypatch):
    monkeypatch.setattr(calibrations, "cache_folder", lambda: tmp_path)
    return str(save_model(tmp_path / "model", dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("stored", "feature", "chosen"),
    [
        (torch.bfloat16, BF16, torch.bfloat16),
        (torch.bfloat16, Feature.AVX512, torch.float32),
        (torch.float16, BF16, torch.float32),
        (torch.float32, BF16, torch.float32),
    ],
)
def test_it_takes_both_the_processor_and_the_checkpoint(tmp_path, features, stored, feature, chosen):
    features.clear()
    features.add(feature)
    folder = str(save_model(tmp_path, dtype=stored))
    assert load_runtime(folder).model.dtype == chosen
    assert load_runtime(folder, dtype="float32").model.dtype == load_model(folder)[0].dtype == torch.float32


@pytest.mark.parametrize(("was_native", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_a_state_goes_on_in_its_own_dtype(command, folder, features, was_native, dtype):
    if not was_native:
        features.clear()
    assert command("run", "-", "--model", folder, "--memory", SPEC, "--state", "s", stdin=b"Some text.").code == 0
    features ^= {BF16}
    assert command("run", "--state", "s", "--max-new-tokens", 2).code == 0
    assert read_header("s").dtype == dtype


@pytest.mark.parametrize(("stored", "chosen"), [("float32", "float32"), ("bfloat16",) * 2, (None, "bfloat16")])
def test_a_folder_with_a_float32_state_keeps_the_server_in_float32(
    command, folder, tmp_path, monkeypatch, stored, chosen
):
    from tieredkv.server import app

    (states := tmp_path / "states").mkdir()
    (states / f"{'0' * 32}-0-1-{'1' * 32}.tkv").write_bytes(b"damaged")
    if stored:
        runtime = load_runtime(folder, dtype=stored)
        runtime.step([(cache := runtime.new_cache(SPEC), [5, 6])])
        cache.save(states / f"{'0' * 32}-0-2-{'0' * 32}.tkv")

    def stop(service, runner, *_):
        runner.stop()
        assert (runner.store.empty.architecture.dtype, len(runner.store.in_memory)) == (chosen, bool(stored))
        raise SystemExit(0)

    monkeypatch.setattr(app, "create", stop)
    monkeypatch.setattr("threading.stack_size", lambda _: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    assert command("serve", "--model", folder, "--memory", SPEC, "--port", 0, "--state-dir", states).code == 0


def test_a_tuned_folder_or_an_adapter_stays_in_float32(folder, tmp_path):
    save_adapter(load_model(folder)[0], tmp_path / "adapter")
    (tmp_path / "model" / tuned.FILE).write_text(tuned.Record(SPEC, None, {}, {}, {}, []).as_json())
    assert load_runtime(folder).model.dtype == load_runtime(str(tmp_path / "adapter")).model.dtype == torch.float32


def test_what_calibrate_kept_in_float32_chooses_the_heads(command, folder):
    def heads(**options):
        cache = load_runtime(folder, **options).new_cache(f"{SPEC},heads=retrieval")
        return cache.architecture.dtype, cache.memory.budgets.retrieval_heads

    own = heads(dtype="bfloat16")  # which now has a calibration too
    done = command("calibrate", "-", "--model", folder, stdin=PROSE[:9000].encode())
    assert "float32" in done.out
    fingerprint = load_runtime(folder, dtype="float32").new_cache("exact").architecture.fingerprint
    scores = [[float(head not in own[1][layer]) for head in range(len(row))] for layer, row in enumerate(kept(done))]
    calibrations.keep(fingerprint, scores)
    assert heads() == heads(trained_length=900) == ("bfloat16", heads(dtype="float32")[1]) != own
    assert heads(dtype="bfloat16") == own
