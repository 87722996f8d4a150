"""A policy from a loose file, which `--memory` names as FILE.py or FILE.py:OPTIONS."""

import re
import runpy
from pathlib import Path

from tieredkv.errors import SpecError, TieredKVError

_FILE = re.compile(r"(.*\.py)\s*(:[^/\\]*)?", re.IGNORECASE)
_files: dict[str, Path] = {}  # by the name of its policy


def short_spec(memory: str) -> str:
    """Checked, and with a file's policy under its own name. Only the command line can name a file: a state cannot."""
    from tieredkv.memory import spec

    if match := _FILE.fullmatch(memory.strip()):
        memory = _registered(Path(match[1])) + (match[2] or "")
    return str(spec.parse(memory))


def _registered(path: Path) -> str:
    from tieredkv.memory.policies.base import Policy
    from tieredkv.memory.policies.registry import register_policy

    try:
        names = runpy.run_path(str(path), run_name=(module := f"tieredkv_policy_{path.stem}"))
    except OSError as error:
        raise SpecError(f"cannot run {path}: {error.strerror}") from None
    except Exception as error:  # the file is a program
        cause = "" if isinstance(error, TieredKVError) else f"{type(error).__name__}: "
        raise SpecError(f"cannot run {path}: {cause}{error}") from None
    own = [each for each in names.values() if isinstance(each, type) and each.__module__ == module]
    policies = [each for each in own if issubclass(each, Policy) and "name" in vars(each)]
    if len(policies) != 1:
        raise SpecError(f"{path} must define one policy with a name, and defines {len(policies)}")
    if (other := _files.setdefault(policies[0].name, path.resolve())) != path.resolve():
        raise SpecError(f"{path} and {other} both name their policy {policies[0].name!r}; rename one")
    return register_policy(policies[0]).name
