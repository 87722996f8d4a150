from xml.etree import ElementTree

import matplotlib
import pytest

import tieredkv
from tests.models import logits_of, random_ids, tiny_model
from tieredkv.cli.plots import save_plot
from tieredkv.evaluate import head_plot, inspection_plot, plot
from tieredkv.evaluate.comparison import compare
from tieredkv.evaluate.inspection import inspect

NAME = "run_$a_$b \\$ 模型 <a> \x1b caf\udce9"
SHOWN = "run_$a_$b \\$ 模型 <a> \\x1b caf\\udce9"


def inspection(folder, monkeypatch):
    cache = tieredkv.attach(model := tiny_model(), "sink:4,60")
    logits_of(model, random_ids(5), cache)
    cache.save(folder / "state")
    monkeypatch.setattr(inspection_plot, "title", lambda _: NAME)
    return inspection_plot.draw(inspect(folder / "state"))


def comparison(*_):
    return plot.draw(compare(tiny_model(), random_ids(5)[0], ["sink:4,60"]), NAME)


def heads(*_):
    return head_plot.draw_heads([[0.1, 0.2]], ((1,),), NAME)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", [inspection, comparison, heads])
def test_a_name_stays_text(tmp_path, monkeypatch, draw):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        save_plot(draw(tmp_path, monkeypatch), tmp_path / "plot.svg")
    assert SHOWN in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
