import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.stream.vocabularies import TEMPLATE, save_model
from tieredkv import InputError, UnsupportedError
from tieredkv.cli.loading import load_model
from tieredkv.runtimes.transformers import trained_length
from tieredkv.runtimes.transformers.loading import _device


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
    monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda name, file, **_: f"{address}/{name}/resolve/main/{file}")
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


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "bloom"}, "architecture bloom"), ({"use_bidirectional_attention": True}, "bidirectional")],
)
def test_a_model_is_refused_from_its_config_before_its_weights_are_wanted(folder, config, cause):
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | config))
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match=cause):
        load_model(str(folder))


@pytest.mark.parametrize(
    ("accelerator", "given", "chosen"),
    [("mps", None, "cpu"), ("mps", "auto", "cpu"), ("cuda", None, "cuda"), ("cuda", "auto", "auto")],
)
def test_the_default_device_is_one_that_has_kernels(accelerator, given, chosen, monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device(accelerator))
    assert _device(given) == chosen


def test_a_trained_length_can_be_given(folder):
    assert trained_length(load_model(str(folder), trained_length=300)[0]) == 300
    with pytest.raises(InputError, match="trained length"):
        load_model("./no/such/folder", trained_length=0)


def save_adapter(model, folder, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize("place", ["tokenizer", "chat_template.jinja", "tokenizer_config.json", "nowhere"])
def test_an_adapter_brings_its_own_template(tmp_path, place):
    (model, tokenizer), adapter = load_model(str(save_model(tmp_path / "base", TEMPLATE))), tmp_path / "adapter"
    save_adapter(model, adapter)
    tokenizer.chat_template = own = "Mine: {{ messages[0].content }}"
    if place == "tokenizer":
        tokenizer.save_pretrained(adapter)
    elif place == "tokenizer_config.json":
        config = json.loads((tmp_path / "base" / place).read_text())
        (adapter / place).write_text(json.dumps(config | {"chat_template": own}))
    else:
        (adapter / place).write_text(own)
    loaded = load_model(str(adapter))[1]
    assert loaded.chat_template == (TEMPLATE if place == "nowhere" else own)
    assert loaded.encode("The object</s>") == tokenizer.encode("The object</s>")


@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], None])
def test_an_adapter_brings_its_own_tokens_or_is_refused(folder, tmp_path, saved):
    (model, tokenizer), adapter = load_model(str(folder)), tmp_path / "adapter"
    tokenizer.add_tokens(["<mine>"])
    tokenizer.save_pretrained(adapter)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted, ids = save_adapter(model, adapter, modules_to_save=saved), tokenizer("a <mine>", return_tensors="pt")
    if not saved:
        with pytest.raises(InputError, match="no embeddings for the new ones"):
            load_model(str(adapter))
        return
    model, own = load_model(str(adapter))
    got = model(own("a <mine>", return_tensors="pt").input_ids).logits
    torch.testing.assert_close(got, adapted(ids.input_ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_prompt_tuning_adapter_is_refused_by_name(folder, tmp_path, dtype):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    peft.get_peft_model(load_model(str(folder))[0], config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UnsupportedError, match="PROMPT_TUNING adapters are not supported"):
        load_model(str(tmp_path / "adapter"), dtype=dtype)
