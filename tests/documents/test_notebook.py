import json

import pytest

from tests.documents.files import read, saved
from tieredkv.documents import UnreadableError

PICTURE = "iVBORw0KGgo" * 20


def test_cells_and_outputs_are_read_without_colours_and_pictures(tmp_path):
    outputs = [
        {"output_type": "stream", "text": ["10%\r100%\n", "\x1b[1;32mZürich\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": PICTURE}},
        {"output_type": "display_data", "data": {"text/plain": "<display.HTML object>", "text/html": "<p>Seen</p>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "7", "traceback": ["\x1b[31mKeyError\x1b[0m: 7"]},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Title\n", f"![plot](data:image/png;base64,{PICTURE}==)"]},
        {"cell_type": "code", "source": 'print("```")', "outputs": outputs},
        {"cell_type": "code", "source": [], "outputs": []},
    ]
    notebook = {"cells": cells, "metadata": {"language_info": {"name": "python"}}, "nbformat": 4}
    text, (note,) = read(saved(tmp_path / "a.ipynb", json.dumps(notebook)))
    blocks = ["# Title\n![plot]()", '````python\nprint("```")\n````', "```\n100%\nZürich\n```", "Seen"]
    assert text == "\n\n".join([*blocks, "```\nKeyError: 7\n```", ""]) and "2 pictures" in note


def test_the_third_version_is_read(tmp_path):
    code = {"cell_type": "code", "language": "python", "input": ["1 + 1"], "outputs": [{"text": ["2"], "png": PICTURE}]}
    notebook = {"worksheets": [{"cells": [{"cell_type": "heading", "level": 2, "source": ["Sums"]}, code]}]}
    text, (note,) = read(saved(tmp_path / "a.ipynb", json.dumps(notebook)))
    assert text == "## Sums\n\n```python\n1 + 1\n```\n\n```\n2\n```\n\n" and "1 picture" in note


@pytest.mark.parametrize("text", ['{"cells": [', "[1]", '{"cells": [3]}'])
def test_what_is_no_notebook_is_refused(tmp_path, text):
    with pytest.raises(UnreadableError, match="a.ipynb is broken"):
        read(saved(tmp_path / "a.ipynb", text))
