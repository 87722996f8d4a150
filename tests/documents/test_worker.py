import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.documents.files import read, saved
from tieredkv.documents import Part, UnreadableError, conversion, find, formats, limits

FAULTY = "tests.documents.faulty"
ROOT = Path(__file__).parents[2]
PROGRAM = f"""
import sys
from tieredkv.documents import find, formats
sys.path.append({str(ROOT)!r})
formats.identify = lambda head, reading: {FAULTY!r}
print("started", flush=True)
for path in sys.argv[1:]:
    print("".join(part.text for part in next(find(path)).parts()), flush=True)
"""


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    """Every file goes to the faulty reader."""
    monkeypatch.setattr(formats, "identify", lambda head, reading: FAULTY)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    conversion._worker.stop()


def wait_until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ("crash", "crashed its reader"),
        ("sleep", "seconds for its size"),
        ("spin", "seconds for its size"),
        ("grow", "the limit of 200 MiB of memory"),
        ("gulp", "MiB of memory"),
        ("repeat", "archive bomb"),
    ],
)
def test_a_faulty_library_costs_only_its_file(faulty, tmp_path, monkeypatch, order, cause):
    monkeypatch.setattr(limits, "memory_limit", lambda size: 200 * limits.MIB)
    if "seconds" in cause:
        monkeypatch.setattr(limits, "time_limit", lambda size: 0.1 if size == len(order) else 60)
    for name, content in {"a": "before", "b": order, "c": "afterwards"}.items():
        saved(tmp_path / name, content)
    notes = []
    before, after = ([part.text for part in each.parts()] for each in find(tmp_path, note=notes.append))
    assert (before[0], after[0]) == ("before by ", "afterwards by ") and before[1] != after[1]
    assert has_ended(int(before[1]))
    assert len(notes) == 1 and notes[0].startswith(f"skipped {tmp_path / 'b'}: it ") and cause in notes[0]


def test_progress_follows_the_text(tmp_path):
    (document,) = find(saved(tmp_path / "a.html", "<p>" + "word " * 51_000))
    assert [round(document.done, 1) for _ in document.parts()][1::2] == [0.5, 1]


def test_the_limits_grow_with_the_file_and_time_also_with_its_text():
    assert "memory" in limits.excess(0, 0, 600 * limits.MIB, 0) and "seconds" in limits.excess(0, 0, 0, 15)
    assert not limits.excess(limits.MIB, 0, 600 * limits.MIB, 15) and not limits.excess(0, limits.MIB, 0, 15)


def test_what_a_library_prints_is_not_text(faulty, tmp_path, capfd):
    assert read(saved(tmp_path / "a", "print"))[0].startswith("print by ")
    assert capfd.readouterr() == ("", "")


def test_a_later_fault_comes_from_parts_after_the_text_and_the_notes(faulty, tmp_path):
    notes = []
    parts = next(find(saved(tmp_path / "a", "fail"), note=notes.append)).parts()
    assert next(parts) == Part("The start", None, "slide 1") and not notes
    with pytest.raises(UnreadableError, match="a is broken: 'lost'"):
        next(parts)
    assert notes == ["a remark"]


def test_one_worker_serves_threads_and_iterators_that_are_interleaved_or_abandoned(faulty, tmp_path):
    paths = [saved(tmp_path / str(number), f"file{number}") for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        begun = list(pool.map(lambda path: next(find(path)).parts(), paths))
        assert list(pool.map(lambda parts: next(parts).text, begun)) == [f"file{number} by " for number in range(40)]
    workers = {next(parts).text for parts in begun[::-2]} | {read(paths[0])[0].split()[-1]}
    assert len(workers) == 1 and workers != {str(os.getpid())}


def test_a_file_is_converted_once_unless_it_changes_and_its_text_needs_no_worker(faulty, tmp_path):
    tally = tmp_path / "tally"
    (document,) = find(path := saved(tmp_path / "a", f"count {tally}"))
    conversion._worker.stop()
    assert list(document.parts()) == list(document.parts()) and tally.read_text() == "x"
    saved(path, "changed")
    assert next(document.parts()).text == "changed by "


@pytest.mark.parametrize("is_seen_to_end", [True, False])
def test_a_worker_that_was_killed_between_files_is_replaced(faulty, tmp_path, is_seen_to_end):
    pid = int(read(path := saved(tmp_path / "a", "words"))[0].split()[-1])
    psutil.Process(pid).kill()
    if is_seen_to_end:
        wait_until(lambda: has_ended(pid))
    assert read(path)[0].startswith("words by ")


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_forked_process_has_a_worker_of_its_own(tmp_path):
    fork = "import os\nif os.fork(): os.wait()\nprint(''.join(part.text for part in next(find(path)).parts()))"
    command = [sys.executable, "-c", PROGRAM + fork, saved(tmp_path / "a", "words")]
    before, child, after = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[1:]
    assert child.startswith("words by ") and before == after != child


@pytest.mark.skipif(sys.platform == "win32", reason="it counts descriptors")
def test_a_listed_folder_holds_neither_its_text_nor_a_descriptor_for_each_file(tmp_path):
    for number in range(50):
        saved(tmp_path / f"{number}.html", "<p>" + "word " * 40_000)
    read(tmp_path / "0.html")
    descriptors = psutil.Process().num_fds()
    tracemalloc.start()
    try:
        documents = list(find(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # the text has 10 MB
    finally:
        tracemalloc.stop()
    assert psutil.Process().num_fds() <= descriptors + 1
    assert [sum(part.text.count("w") for part in each.parts()) for each in documents] == [40_000] * 50


def test_the_worker_imports_neither_the_program_nor_torch_nor_from_the_working_directory(tmp_path):
    saved(tmp_path / "program.py", PROGRAM)
    saved(tmp_path / "queue.py", "raise SystemExit('imported from the working directory')")
    saved(tmp_path / "a", "modules")
    # The program has the real module already, and the working directory on its path.
    start = (
        "import queue, runpy, sys; sys.path[:0] = ['', sys.argv.pop()]; runpy.run_path('program.py', None, '__main__')"
    )
    command = [sys.executable, "-P", "-c", start, "a", tmp_path]
    words = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert words.count("started") == 1 and "queue" in words and not {"torch", "numpy", "pickle"} & set(words)
    assert has_ended(int(words[-1]))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a worker needs the GIL to see that it is left alone")
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_a_hanging_worker_ends_with_its_parent_and_on_ctrl_c(tmp_path, ending):
    pid_file = saved(tmp_path / "pid", "")
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + PROGRAM
    command = [sys.executable, "-c", program, saved(tmp_path / "a", f"spin {pid_file}")]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        wait_until(lambda: pid_file.read_text().endswith("\n"))
        parent.send_signal(getattr(signal, ending))
    assert parent.returncode == -getattr(signal, ending)
    wait_until(lambda: has_ended(int(pid_file.read_text())))
