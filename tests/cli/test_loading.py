import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file

from tests.stream.vocabularies import save_model
from tieredkv import InputError
from tieredkv.cli.loading import load_model


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A local hub that has no models, and an empty download folder."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests += 1
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.status = 0, 404
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda name, file: f"{address}/{name}/resolve/main/{file}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


def test_a_folder_loads_quietly_under_its_full_name(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder.parent)
    capfd.readouterr()
    model, _ = load_model("model", "cpu", "bfloat16")
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(folder))
    assert capfd.readouterr() == ("", "")


def test_an_unknown_model_is_named(hub):
    with pytest.raises(InputError, match="unknown model nobody/nothing"):
        load_model("nobody/nothing")
    with pytest.raises(InputError, match="unknown model ./no/such/folder"):
        load_model("./no/such/folder")
    assert hub.requests == 1


def test_a_hub_that_is_down_is_asked_once(hub):
    hub.status = 503
    with pytest.raises(InputError, match="hub cannot be reached"):
        load_model("nobody/nothing")
    assert hub.requests == 1


def test_no_network_is_named(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="not downloaded, and the hub cannot be reached"):
        load_model("nobody/nothing")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_bad_device_is_named(folder, device):
    with pytest.raises(InputError, match=f"device {device}"):
        load_model(str(folder), device)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["removed", "truncated"])
def test_a_damaged_folder_is_refused_in_one_line(folder, name, damage):
    if damage == "removed":
        (folder / name).unlink()
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(InputError, match=str(folder)) as refusal:
        load_model(str(folder))
    assert "\n" not in str(refusal.value)


def test_missing_weights_are_not_made_up(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match="weights lack"):
        load_model(str(folder))


def test_pickled_weights_are_not_opened(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_model(str(folder))


def test_a_models_own_code_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="custom code"):
        load_model(str(folder))
    assert not (folder / "ran").exists()
