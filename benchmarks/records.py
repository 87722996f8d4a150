"""The figures that benchmarks keep: a JSON file for each script, and in it a record for each part that can run alone.

A record is {"run": the machine, commit and arguments, "figures": ...}.
peers.py uses this too, so it does not import tieredkv.
"""

import json
import platform
import subprocess
import zlib
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
PACKAGES = ("tieredkv", "torch", "transformers")
MIB = 2**20


def add_option(parser):
    parser.add_argument("--results", type=Path, default=FOLDER, help="the folder that keeps the figures")


def load(folder, benchmark):
    path = folder / f"{benchmark}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write(folder, benchmark, records):
    """Two lines a record, so that a diff shows which parts were run again."""
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.5g}"))
    entries = [
        f'{json.dumps(part)}: {{\n "run": {json.dumps(each["run"])},\n "figures": {json.dumps(each["figures"])}}}'
        for part, each in rounded.items()
    ]
    draft = folder / f"{benchmark}.partial"
    draft.write_text("{\n" + ",\n".join(entries) + "\n}\n", "utf-8")
    draft.replace(folder / f"{benchmark}.json")


class Recorder:
    """Made before measuring, since the commit can move during a long run."""

    def __init__(self, benchmark, args, packages=PACKAGES):
        self.benchmark, self.folder = benchmark, args.results
        self.folder.mkdir(parents=True, exist_ok=True)
        self.run = machine(getattr(args, "device", "cpu"), packages)
        print(json.dumps(self.run), flush=True)
        self.run["arguments"] = {key: _portable(value) for key, value in vars(args).items() if key != "results"}

    def part(self, *names):
        """A part is named by the arguments that make it another measurement, rather than the same one again."""
        return ", ".join(Path(str(self.run["arguments"][name])).name for name in names)

    def save(self, part, figures, quietly=False):
        if not quietly:
            print(f"{part}: {json.dumps(figures)}", flush=True)
        record = {part: {"run": self.run, "figures": figures}}
        write(self.folder, self.benchmark, load(self.folder, self.benchmark) | record)
        return record


def digest(value):
    return zlib.crc32(json.dumps(value).encode())


def recalled(hits):
    return {"recalled": sum(hits), "facts": len(hits), "hits": "".join(str(int(hit)) for hit in hits)}


def quoted(counts, each=8):
    """`counts` has the tokens that were right at each place, of `each`."""
    return {"quoted": sum(counts), "quotable": each * len(counts), "by place": "".join(map(str, counts))}


def machine(device, packages=PACKAGES):
    import torch  # slow, and publish.py needs none

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"
    if torch.device(device).type == "cuda":
        processor += f" with {torch.cuda.get_device_name(device)}"
    return {
        "processor": processor,
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "packages": {"python": platform.python_version()} | {name: version(name) for name in packages},
        "commit": _commit(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def source():
    """The folder that tieredkv is imported from, which need not be this checkout's."""
    spec = find_spec("tieredkv")
    return Path(spec.origin).parents[1] if spec else Path(__file__).parent


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=source(), capture_output=True, check=True).stdout


def _commit():
    try:
        git("ls-files", "--error-unmatch", ".")  # an installed copy can lie inside some repository
        is_changed = git("status", "--porcelain", "--", ".", ":/benchmarks/*.py")
        return git("rev-parse", "--short", "HEAD").decode().strip() + " with changes" * bool(is_changed)
    except (OSError, subprocess.CalledProcessError):
        return None


def _portable(value):
    if isinstance(value, list | tuple):
        return [*map(_portable, value)]
    is_path = isinstance(value, Path) or (isinstance(value, str) and "/" in value and Path(value).exists())
    return Path(value).name if is_path else value
