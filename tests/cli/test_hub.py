"""Revisions, adapters and mistral-common's tokenizers, on a hub that is served on this machine."""

import json
import shutil
import threading
from base64 import b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
import typer

import tieredkv
from tests.cli.test_loading import save_adapter
from tests.gguf import files
from tests.gguf.test_locating import point_at
from tests.models import logits_of, random_ids, tiny_model
from tests.stream.vocabularies import PROSE, TEMPLATE, save_model
from tieredkv import InputError, Stream, UnsupportedError, cli
from tieredkv.cli.loading import chosen_memory, load_model
from tieredkv.memory.files import read_header
from tieredkv.runtimes.gguf.locating import locate

OLD, NEW = "a" * 40, "b" * 40
SPEC, IDS = "sink:4,60", random_ids(9)


class Hub(BaseHTTPRequestHandler):
    """The server has `commits`, each a folder by repository and hash, and the `refs` that all repositories share."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(self.path)
        owner, name, *rest = map(unquote, urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/"))
        kind, revision, *file = rest or ("revision", "main")
        commit, commits = self.server.refs.get(revision, revision), self.server.commits.get(f"{owner}/{name}")
        headers, body = {"X-Repo-Commit": commit}, b""
        if not commits or commit not in commits:
            headers = {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"}
        elif not (path := Path(commits[commit], *file)).exists():
            headers["X-Error-Code"] = "EntryNotFound"
        elif kind == "resolve":
            body = path.read_bytes()
        else:
            listed = [{"rfilename": each.name, "path": each.name, "type": "file"} for each in path.iterdir()]
            listed = [each | {"size": 1, "oid": commit} for each in listed]
            body = json.dumps(listed if kind == "tree" else {"id": name, "sha": commit, "siblings": listed}).encode()
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for header, value in (headers | {"ETag": sha256(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """They differ in their config, their weights and their tokenizer."""
    root = tmp_path_factory.mktemp("models")
    return {OLD: save_model(root / "old", TEMPLATE, seed=1, num_hidden_layers=1), NEW: save_model(root / "new")}


@pytest.fixture(autouse=True)
def hub(models, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.refs = [], {"main": NEW, "v1": OLD, "refs/pr/1": OLD}
        server.commits = {"owner/model": models}
        point_at(server.server_port, monkeypatch)
        # Each library keeps a client, which has the address that it was made with.
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", huggingface_hub.constants.ENDPOINT)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        huggingface_hub.close_session()  # which has read the proxy settings
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def assert_same(loaded, folder):
    (model, tokenizer), (expected, expected_tokenizer) = loaded, load_model(str(folder))
    assert torch.equal(logits_of(model, IDS), logits_of(expected, IDS))
    assert tokenizer.chat_template == expected_tokenizer.chat_template


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", OLD])
def test_a_revision_gives_its_config_weights_and_tokenizer_and_then_needs_no_network(hub, models, revision):
    assert_same(load_model("owner/model"), models[NEW])
    assert_same(load_model("owner/model", revision=revision), models[OLD])
    hub.requests.clear()
    assert_same(load_model("owner/model", revision=revision), models[OLD])
    assert_same(load_model("owner/model"), models[NEW])
    assert not hub.requests


def test_every_command_with_a_model_has_a_revision():
    commands = typer.main.get_command(cli.app).commands
    flags = [{flag for each in command.params for flag in each.opts} for command in commands.values()]
    assert ["--revision" in each for each in flags if "--model" in each] == [True] * 6


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--prompt", "Hi"],
        ["run", "--prompt", "Hi", "--memory", SPEC],
        ["chat", "--memory", SPEC],
        ["serve", "--port", 0, "--memory", SPEC],
        ["compare", __file__, "--memory", SPEC],
        ["calibrate", "--memory", "adaptive"],
        ["tune", __file__, "--out", "out", "--memory", SPEC],
    ],
)
def test_a_revision_that_does_not_exist_is_named(command, arguments):
    done = command(*arguments, "--model", "owner/model", "--revision", "v9")
    assert (done.code, done.err.count("\n")) == (1, 1) and "owner/model has no revision v9" in done.err


def test_only_a_model_on_the_hub_has_revisions(hub, models, tmp_path):
    (tmp_path / "m.gguf").touch()
    for name in (models[OLD], tmp_path / "m.gguf", "llama3.2:1b"):
        with pytest.raises(InputError, match="only a model on the hub has revisions"):
            Stream.from_pretrained(name, revision="v1")
    for name, revision in (("owner/model", ""), ("owner/model", "../v1"), ("owner/m-GGUF", "/v1")):
        with pytest.raises(InputError, match="a branch, a tag or a commit, not"):
            Stream.from_pretrained(name, revision=revision)
    assert not hub.requests


def test_a_state_stays_on_its_commit_when_the_branch_moves(hub, command, tmp_path):
    run = "run", "--prompt", "Hi", "--max-new-tokens", 2, "--state", "state"
    assert command(*run, "--model", "owner/model", "--revision", "v1", "--memory", SPEC).code == 0
    hub.refs["v1"] = NEW
    shutil.rmtree(tmp_path / "cache")
    for again in ([], ["--model", "owner/model"]):
        assert command(*run, *again).code == 0
        assert read_header("state").model == f"owner/model@{OLD}"
    assert Stream.load("owner/model", None, "state").cache.architecture.name == f"owner/model@{OLD}"
    assert f"saved from another model, owner/model@{OLD}" in command(*run, "--revision", "v1").err
    with pytest.raises(tieredkv.StateError, match="another model"):
        Stream.load("owner/model", None, "state", revision="main")


def test_a_gguf_revision_is_kept_apart_from_the_others(hub, tmp_path):
    for commit in (OLD, NEW):
        (tmp_path / commit).mkdir()
        (tmp_path / commit / "m-Q8_0.gguf").write_text(commit)
    hub.commits["owner/m-GGUF"] = {commit: tmp_path / commit for commit in (OLD, NEW)}
    assert locate("owner/m-GGUF", OLD).parts[0].read_text() == OLD
    assert locate("owner/m-GGUF").parts[0].read_text() == NEW
    old = locate("owner/m-GGUF", "v1")
    assert (old.name, old.parts[0].read_text()) == (f"owner/m-GGUF:Q8_0@{OLD}", OLD)
    hub.requests.clear()
    assert locate(old.name) == locate("owner/m-GGUF", "v1") == old
    assert locate("owner/m-GGUF").parts[0].read_text() == NEW and not hub.requests
    with pytest.raises(InputError, match="owner/m-GGUF has no revision v9"):
        locate("owner/m-GGUF", "v9")


def test_a_gguf_state_stays_on_its_commit(hub, tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(files.build("llama", tmp_path).path, tmp_path / "old/m-Q8_0.gguf")
    hub.commits["owner/m-GGUF"] = {OLD: tmp_path / "old"}
    stream = Stream.from_pretrained("owner/m-GGUF", SPEC, revision="v1")
    stream.feed(PROSE[:100])
    stream.save(tmp_path / "state")
    shutil.rmtree(tmp_path / "cache")
    assert Stream.load("owner/m-GGUF", None, tmp_path / "state").tokens == stream.tokens > 0


def test_an_adapter_loads_from_the_hub_as_from_a_folder(hub, tmp_path):
    folders = hub.commits["owner/lora"] = {commit: tmp_path / commit for commit in (OLD, NEW)}
    for commit, folder in folders.items():
        save_adapter(load_model("owner/model")[0], folder, revision="unsloth" if commit == OLD else None)
    (folders[OLD] / "chat_template.jinja").write_text("Mine")
    (folders[NEW] / "training_args.bin").touch()
    assert_same(loaded := load_model("owner/lora"), folders[NEW])
    assert not torch.equal(logits_of(loaded[0], IDS), logits_of(load_model("owner/model")[0], IDS))
    assert not [request for request in hub.requests if request.endswith(".bin")]
    with pytest.raises(UnsupportedError, match="this model is an adapter"):
        tieredkv.tune(*loaded, PROSE, tmp_path / "out", SPEC)

    Stream.from_pretrained("owner/lora", SPEC, revision="v1").save(tmp_path / "state")
    (template,) = (tmp_path / "cache/models--owner--lora").glob("snapshots/*/chat_template.jinja")
    template.unlink()  # as after a download that stopped half way
    assert read_header(tmp_path / "state").model == f"owner/lora@{OLD}"
    assert_same(load_model(f"owner/lora@{OLD}"), folders[OLD])
    hub.requests.clear()
    assert Stream.load("owner/lora", None, tmp_path / "state").tokenizer.chat_template == "Mine" and not hub.requests


def test_what_is_no_usable_adapter_is_refused(hub, tmp_path):
    folder = tmp_path / "lora"
    save_adapter(load_model("owner/model")[0], folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    shutil.copytree(folder, looped := tmp_path / "looped")
    (looped / "adapter_model.safetensors").touch()
    config = (folder / "adapter_config.json").read_text()
    (looped / "adapter_config.json").write_text(config.replace("owner/model", "owner/looped"))
    hub.commits |= {"owner/pickled": {NEW: folder}, "owner/looped": {NEW: looped}, "owner/empty": {NEW: tmp_path}}
    causes = {"pickled": "has no adapter_model.safetensors", "looped": "an adapter too", "empty": "holds no model"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"owner/{name}.*{cause}"):
            load_model(f"owner/{name}")


def test_an_adapter_that_was_tuned_at_a_revision_stays_on_it_and_brings_its_memory(hub, command, tmp_path):
    Path("text").write_text(PROSE[:6000])
    small = "--memory", SPEC, "--steps", 1, "--length", 96, "--chunk", 48
    done = command("tune", "text", "--out", "out", "--model", "owner/model", "--revision", "v1", *small)
    assert done.code == 0, done.err
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", OLD)
    hub.commits["owner/tuned"] = {NEW: tmp_path / "out"}
    assert chosen_memory(None, "owner/tuned") == SPEC
    assert load_model("owner/tuned")[0].config.num_hidden_layers == 1


def test_the_library_pins_the_base_too_and_the_harness_takes_it_from_a_folder_or_the_hub(hub, tmp_path):
    at_v1 = load_model("owner/model", revision="v1")
    tuned = tieredkv.tune(*at_v1, PROSE[:3000], tmp_path / "out", SPEC, steps=1, length=96).model
    hub.commits["owner/tuned"] = {OLD: tmp_path / "out"}
    for name, options in ((tmp_path / "out", {}), ("owner/tuned", {"revision": "v1"})):
        harness = import_module("tieredkv.harness").TieredLM(str(name), device="cpu", **options)
        assert harness._empty.spec == SPEC
        torch.testing.assert_close(logits_of(harness.model, IDS), logits_of(tuned, IDS))


def save_tekken(folder, names_specials=True):
    pieces, specials = [*(bytes([byte]) for byte in range(256)), b"hi"], ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|.", "default_vocab_size": 265, "default_num_special_tokens": 8},
        "vocab": [{"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
    }
    if names_specials:
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(specials)]
    tiny_model("mistral", vocab_size=265).save_pretrained(folder)
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


def test_a_model_with_only_mistral_commons_tokenizer_gets_a_fast_one(hub, tmp_path):
    hub.commits["owner/tekken"] = {NEW: (folder := save_tekken(tmp_path / "tekken"))}
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("owner/tekken", folder, "owner/tekken"):
        hub.requests.clear()
        stream = Stream.from_pretrained(name, SPEC)
        tokenizer = stream.tokenizer
        assert tokenizer.encode("hi![INST]") == [1, 8 + 256, 8 + ord("!"), 3]
        assert (tokenizer.eos_token_id, tokenizer.chat_template) == (2, TEMPLATE)
        assert "".join(stream.ask("hi", 8))
    assert not hub.requests


@pytest.mark.skipif(find_spec("mistral_common") is not None, reason="mistral-common is installed")
def test_an_old_tekken_file_needs_mistral_common(tmp_path):
    with pytest.raises(UnsupportedError, match="pip install mistral-common"):
        load_model(str(save_tekken(tmp_path / "old", names_specials=False)))
