import json
import re
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from tests.documents.files import docx, paragraph
from tests.evaluate.folders import save_model_and_text


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model_and_text(tmp_path_factory.mktemp("calibrate"))


def kept(done):
    return json.loads(Path(re.search(r"kept in (.*)", done.err)[1]).read_text())["scores"]


def test_it_keeps_the_scores_and_marks_the_best_heads(command, saved):
    done = command("calibrate", "--model", saved[0], "--plot", "map.png", "--memory", "heads=retrieval")
    scores = kept(done)
    assert done.code == 0 and Path("map.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(re.findall(r"\[([\d.]+)\]", done.out)) == [f"{x:.2f}" for x in sorted(sum(scores, []))[-2:]]
    assert len(re.findall(r"^ +\d ", done.out, re.MULTILINE)) == len(scores)


def test_a_text_replaces_the_random_tokens(command, saved):
    random = kept(command("calibrate", "--model", saved[0]))
    own = command("calibrate", saved[1], "--model", saved[0], "--memory", "sink:4,60")
    assert kept(own) != random and "treats all heads alike" in " ".join(own.out.split())


def test_a_short_text_or_a_small_budget_is_refused_and_the_calibration_stays(command, saved):
    first = command("calibrate", "--model", saved[0])
    before = kept(first)
    done = command("calibrate", "-", "--model", saved[0], stdin=b"A few words.")
    assert (done.code, done.out) == (1, "") and "at least 448 tokens" in done.err
    done = command("calibrate", saved[1], "--model", saved[0], "--memory", "1KiB")
    assert done.code == 1 and "too small" in done.err
    assert kept(first) == before


def test_a_word_document_calibrates_as_its_text(command, saved):
    text = " ".join(Path(saved[1]).read_text(encoding="utf-8").split())[:8000]
    plain = command("calibrate", "-", "--model", saved[0], stdin=text.encode())
    before = kept(plain)
    assert kept(command("calibrate", "-", "--model", saved[0], stdin=docx(paragraph(escape(text))))) == before
