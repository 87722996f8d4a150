import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.documents.files import saved
from tieredkv.documents import find
from tieredkv.errors import InputError

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="it compares with git")
FOLDERS = ["", "a/", "a/b/", "a/b/a/", "b/", "b/x.d/"]
FILES = ["x.txt", "y1.log", "#z", "x y"]
PIECES = ["a", "b", "*", "**", "x.*", "*.log", "?.txt", "[ab]", "[!a]", "y[[:digit:]].log", "\\#z", "#z", "x y"]


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    (tmp_path / "top").mkdir()
    monkeypatch.chdir(tmp_path / "top")


def write(*names):
    for name in names:
        saved(Path(name), "Words")


def names(path, **options):
    try:
        return {os.path.relpath(document.name) for document in find(path, **options)}
    except InputError as error:
        assert "holds no file" in str(error)
        return set()


def git(*arguments, text=""):
    return subprocess.run(["git", *arguments], input=text, capture_output=True, text=True).stdout


def random_rules(chance):
    lines = []
    for _ in range(chance.randrange(4)):
        pattern = "/".join(chance.choices(PIECES, k=chance.choice([1, 1, 2, 3])))
        lines.append(chance.choice(["", "", "!", "/", "!/"]) + pattern + chance.choice(["", "", "/", "  "]))
    return chance.choice(["\n", "\r\n"]).join(lines).encode()


@needs_git
def test_random_rules_leave_out_what_git_ignores():
    git("init")
    paths = [folder + file for folder in FOLDERS for file in FILES]
    write(*paths)
    chance, counts = random.Random(0), set()
    for _ in range(60):
        rules = {name: random_rules(chance) for name in (".git/info/exclude", ".gitignore", "a/.gitignore")}
        for name, text in rules.items():
            saved(Path(name), text)
        ignored = set(git("check-ignore", "--stdin", text="\n".join([*paths, "a/b"])).splitlines())
        assert names(".") == set(paths) - ignored, rules
        if "a/b" not in ignored:
            assert names("a/b") == {path for path in paths if path.startswith("a/b/")} - ignored, rules
        counts.add(len(ignored))
    assert len(counts) > 10


@needs_git
def test_a_worktree_has_the_rules_of_its_repository_and_of_the_user(tmp_path):
    git("init")
    git("-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m", "Start")
    git("worktree", "add", "../tree")
    write("../tree/a.txt", "../tree/b.key", "../tree/c.pem")
    saved(Path(".git/info/exclude"), "*.key")
    saved(tmp_path / "config/git/ignore", "*.pem")
    assert names("../tree") == {"../tree/a.txt"}
    git("config", "--global", "core.excludesFile", str(saved(tmp_path / "other", "*.txt")))
    assert names("../tree") == {"../tree/c.pem"}


def test_rules_count_without_a_repository_but_not_those_above_the_folder():
    write("docs/a.txt", "docs/secrets.json", "docs/build/b.txt")
    saved(Path(".gitignore"), "a.txt")
    saved(Path("docs/.gitignore"), "\ufeffsecrets.json\nbuild/\n".encode())
    notes = []
    assert names("docs", note=notes.append) == {"docs/a.txt"}
    assert notes == ["left out 1 file and 1 folder of docs, by .gitignore or --exclude"]


@pytest.mark.parametrize("rule", ["build/", "*"])
def test_what_is_named_outright_is_read(rule):
    write(".git/HEAD", "build/a.txt", "build/deep/b.txt", "build/c.key")
    saved(Path(".gitignore"), f"{rule}\n*.key")
    assert names(".") == set()
    assert names("build") == {"build/a.txt", "build/deep/b.txt"}
    assert names("build/c.key", exclude=["*.key"]) == {"build/c.key"}


@pytest.mark.parametrize("pattern", ["old", "old/", "/old", "**/b.*", "docs/old", "./docs/old/", "./old", "[b]*"])
def test_exclude_takes_patterns_and_paths(pattern):
    write("docs/a.txt", "docs/old/b.txt")
    saved(Path("docs/.gitignore"), "!old\n!b.txt")
    assert names("docs", exclude=[pattern]) == {"docs/a.txt"}


@pytest.mark.parametrize("exclude", ["*.log", [""], ["[z-a]"], ["#a"]])
def test_an_exclusion_that_could_never_match_is_refused(exclude):
    with pytest.raises(InputError, match="exclude"):
        find(".", exclude=exclude)


def test_a_link_reaches_nothing_that_the_walk_would_not():
    write("outside.txt", "docs2/a.txt", "docs/a.txt", "docs/.env", "docs/keys/b.txt")
    saved(Path("docs/.gitignore"), "keys/")
    for number, target in enumerate(["a.txt", "../outside.txt", "../docs2/a.txt", ".env", "keys/b.txt", "1"]):
        Path(f"docs/{number}").symlink_to(target)
    Path("alias").symlink_to("docs")
    assert names("docs") == {"docs/a.txt", "docs/0"} and names("alias") == {"alias/a.txt", "alias/0"}
    assert names("docs/1") == {"docs/1"}
