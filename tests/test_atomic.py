import signal
import stat
import subprocess
import sys

import tieredkv
from tests.models import tiny_model
from tieredkv.atomic import replacing

KILLED = """
import os, signal, sys
from tieredkv.atomic import replace_file

os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
replace_file(sys.argv[1], b"half")
"""


def test_a_save_removes_the_drafts_that_kills_left_of_that_file(tmp_path):
    for name in ("state", "state", "other"):
        assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / name]).returncode == -signal.SIGKILL
    tieredkv.attach(tiny_model(), "sink").save(tmp_path / "state")
    assert len(list(tmp_path.glob(".*"))) == 1


def test_a_draft_that_is_being_written_is_left_alone(tmp_path):
    with replacing(tmp_path / "state") as slow:
        with replacing(tmp_path / "state") as quick:
            quick.write(b"first")
        slow.write(b"last")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"last"]


def test_a_new_state_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    cache, path = tieredkv.attach(tiny_model(), "sink"), tmp_path / "state"
    cache.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    cache.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
