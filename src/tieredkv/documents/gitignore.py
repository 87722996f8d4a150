"""Decides which files of a folder are left out by `.gitignore` files and by the user's own patterns."""

import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tieredkv.documents.document import name_of
from tieredkv.documents.reading import UnreadableError
from tieredkv.errors import InputError

# pathspec lets a pattern match everything below the folder that it names, so `!docs/` would bring back
# `docs/secret.key`. In git it matches that folder alone. Ending both patterns and paths with this has the same effect.
_END = "/\0"
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$")
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"blank": " \t", "space": " \t-\r", "xdigit": "0-9a-fA-F"}  # pathspec knows no `[[:digit:]]`


class Rule(NamedTuple):
    """One line of a `.gitignore` file."""

    base: str  # the folder that its pattern is relative to, with a slash at the end
    regex: re.Pattern[str]
    ignores: bool  # False for a line that begins with `!`
    only_folders: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        if self.only_folders and not is_folder:
            return False
        return bool(self.regex.search(path.removeprefix(self.base) + _END))


class Ignored:
    """The rules for a folder that the user named, and for those below it. All paths are real and absolute."""

    def __init__(self, root: Path, as_named: str, exclude: Iterable[str]) -> None:
        self._root = root
        self._excluded: list[Rule] = []
        named = Path(os.path.normpath(as_named)).as_posix().strip("/") + "/"
        for pattern in exclude:
            # For the folder `docs`, the patterns `docs/private` and `./docs/private` also mean `/private`.
            path = pattern.removeprefix("./").removeprefix("/")
            if path.startswith(named) or pattern.startswith("./"):
                self._excluded += _parsed(["/" + path.removeprefix(named)], root)
            self._excluded += _parsed([pattern], root)
        self._rules = {root: self._outer_rules() + _read(root / ".gitignore", root)}

    def has(self, path: Path, is_folder: bool) -> bool:
        """Whether the last rule that matches `path` itself ignores it. The caller checks the folders above it."""
        name = path.as_posix()
        for rule in reversed(self._rules_in(path.parent) + self._excluded):
            if rule.matches(name, is_folder):
                return rule.ignores
        return False

    def _rules_in(self, folder: Path) -> list[Rule]:
        if folder not in self._rules:
            inherited = _repository_rules(folder) if _is_repository(folder) else self._rules_in(folder.parent)
            own = _read(folder / ".gitignore", folder)
            self._rules[folder] = inherited + own if own else inherited
        return self._rules[folder]

    def _outer_rules(self) -> list[Rule]:
        """The rules of the repository around the root, less those that ignore the root, which the user asked for."""
        folders = [self._root]
        while not _is_repository(folders[0]):
            if folders[0] == folders[0].parent:
                return []
            folders.insert(0, folders[0].parent)
        rules = _repository_rules(folders[0])
        for parent, folder in zip(folders, folders[1:], strict=False):
            rules += _read(parent / ".gitignore", parent)
            matching = [rule for rule in rules if rule.matches(folder.as_posix(), is_folder=True)]
            if matching and matching[-1].ignores:
                rules = [rule for rule in rules if rule not in matching]
        return rules


def check_patterns(patterns: Iterable[str]) -> None:
    if isinstance(patterns, str):
        raise InputError(f"exclude takes a list of patterns, not the string {patterns!r}")
    for pattern in patterns:
        if not _parsed([pattern], Path()):
            raise InputError(f"cannot exclude {pattern!r}: it is not a pattern as .gitignore has them, such as '*.log'")


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _repository_rules(top: Path) -> list[Rule]:
    """The user's global rules, and then those of `.git/info/exclude`."""
    git = top / ".git"
    # In a submodule or a linked worktree, `.git` is a file that names the folder, which may name a shared one.
    if pointer := _text(git):
        git = top / pointer.removeprefix("gitdir:").strip()
        git /= _text(git / "commondir").strip()
    return _read(_global_file(), top) + _read(git / "info" / "exclude", top)


def _global_file() -> Path:
    with suppress(OSError):  # git need not be installed
        line = ["git", "config", "--global", "--includes", "--path", "core.excludesFile"]
        if name := subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True).stdout.strip():
            return Path(os.fsdecode(name))
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")  # noqa: PTH111


def _text(file: Path) -> str:
    """Empty if there is no such file. One that cannot be read is an error, since it may guard a secret."""
    if not os.path.isfile(file):  # noqa: PTH113 (Path raises for a folder that is closed to us)
        return ""
    try:
        return file.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise UnreadableError.failed(name_of(file), error) from None


def _read(file: Path, base: Path) -> list[Rule]:
    lines = _text(file).split("\n")
    # Where the file system ignores case, git does too.
    ignores_case = os.path.exists(file.with_name(file.name.swapcase()))  # noqa: PTH110
    return _parsed(lines, base, re.IGNORECASE if ignores_case else re.NOFLAG)


def _parsed(lines: Iterable[str], base: Path, flags: re.RegexFlag = re.NOFLAG) -> list[Rule]:
    """Comments, blank lines and malformed patterns make no rule."""
    rules = []
    for line in lines:
        line = _TRAILING_SPACES.sub("", line)
        pattern = line.removeprefix("!").removesuffix("/")
        if pattern and not line.startswith("#") and (regex := _regex(pattern, flags)):
            rules.append(Rule(base.as_posix().rstrip("/") + "/", regex, not line.startswith("!"), line.endswith("/")))
    return rules


def _regex(pattern: str, flags: re.RegexFlag) -> re.Pattern[str] | None:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    pattern = "/" + pattern.removeprefix("/") if "/" in pattern else "**/" + pattern
    if pattern.endswith("/**"):  # everything in a folder, but not the folder
        pattern += "/*"
    for name, characters in _CLASSES.items():
        pattern = pattern.replace(f"[:{name}:]", characters)
    try:
        regex, _ = GitIgnoreSpecPattern.pattern_to_regex(pattern + _END)
        return re.compile(regex, flags | re.DOTALL) if regex else None
    except (ValueError, re.error):
        return None
