import pytest

from tests.evaluate.folders import save_model_and_text


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model, and a text file."""
    return save_model_and_text(tmp_path_factory.mktemp("saved"))
