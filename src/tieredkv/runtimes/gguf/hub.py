"""A GGUF model on the Hugging Face hub, chosen as by llama.cpp's `-hf owner/repository:QUANT`."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.runtimes import revisions

DEFAULTS = ("Q4_K_M", "Q8_0")  # and then whichever comes first
TIMEOUT = 10  # seconds, for the list of files
HEADER_BYTES = 1 << 16  # enough for all that comes before a vocabulary

_NAME = re.compile(r"(?P<host>(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+))?", re.A)
_PART = re.compile(r"(?P<stem>.+)-(?P<index>[0-9]{5})(?P<end>-of-(?P<count>[0-9]{5})\.gguf)", re.I)
_NO_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")  # statistics, image encoders and draft heads


class NoGgufError(InputError):
    """The repository exists, and has no GGUF model."""


def parse(name: str) -> tuple[str, str | None] | None:
    """The repository and the quantisation, unless `name` is not on the hub or is one for transformers."""
    found = _NAME.fullmatch(name)
    if not found or not (found["host"] or found["tag"] or name.lower().endswith("-gguf")):
        return None
    return found["repository"], None if found["tag"] == "latest" else found["tag"]


def part_names(name: str) -> list[str]:
    """All the files of the model that the file `name` belongs to, in order."""
    found = _PART.fullmatch(name)
    if not found or not 1 <= int(found["index"]) <= int(found["count"]):
        return [name]
    return [f"{found['stem']}-{index + 1:05}{found['end']}" for index in range(int(found["count"]))]


def fetch(repository: str, tag: str | None, revision: str | None = None) -> tuple[str, Path]:
    """A name that says which quantisation was taken and, for a `revision`, which commit; and its first file."""
    name, snapshot, file = _fetch(repository, tag, revision)
    if revision:
        with suppress(OSError):  # a cache may be read-only
            _mark(snapshot).parent.mkdir(exist_ok=True)
            _mark(snapshot).write_text(snapshot.name)
    return revisions.pinned(name, revision and snapshot.name), snapshot / file


def download_matching(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads the files at the top of a repository that match. Returns their folder, which is named by its commit."""
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*", "cache_dir": _cache()}
        return Path(snapshot_download(repository, revision=revision, **options))
    except Exception as error:
        raise _explained(error, repository, f"cannot download {repository}") from None


def _fetch(repository: str, tag: str | None, revision: str | None) -> tuple[str, Path, str]:
    for wanted in [tag] if tag else DEFAULTS:
        for snapshot, models in _cached(repository, revision):
            if file := _tagged(models, wanted):
                return f"{repository}:{wanted}", snapshot, file
    name = f"{repository}:{tag}" if tag else repository
    try:
        models = _listed(repository, name, revision)
    except InputError:
        if tag or not (cached := next(_cached(repository, revision), None)):
            raise
        snapshot, models = cached
        return _name_of(repository, models[0], models), snapshot, models[0]

    if not models:
        raise NoGgufError(f"{repository} has no GGUF model on the hub")
    if tag is None:
        file = next(filter(None, (_tagged(models, default) for default in DEFAULTS)), models[0])
        return _name_of(repository, file, models), _download(repository, file, revision), file
    if not (file := _tagged(models, tag)):
        tags = ", ".join(_tag_of(model, models) or model for model in models)
        raise InputError(f"{repository} has no {tag} file: it has {tags}")
    return name, _download(repository, file, revision), file


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each model that has all its parts among `files`."""
    files = {file for file in files if file.endswith(".gguf") and not _NO_MODEL.search(file.rpartition("/")[2])}
    return sorted({parts[0] for parts in map(part_names, files) if files.issuperset(parts)})


def _tagged(models: list[str], tag: str) -> str | None:
    """A tag is a whole word of the path, so F16 is not BF16, nor Q4_K the same as Q4_K_M."""
    return next((file for file in models if re.search(rf"(^|[-./]){re.escape(tag)}[.-]", file, re.I)), None)


def _tag_of(file: str, models: list[str]) -> str | None:
    """The shortest end of its name that chooses `file`."""
    name = file.rpartition("/")[2]
    stem = found["stem"] if (found := _PART.fullmatch(name)) else name.removesuffix(".gguf")
    ends = [stem[word.start() :] for word in re.finditer(r"[^-.]+", stem)]
    return next((end for end in reversed(ends) if _tagged(models, end) == file), None)


def _name_of(repository: str, file: str, models: list[str]) -> str:
    tag = _tag_of(file, models)
    return name if tag and parse(name := f"{repository}:{tag}") else f"hf.co/{repository}"


def _cache() -> Path:
    """Where huggingface_hub keeps its files, found without the time that its import takes."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser()


def _cached(repository: str, revision: str | None) -> Iterator[tuple[Path, list[str]]]:
    """That revision, or each of main's, the latest first, with its models. llama.cpp lays out its downloads alike."""
    for cache in filter(None, (str(_cache()), os.getenv("LLAMA_CACHE"))):
        with suppress(OSError):
            snapshots = Path(cache, f"models--{repository.replace('/', '--')}", "snapshots").absolute()
            ref = snapshots.parent / "refs" / (revision or "main")
            commit = ref.read_text().strip() if ref.is_file() else revision
            wanted = [
                each for each in snapshots.iterdir() if each.name == commit or not (revision or _mark(each).exists())
            ]
            for snapshot in sorted(wanted, key=lambda folder: -folder.stat().st_mtime):
                files = (path for path in snapshot.rglob("*.gguf") if path.is_file())
                if models := _models(path.relative_to(snapshot).as_posix() for path in files):
                    yield snapshot, models


def _mark(snapshot: Path) -> Path:
    """A ref that tells a commit which was asked for as a revision from an earlier state of main."""
    return snapshot.parents[1] / "refs" / f"tieredkv-{snapshot.name}"


def _listed(repository: str, name: str, revision: str | None) -> list[str]:
    """One request with no retries: a download takes minutes to find that there is no network."""
    from huggingface_hub import HfApi, errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        found = HfApi().model_info(repository, revision=revision, timeout=TIMEOUT)
        return _models(file.rfilename for file in found.siblings or [])
    except errors.RevisionNotFoundError:
        raise revisions.unknown(repository, revision) from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        at = f" at the revision {revision}" if revision else ""
        raise _explained(error, repository, f"{name} is not downloaded{at}, and the hub cannot be reached") from None


def _download(repository: str, file: str, revision: str | None) -> Path:
    """Returns the folder of its commit."""
    from huggingface_hub import HfApi

    from tieredkv.runtimes.gguf import metadata, refusals  # which load llama.cpp

    try:
        refusals.require_possible(metadata.first_values(_first_bytes(repository, file, revision)))
    except UnsupportedError as error:
        raise UnsupportedError(f"{repository} was not downloaded, since {error}") from None
    try:
        for part in part_names(file):
            path = HfApi().hf_hub_download(repository, part, revision=revision, cache_dir=_cache())
            snapshot = Path(path).absolute().parents[part.count("/")]
            revision = snapshot.name  # a branch may move between two parts
    except Exception as error:
        raise _explained(error, repository, f"cannot download {file} from {repository}") from None
    return snapshot


def _first_bytes(repository: str, file: str, revision: str | None) -> bytes:
    """Empty if they cannot be had. The download then says why."""
    from huggingface_hub import get_session, hf_hub_url, utils

    url, data = hf_hub_url(repository, file, revision=revision), b""
    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{HEADER_BYTES - 1}"}
    with (
        suppress(Exception),
        get_session().stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as reply,
    ):
        data = next(reply.raise_for_status().iter_bytes(HEADER_BYTES))
    return data


def _explained(error: Exception, repository: str, otherwise: str) -> InputError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return InputError(f"the model {repository} is gated: accept its terms on the hub, then run `hf auth login`")
    is_refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    if is_refused or isinstance(error, errors.HFValidationError):
        return InputError(
            f"unknown model {repository}: Ollama has not pulled it, and the hub has none that you can read"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return InputError(f"{otherwise}: {reason}")
