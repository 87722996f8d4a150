"""The speed benchmark measures what it says, and can tell every miss. llama.cpp and inductor are not run here."""

from types import SimpleNamespace

import charts
import pytest
import records
import speed
import speed_schedule
import tables
import torch
from speed_contender import BURST, ONE_CALL, PIECE, Setup
from speed_report import keep, summarise
from speed_targets import judge
from speed_worker import Worker, WorkerError, make_contender

from tests.evaluate.folders import save_model_and_text

POSITIONS = ["256", "2048", "8192", "32768"]
SECONDS = {
    "ours": 0.04,
    "ours-compiled": 0.01,
    "dynamic": 0.7,
    "static": 0.5,
    "static-compiled": 0.6,
    "llama-16": 0.03,
    "llama-8": 0.05,
    "dynamic-short": 0.1,
    "static-short": 0.08,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model_and_text(tmp_path_factory.mktemp("speed"))


def setup_for(model, folder):
    return Setup(model, "float32", "cpu", "sink:4,60", torch.get_num_threads(), [512], [*range(1, 700)], folder)


class InProcess:
    def __init__(self, name, setup):
        self.contender = make_contender(name, setup)

    def call(self, method, *arguments):
        return getattr(self.contender, method)(*arguments)

    def close(self):
        pass


@pytest.fixture
def measure(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_schedule, "Worker", InProcess)
    monkeypatch.setattr(speed_schedule, "PAUSE", 0)
    monkeypatch.setattr(speed_schedule, "FLOOR_BYTES", 2**16)
    monkeypatch.setattr("speed_contender.gc.collect", lambda: 0)

    def run(*options):
        model, text = saved
        arguments = [text, "--results", str(tmp_path), "--model", model, "--dtype", "float32"]
        sizes = ["--read", "256", "--long", "512", "--tokens", "64", "--seconds", "0", "--batch-steps", "1"]
        return speed.main([*arguments, *sizes, *options]), records.load(tmp_path, "speed")

    return run


def made_up(device="cpu"):
    """Results that meet every target."""
    row = {"state_bytes": 10**6, "peak_bytes": 2**29, "read_seconds": 1.0}
    return {
        "task": {"device": device, "read": 8192, "long": 81920},
        "bandwidth": 10**9,
        "failures": {},
        "contenders": {name: {"weight_bytes": 4 * 10**6} for name in SECONDS},
        "reading": {"ours": {"8192": 40, "81920": 400}, "dynamic": {"8192": 100}, ONE_CALL: {"8192": 90}},
        "reading_settings": {"llama-16": "flash attention on"},
        "positions": {at: {name: row | {"times": [each] * 200} for name, each in SECONDS.items()} for at in POSITIONS},
        "batches": {name: {"1": [0.1], "8": [0.2]} for name in ("ours", "ours-compiled")},
    }


def misses(results, capsys):
    met = judge(results)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith("MISSED")]
    assert met == (not lines)
    return [line.strip().rpartition(": ")[0].rpartition(": ")[0] for line in lines]


def test_a_run_saves_its_figures_and_goes_on_without_llama(measure, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(speed, "CONVERTER", tmp_path / "convert.py")
    speed.CONVERTER.write_text("raise SystemExit('no such architecture')")
    _, kept = measure("--positions", "256", "768", "--contenders", "ours", "dynamic", "static", "llama-8")
    out, err = capsys.readouterr()
    assert "llama.cpp is left out" in err
    (record,) = kept.values()
    contenders = record["figures"]["contenders"]
    assert {name for name, own in contenders.items() if "prefill" in own} == {"ours", "dynamic", ONE_CALL}
    near, far = ({name: own["positions"].get(at) for name, own in contenders.items()} for at in ("256", "768"))
    counts = {name: len(row["ms"]) for name, row in far.items() if row}
    assert counts == {"ours": 64, "dynamic": 2, "static": 2, "dynamic-short": 2, "static-short": 2}
    assert far["ours"]["state MiB"] == near["ours"]["state MiB"]
    assert far["static"]["state MiB"] == pytest.approx(3 * near["static"]["state MiB"], rel=1e-3)
    assert far["static-short"]["state MiB"] == near["static"]["state MiB"]
    assert set(contenders["ours"]["batch"]) == {"1", "8"}
    assert "| speed of ours / stock, static cache |" in out


def test_a_contender_that_fails_is_a_miss_and_the_others_go_on(measure, capsys, monkeypatch):
    def fail(*_):
        raise WorkerError("broken")

    monkeypatch.setattr("speed_torch.Static.start_decoding", fail)
    met, _ = measure("--positions", "256", "--contenders", "dynamic", "static")
    out = capsys.readouterr().out
    assert not met and "static FAILED: broken" in out and "| stock, dynamic cache |" in out


def test_a_warm_up_leaves_the_results_alone(measure):
    met, kept = measure("--positions", "256", "--contenders", "static", "--warm-up")
    assert met and not kept


@pytest.mark.parametrize("name", ["dynamic", "static"])
def test_a_full_cache_repeats_real_entries_and_stays_at_its_position(saved, tmp_path, name):
    stock = make_contender(name, setup_for(saved[0], tmp_path))
    stock.start_decoding(2 * PIECE)
    for _ in range(2):
        assert len(stock.decode(BURST, float("inf"))) == BURST
        assert stock.cache.get_seq_length() == 2 * PIECE - BURST
    keys = stock.cache.layers[1].keys
    assert keys.any() and torch.equal(keys[:, :, : PIECE - BURST], keys[:, :, PIECE : 2 * PIECE - BURST])


def test_a_worker_that_ends_is_reported(tmp_path, capfd):
    worker = Worker("nobody", setup_for("", tmp_path))
    with pytest.raises(WorkerError, match="status 1 in warm_up"):
        worker.call("warm_up")
    worker.close()
    assert "KeyError: 'nobody'" in capfd.readouterr().err


@pytest.mark.parametrize("options", [[], ["text", "--positions", "300"], ["text", "--contenders", "nobody"]])
def test_bad_arguments_are_refused_before_measuring(tmp_path, options):
    with pytest.raises(SystemExit, match="2"):
        speed.main(["--results", str(tmp_path), *options])


@pytest.mark.parametrize(
    ("position", "name", "times", "missed"),
    [
        ("2048", "dynamic-short", [0.039], "speed at 2,048: ours / stock, dynamic cache, at 256"),
        ("32768", "static-short", [0.039], "speed at 32,768: ours / stock, static cache, at 256"),
        ("8192", "dynamic", [0.119], "speed at 8,192: ours / stock, dynamic cache"),
        ("8192", "static", [0.119], "speed at 8,192: ours / stock, static cache"),
        ("32768", "dynamic", [0.319], "speed at 32,768: ours / stock, dynamic cache"),
        ("32768", "static", [0.319], "speed at 32,768: ours / stock, static cache"),
        ("2048", "ours-compiled", [0.019] * 3 + [0.03], "speed at 2,048: ours, compiled / ours"),
        ("8192", "llama-8", [0.019], "speed at 8,192: ours, compiled / llama.cpp's best"),
        ("256", "llama-16", [0.0069], "speed at 256: ours, compiled / llama.cpp's best"),
        ("256", "ours", [0.04] * 196 + [0.13] * 4, "99th percentile / median at 256: ours"),
        ("256", "ours-compiled", [0.01] * 196 + [0.04] * 4, "99th percentile / median at 256: ours, compiled"),
    ],
)
def test_each_target_for_decoding_can_miss_alone(capsys, position, name, times, missed):
    results = made_up()
    results["positions"][position][name]["times"] = times
    assert misses(results, capsys) == [missed]


@pytest.mark.parametrize(
    ("part", "name", "key", "figure", "missed"),
    [
        ("reading", "dynamic", "8192", 71, "speed of reading 8,192: ours / the stock model's best"),
        ("reading", ONE_CALL, "8192", 71, "speed of reading 8,192: ours / the stock model's best"),
        ("reading", "ours", "81920", 441, "our time to read 81,920 / 8,192"),
        ("batches", "ours", "8", [0.27], "tokens a second, batch of 8 / of 1: ours"),
        ("batches", "ours-compiled", "8", [0.27], "tokens a second, batch of 8 / of 1: ours, compiled"),
    ],
)
def test_each_target_for_reading_and_batches_can_miss_alone(capsys, part, name, key, figure, missed):
    results = made_up()
    results[part][name][key] = figure
    assert misses(results, capsys) == [missed]


def test_a_gpu_is_judged_only_against_the_stock_model_from_4096(capsys):
    results = made_up("cuda")
    results["reading"]["ours"]["8192"] = 1000
    results["positions"]["2048"]["static"]["times"] = [0.001]
    assert not misses(results, capsys)
    results["positions"]["8192"]["static"]["times"] = [0.009]
    assert len(misses(results, capsys)) == 2


def kept_after(folder, results, positions=POSITIONS):
    setting = {"model": "m", "dtype": "bfloat16", "memory": "sink", "positions": [*map(int, positions)]}
    keep(records.Recorder("speed", SimpleNamespace(results=folder, **setting, **results["task"])), summarise(results))
    return records.load(folder, "speed")


def test_a_record_is_tabled_and_drawn(tmp_path):
    kept = kept_after(tmp_path, made_up())
    assert "| ours | 40, 40 | 40, 40 | 40, 40 | 40, 40 | 512 | 205 | 10 | 40 |" in tables.render("speed", kept)
    panels = charts.speed(kept).axes
    lines = {line.get_label(): list(line.get_ydata()) for line in panels[0].lines}
    assert len(panels) == 4 and len(lines) == 9
    assert lines["ours, compiled"] == [10] * 4 and lines["floor, ours"] == [5] * 4


def test_a_run_of_some_contenders_keeps_the_others_and_no_ratio_spans_two_runs(tmp_path):
    some = made_up() | {"reading": {}, "batches": {}}
    some["contenders"] = {name: some["contenders"][name] for name in ("ours", "static")}
    for at, rows in some["positions"].items():
        some["positions"][at] = {"ours": rows["ours"] | {"times": [0.02]}, "static": rows["static"]}
    for results in (made_up(), some, some):
        kept = kept_after(tmp_path, results)
    new, old = (record["figures"] for record in kept.values())
    assert new["ratios"] == {"ours / static": dict.fromkeys(POSITIONS, 25)}
    assert "static" not in old["contenders"] and "ours / static" not in old["ratios"]
    assert old["ratios"]["ours / dynamic"]["256"] == 17.5 and old["ratios"]["ours-compiled / llama"]["256"] == 3
    assert len(kept_after(tmp_path, made_up())) == 1
    assert len(kept_after(tmp_path, some, ["256"])) == 2  # fewer positions replace nothing
