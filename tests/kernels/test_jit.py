import numba
import pytest

from tieredkv.kernels.cpu import jit


def doubled(number):
    return 2 * number


def compiled():
    kernel = jit._kernel(doubled)
    assert kernel(21) == 42
    return kernel


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path, monkeypatch, files, kept):
    monkeypatch.setattr(jit, "_FOLDER", tmp_path / jit._DIGEST)
    compiled()
    (path,) = tmp_path.rglob(files)
    path.write_bytes(path.read_bytes()[:kept])
    assert not compiled().stats.cache_hits and compiled().stats.cache_hits


def test_without_its_own_folder_nothing_is_cached_where_it_could_go_stale(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "_FOLDER", tmp_path / "file" / jit._DIGEST)
    usual = numba.config.CACHE_DIR
    assert not compiled().stats.cache_hits and not compiled().stats.cache_hits
    assert usual == numba.config.CACHE_DIR
