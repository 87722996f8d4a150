"""What a name on the Hugging Face hub holds at a revision: a model, or an adapter. The network is asked only for what
is not in the hub's cache.
"""

import logging
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import validate_repo_id

from tieredkv.errors import InputError
from tieredkv.runtimes import revisions
from tieredkv.runtimes.transformers import adapter_folders
from tieredkv.tuned import ADAPTER_CONFIG

CONFIG = "config.json"


def adapter_folder(name: str, revision: str | None) -> Path | None:
    """Downloads an adapter, into a folder that is named by its commit. None if `name` is a whole model."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        validate_repo_id(name)
    except ValueError:
        raise InputError(f"unknown model {name}: it is neither a folder nor a name on the hub") from None
    if not (folder := cached(name, ADAPTER_CONFIG, revision)):
        if cached(name, CONFIG, revision) or not _is_adapter(name, revision):
            return None
        folder = download(name, ADAPTER_CONFIG, revision)
    # The cache also notes which files a commit lacks, so this finishes a download that stopped half way.
    wanted = [
        file for file in adapter_folders.FILES if hub.try_to_load_from_cache(name, file, None, folder.name) is None
    ]
    if wanted:
        has_file(name, ADAPTER_CONFIG, folder.name)
    for file in wanted:
        with suppress(FileNotFoundError):
            download(name, file, folder.name)
    return folder


def cached(name: str, file: str, revision: str | None) -> Path | None:
    """The folder that holds the file, which is named by its commit."""
    path = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


def download(name: str, file: str, revision: str | None) -> Path:
    """As `cached`. Raises FileNotFoundError if the repository has no such file."""
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision)).parent
    except hub.errors.RemoteEntryNotFoundError:
        raise FileNotFoundError(file) from None
    except Exception as error:
        raise InputError(f"cannot download {file} from {name}: {first_line(error)}") from None


def has_file(name: str, file: str, revision: str | None) -> bool:
    """Raises InputError if the hub cannot tell.

    One request with no retries: left to itself, transformers takes minutes to find that there is no network.
    """
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        return False
    except hub.errors.RevisionNotFoundError:
        raise revisions.unknown(name, revision) from None
    except hub.errors.GatedRepoError:
        raise InputError(f"the model {name} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        at = f" at the revision {revision}" if revision else ""
        if isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(
                f"unknown model {name}{at}: no such folder, and the hub has none that you can read"
            ) from None
        raise InputError(f"{name} is not downloaded{at}, and the hub cannot be reached: {first_line(error)}") from None
    return True


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_adapter(name: str, revision: str | None) -> bool:
    """As in a folder, an adapter's config wins over a model's."""
    if has_file(name, CONFIG, revision):
        with suppress(InputError):  # a mirror may not say why it lacks a file
            return has_file(name, ADAPTER_CONFIG, revision)
        return False
    if not has_file(name, ADAPTER_CONFIG, revision):
        raise InputError(f"{name} holds no model for transformers: it has no {CONFIG} and no {ADAPTER_CONFIG}")
    return True
