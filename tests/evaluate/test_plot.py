import io

import pytest

from tests.models import random_ids, tiny_model
from tieredkv.evaluate.comparison import compare
from tieredkv.evaluate.plot import draw


def test_it_shows_loss_and_bytes_and_marks_the_trained_length():
    comparison = compare(tiny_model(max_position_embeddings=300), random_ids(641)[0], ["sink:4,60"])
    loss, size = draw(comparison, "model").axes
    for index, trace in enumerate(comparison.traces):
        assert loss.lines[index].get_label() == trace.name
        assert loss.lines[index].get_ydata().mean() == pytest.approx(trace.loss.mean().item(), rel=1e-5)
        assert size.lines[index].get_ydata().max() == trace.nbytes / 2**20
    assert list(loss.lines[-1].get_xdata()) == list(size.lines[-1].get_xdata()) == [300, 300]


def test_a_title_is_not_read_as_mathematics():
    figure = draw(compare(tiny_model(), random_ids(5)[0], ["sink:4,60"]), r"a $\broken{$ name")
    figure.savefig(io.BytesIO())
    assert figure.get_suptitle().startswith(r"a $\broken{$ name")
    assert len(figure.axes) == 3
