"""The benchmark of GGUF files measures what it says, and can tell every miss."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("llama_cpp")

import charts
import gguf_kl
import gguf_speed
import gguf_start
import publish
import records
import speed_llama
import speed_schedule
import tables
import torch
from speed_contender import BURST, PIECE, Setup
from speed_worker import WorkerError

from tests.gguf import files
from tests.stream.vocabularies import PROSE
from tests.test_speed_benchmark import InProcess


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return files.build("llama", tmp_path_factory.mktemp("gguf"))


@pytest.fixture
def setup(tiny, tmp_path):
    ids = [*range(10, 700)]
    return Setup(str(tiny.folder), "float32", "cpu", "sink:4,60", 1, [512], ids, tmp_path, [tiny.path])


@pytest.fixture
def measure(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_schedule, "Worker", InProcess)
    monkeypatch.setattr(speed_schedule, "PAUSE", 0)
    monkeypatch.setattr(speed_schedule, "FLOOR_BYTES", 2**16)
    monkeypatch.setattr(speed_llama, "RETRIALS", 1)
    monkeypatch.setattr("speed_contender.gc.collect", lambda: 0)
    (tmp_path / "text").write_text(PROSE, "utf-8")

    def run(*options):
        arguments = [tiny.path, tmp_path / "text", "--results", tmp_path, "--model", tiny.folder, "--skip", 0]
        sizes = ["--positions", 256, 768, "--others-until", 256, "--rounds", 2, "--read", 512, "--kl-length", 512]
        met = gguf_speed.main(
            [*map(str, [*arguments, *sizes, "--memory", "sink:4,60", "--dtype", "float32", *options])]
        )
        return met, tables.rows_of(records.load(tmp_path, "gguf_speed"))

    return run


def test_a_run_saves_each_part(measure, capsys):
    met, parts = measure("--parts", "prefill", "peak", "decode", "kl", "--readings", 1, "--with", "ours", "dynamic")
    rows = {name: own["positions"] for name, own in parts["decode"]["contenders"].items()}
    near = {name: ["256"] for name in ("llama", "ours", "dynamic")}
    assert {name: [*own] for name, own in rows.items()} == near | {name: ["256", "768"] for name in parts["peak"]}
    assert [row["read"] for row in rows["gguf"].values()] == [256, 768] and len(rows["gguf"]["768"]["blocks"]) == 2
    assert rows["gguf"]["256"]["state_bytes"] == rows["gguf"]["768"]["state_bytes"]
    assert rows["gguf"]["768"]["state_bytes"] < rows["gguf-1024"]["768"]["state_bytes"]
    assert [*parts["prefill"]["tokens/s"]] == ["gguf", "gguf-1024", "llama"]
    short, long = parts["kl"]["short"]["text"], parts["kl"]["long"]["text"]
    assert parts["kl"]["fits"] == 64
    assert max(*short.values(), long["gguf-1024"], long["llama"]) < 1e-3 < 0.025 < long["gguf"]
    out = capsys.readouterr().out
    assert met == ("MISSED" not in out) and "FAILED" not in out and "| decode at 256 | keys " in out


def test_when_ours_fails_the_finished_parts_stay_and_no_other_is_saved(measure, capsys, monkeypatch):
    def fail(*_):
        raise WorkerError("broken")

    monkeypatch.setattr("speed_stream.InLlama.stop_at", fail)
    met, parts = measure("--parts", "kl", "peak", "decode", "--alone")
    assert not met and [*parts] == ["kl"] and "gguf FAILED: broken" in capsys.readouterr().out


def test_a_stream_decodes_whole_blocks_and_each_twin_stays_apart(setup):
    ours = InProcess("gguf", setup).contender
    ours.start_reading(0, 512)
    for start in (0, 256):
        ours.read(start, start + PIECE)
        ours.stop_at(start + PIECE)
        ours.twin(start, "start_decoding", start + PIECE)
    before = [twin.stream.tokens for twin in ours.twins.values()]
    assert len(ours.twin(0, "decode", BURST, 0)) == BURST
    assert [twin.stream.tokens for twin in ours.twins.values()] == [before[0] + BURST, before[1]]
    assert ours.cache.tokens_seen == 512


def test_the_peer_attends_to_all_that_it_was_filled_with_and_stays_at_its_position(setup):
    peer, entries = InProcess("llama", setup).contender, speed_llama.ENTRIES
    settings, logits = speed_llama.Settings(setup.gguf[0]), []
    peer.open(settings, 0, PIECE)
    peer.read(0, entries)
    for filled in (entries, 2 * entries, 0):
        logits.append(torch.tensor(peer.session.predict([5], [0])))
        peer.open(settings, filled, PIECE)
    assert torch.allclose(logits[0], logits[1], atol=1e-3) and not torch.allclose(logits[0], logits[2], atol=1e-3)
    peer.start_decoding(512)
    assert len(peer.decode(BURST, float("inf"))) == BURST and peer.session.length == 512 - BURST


def test_one_unlucky_trial_does_not_decide():
    times = {"unlucky": [1.2, 0.9, 0.9, 0.9, 0.9], "steady": [1] * 5, "slow": [2]}
    assert speed_llama.quickest([*times], lambda choice: times[choice].pop(0)) == "unlucky"


def test_logits_are_compared_as_distributions():
    logits = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()
    assert gguf_kl.divergence(logits, logits[:1] + 3) == pytest.approx([0, 0.36806], abs=1e-5)


def test_a_command_that_gives_no_answer_has_no_time(setup, tmp_path):
    with pytest.raises(SystemExit, match="no such file"):
        gguf_start.measure({"gguf": "sink"}, replace(setup, gguf=[tmp_path / "none.gguf"]), 1)


def made_up():
    """Figures that meet every target. Those at a budget of 1,024 meet none, and are not judged."""

    def at(times):
        rows = ({"median ms": each, "floor ms": 2, "settings": "the best"} for each in times)
        return {"positions": dict(zip(map(str, gguf_speed.POSITIONS), rows, strict=False))}

    speeds = {"gguf": (1500, 1500), "gguf-1024": (9, 9), "llama": (1600, 300)}
    contenders = {"gguf": at([4] * 5), "gguf-1024": at([99] * 5), "llama": at([4, 8, 25, 100])}
    return {
        "decode": {"contenders": contenders | {"dynamic": at([40, 90])}},
        "prefill": {"length": 8192, "tokens/s": {name: {"256": a, "8192": b} for name, (a, b) in speeds.items()}},
        "kl": {"fits": 200, "length": 2048, "short": {"a": {"gguf": 0.004}}, "long": {"a": {"gguf": 0.02}}},
        "peak": {"gguf": {"256": 400, "2048": 500, "131072": 520}},
        "start": {"gguf": {"gguf": 2, "transformers": 5}},
    }


@pytest.mark.parametrize(
    ("path", "figure", "missed"),
    [
        ("decode.contenders.gguf.positions.2048.median ms", 5.1, "worst position up to 131,072"),
        ("decode.contenders.gguf.positions.131072.median ms", 5.1, "worst position up to 131,072"),
        ("decode.contenders.llama.positions.8192.median ms", 19.9, "decode speed at 8,192"),
        ("decode.contenders.llama.positions.32768.median ms", 79, "decode speed at 32,768"),
        ("prefill.tokens/s.llama.8192", 376, "the peer's of 8,192"),
        ("prefill.tokens/s.llama.256", 1876, "the peer's of 256"),
        ("kl.short.a.gguf", 0.0051, "which fit"),
        ("kl.long.a.gguf", 0.026, "KL at 2,048"),
        ("peak.gguf.131072", 526, "peak memory"),
        ("start.gguf.gguf", 2.6, "first token"),
    ],
)
def test_each_target_can_miss_alone(capsys, path, figure, missed):
    parts = place = made_up()
    *keys, last = path.split(".")
    for key in keys:
        place = place[key]
    assert gguf_speed.judge(parts, {})
    place[last] = figure
    assert not gguf_speed.judge(parts, {})
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.endswith("MISSED"))
    assert missed in line


def test_the_figures_are_tabled_and_drawn(tmp_path):
    results, docs = shutil.copytree(records.FOLDER, tmp_path / "results"), shutil.copytree(publish.DOCS, tmp_path / "d")
    (results / "gguf_speed.json").unlink(missing_ok=True)
    (docs / "benchmarks.md").write_text("<!-- gguf_speed.json -->\n<!-- end -->\n")
    arguments = SimpleNamespace(results=results, positions=gguf_speed.POSITIONS, dtype="bfloat16", others=["dynamic"])
    recorder, setting = records.Recorder("gguf_speed", arguments), tables.setting(publish.PLOTS["gguf_speed"])
    kept = {part: recorder.save(f"{setting} | {part}", figures) for part, figures in made_up().items()}
    options = ["--results", str(results), "--docs", str(docs)]
    assert publish.main(options) and publish.main([*options, "--check"]) and (docs / "images/gguf-speed.png").exists()
    assert "| decode speed at 32,768 / the peer's | at least 20 | 25 | 1.01 |" in (docs / "benchmarks.md").read_text()
    lines = [list(line.get_ydata()) for line in charts.gguf_speed(kept["decode"]).axes[0].lines]
    assert lines == [[4] * 5, [99] * 5, [4, 8, 25, 100], [40, 90], [2] * 5]


@pytest.mark.parametrize("options", [["--parts", "none"], ["--device", "cuda"], ["--positions", "65536"]])
def test_bad_arguments_are_refused_before_measuring(tiny, tmp_path, options):
    with pytest.raises(SystemExit, match="2"):
        gguf_speed.main([str(tiny.path), "text", "--results", str(tmp_path), *options])
