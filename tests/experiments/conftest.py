import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

sys.path.append(str(Path(__file__).parents[2] / "experiments"))


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "topics.txt"
    path.write_text("".join(topics.values())[:60_000], encoding="utf-8")
    return path
