"""The benchmarks that run beside a stock runtime measure what they say."""

import json
import shutil
from types import SimpleNamespace

import drafts
import gguf_kl
import numpy as np
import publish
import pytest
import records
import speed
import tables
from contenders import BLOCK, SAMPLE, Llama, Ours, Transformers, fastest

from tests.gguf import files
from tests.stream.vocabularies import PROSE

IDS = [10 + index % 200 for index in range(700)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return files.build("llama", tmp_path_factory.mktemp("gguf"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(PROSE, "utf-8")
    return tmp_path / "text"


def options(model, dtype=None):
    return SimpleNamespace(model=str(model), threads=1, dtype=dtype)


def test_a_run_takes_every_measure_and_can_be_published(tiny, text, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    model = shutil.copy(tiny.path, tmp_path / publish.PLOTS["speed"])
    results = shutil.copytree(records.FOLDER, tmp_path / "results", ignore=shutil.ignore_patterns("speed.json"))
    sizes = "--tokens 600 --positions 256 768 --peer-positions 256 --rounds 2 --starts 1 --threads 1 --skip 0"
    speed.main([str(model), str(text), "--results", str(results), "--memories", "sink:4,508", *sizes.split()])

    parts = tables.rows_of(records.load(results, "speed"))
    assert list(parts) == speed.MEASURES and parts["prefill"]["stops"] == [512, 600]
    blocks = {name: {at: len(each) for at, each in own.items()} for name, own in parts["decode"]["blocks"].items()}
    assert blocks == {"sink:4,508": {"256": 2, "768": 2}, "stock": {"256": 2}}
    assert parts["peak"]["tokens"] == 768 and parts["peak"]["memories"]["sink:4,508"]["stock tokens"] in (256, 512)

    docs = shutil.copytree(publish.DOCS, tmp_path / "docs", ignore=shutil.ignore_patterns("speed.png"))
    assert publish.main(["--results", str(results), "--docs", str(docs)]) and (docs / "images" / "speed.png").exists()
    ours, stock = (sum(seconds) for seconds in parts["prefill"]["seconds"].values())
    assert f"({stock / ours:.2f} ×)" in (docs / "benchmarks.md").read_text("utf-8")


def test_drafts_are_measured_on_the_same_replies_as_the_peer(tiny, tmp_path):
    turns = [{"id": str(at), "speaker": "Ann", "text": f"My heron number {at} is called Zed."} for at in range(3)]
    asked = [{"category": 4, "question": "What is the heron called?", "answer": "Zed", "evidence": ["1"]}]
    (tmp_path / "chat").write_text(json.dumps([{"sessions": [{"date": "May", "turns": turns}], "questions": asked}]))
    sizes = "--memory adaptive:budget=128 --tokens 20 --position 320 --threads 1"
    drafts.main([str(tiny.path), str(tmp_path / "chat"), "--results", str(tmp_path), *sizes.split()])
    (record,) = records.load(tmp_path, "drafts").values()
    for own in record["figures"]["tasks"].values():
        assert own["deep"]["drafts tokens"] == own["deep"]["plain passes"] == own["short"]["plain tokens"] > 0
    assert "at 320: stock with lookup" in tables.render("drafts", {"model": record})
    assert list(drafts.peer_passes([1, 2, 3, 4, 5, 1], [2, 3, 9, 8, 7], 2, 10)) == [5, 1, 1]


def test_ours_reads_each_token_once_and_decodes_from_each_position(tiny, tmp_path):
    ours = Ours(options(tiny.path), IDS, "sink:4,60", {at: tmp_path / str(at) for at in (256, 600)})
    assert ours.read_to(512) > 0 == ours.read_to(512) and ours.read_to(600) > 0
    ours.peak()
    for position in (256, 600):
        ours.prepare_decode(position)
    ours.decode(256)
    seen = [context.cache.tokens_seen for context in (ours.reader, *ours.decoders.values())]
    assert seen == [600 + BLOCK, 256 + 2 * BLOCK, 600 + BLOCK]


@pytest.mark.parametrize("kind", [Llama, Transformers])
def test_the_peer_reads_the_prompt_and_stays_at_its_position(tiny, kind):
    peer = kind(options(tiny.path if kind is Llama else tiny.folder, "float32"), IDS)
    peer.prepare_prefill(300)
    peer.read_to(256)
    peer.read_to(300)
    peer.prepare_decode(512)
    peer.decode(512)
    assert (peer.reader.length, peer.decoders[512].length) == (300, 512 - BLOCK)
    assert peer.peak(600 * peer.token_bytes())[1] == 512


def test_llama_attends_to_all_that_it_was_filled_with(tiny):
    peer = Llama(options(tiny.path), IDS)
    sessions = [peer.open(peer.DEFAULT, filled, 256) for filled in (0, SAMPLE, 2 * SAMPLE)]
    sessions[0].read(IDS[:SAMPLE])
    computed, filled, twice = (session.predict([5], [0]) for session in sessions)
    assert np.allclose(computed, filled, atol=1e-3) and not np.allclose(computed, twice, atol=1e-3)


def test_one_unlucky_trial_does_not_decide():
    times = {"steady": [1, 1], "unlucky": [1.15, 0.9], "slow": [2]}
    assert fastest(list(times), lambda choice: times[choice].pop(0)) == "unlucky"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["none.gguf"], "no file none.gguf"), (["m", "--positions", "8"], "256"), (["m", "--rounds", "0"], "at least 1")],
)
def test_bad_arguments_are_refused_before_anything_runs(text, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        speed.parse([arguments[0], str(text), *arguments[1:]])
    assert cause in capsys.readouterr().err


def test_a_command_that_fails_has_no_time():
    with pytest.raises(SystemExit, match="no such model"):
        speed.first_token(["-c", "print('a'); raise SystemExit('no such model')"], {})


def test_while_a_text_fits_we_are_as_near_to_stock_llama_as_it_is_to_itself(tiny, text, tmp_path):
    sizes = ["--memory", "sink:4,60", "--skip", "0", "--threads", "1"]
    gguf_kl.main([str(tiny.path), str(text), "--results", str(tmp_path), *sizes])
    ((part, record),) = records.load(tmp_path, "gguf_kl").items()
    assert part.startswith("64 tokens, which fit") and max(record["figures"].values()) < 1e-3
