"""Names of GGUF models: paths, a hub served on this machine, and a made-up Ollama folder."""

import json
import os
import socket
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.runtimes.gguf import hub, metadata, ollama
from tieredkv.runtimes.gguf.locating import is_gguf, locate

REPOSITORIES = {
    "owner/many-GGUF": [
        "README.md",
        "Q6_K/m-Q6_K-00001-of-00002.gguf",
        "Q6_K/m-Q6_K-00002-of-00002.gguf",
        "imatrix-Q8_0.gguf",
        "a-mmproj-F16.gguf",
        *(f"m-{tag}.gguf" for tag in ("BF16", "F16", "Q4_K_M", "Q8_0", "UD-Q2_K_XL", "UD-Q8_0")),
    ],
    "owner/eight-GGUF": ["m-f16.gguf", "m-q8_0.gguf"],
    "owner/odd-gguf": ["m.IQ3_M.gguf", "m.Q5_0.gguf"],
    "owner/plain": ["config.json", "mmproj-F16.gguf"],
    "owner/gated": ["m-Q4_0.gguf"],
}
LIBRARY = "manifests/registry.ollama.ai/library"


class Hub(BaseHTTPRequestHandler):
    """Each file holds its own name, unless the server is given `contents`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(f"{'PART' if 'Range' in self.headers else self.command} {self.path}")
        repository, _, file = self.path.removeprefix("/api/models").strip("/").partition("/resolve/")
        status, headers, body = 200, {"X-Repo-Commit": self.server.commit}, file.partition("/")[2].encode()
        body = self.server.contents or body
        if repository not in REPOSITORIES:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not file:
            siblings = [{"rfilename": name} for name in REPOSITORIES[repository]]
            body = json.dumps({"id": repository, "siblings": siblings}).encode()
        elif repository == "owner/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        for name, value in (headers | {"ETag": sha256(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Also keeps every test from the user's own models and token."""
    monkeypatch.chdir(tmp_path)
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ollama, "SERVICE", tmp_path / "service")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.requests, running.commit, running.contents = [], "a" * 40, b""
        point_at(running.server_port, monkeypatch)
        huggingface_hub.close_session()  # which has read the proxy settings
        threading.Thread(target=running.serve_forever, args=(0.005,)).start()
        yield running
        running.shutdown()
        huggingface_hub.close_session()


@pytest.fixture
def unplug(monkeypatch):
    """Moves the hub to a port that refuses connections or, if `silent`, takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))

        def move(silent=False):
            if silent:
                held.listen()
            point_at(held.getsockname()[1], monkeypatch)

        yield move


def point_at(port, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url := f"http://127.0.0.1:{port}")
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)


def write(path, text=""):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def texts(name):
    return [part.read_text() for part in locate(name).parts]


def refusal(name):
    with pytest.raises(InputError) as caught:
        locate(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def store_at(folder):
    def layer(kind, text):
        digest = sha256(text.encode()).hexdigest()
        write(Path(folder, "blobs", f"sha256-{digest}"), text)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(text)}

    def pull(place, *models, **more):
        layers = [layer("template", "{{ .Prompt }}"), *(layer("model", text) for text in models)]
        layers += [layer(kind, text) for kind, text in more.items()]
        return write(Path(folder, place), json.dumps({"schemaVersion": 2, "layers": layers}))

    return SimpleNamespace(layer=layer, pull=pull, folder=Path(folder))


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / ".ollama/models")


def test_which_names_are_gguf(store, server):
    write("blob")
    write("folder.gguf/config.json")
    write("here/model-GGUF/config.json")
    store.pull(f"{LIBRARY}/llama3.2/latest", "3b")
    store.pull(f"{LIBRARY}/gpt2/large", "not the default tag")
    store.pull("manifests/registry.ollama.ai/owner/repository/latest", "another model of the same name")
    ours = ["missing.gguf", "a/b/M.GGUF", "blob", "owner/repository:Q8_0", "owner/m-GGUF", "owner/m-gguf", "llama3.2"]
    ours += ["unpulled:1b", "hf.co/owner/repository", "hf.co/owner/repository:Q4_K_M"]
    others = ["folder.gguf", "here/model-GGUF", "gpt2", "owner/repository", "./m-GGUF", "a/b/c", "", "x" * 5000, "a\0"]
    assert [name for name in ours + others if is_gguf(name)] == ours
    assert not server.requests


def test_a_path_is_recorded_whole(tmp_path):
    file = write("models/v1.gguf")
    Path("current.gguf").symlink_to("models/v1.gguf")
    assert locate("models/../models/v1.gguf") == locate("current.gguf") == (str(file), (file,), None)
    assert "v2.gguf: there is no such file" in refusal("models/v2.gguf")
    Path("loop.gguf").symlink_to("loop.gguf")
    assert "no such file" in refusal("loop.gguf")


def test_any_part_names_a_split_model_even_through_links(tmp_path):
    parts = tuple(tmp_path / f"m-0000{index}-of-00003.gguf" for index in (1, 2, 3))
    for index, part in enumerate(parts):
        part.symlink_to(write(f"blobs/{index}.gguf"))
    Path("short.gguf").symlink_to(parts[1])
    assert {locate(name) for name in ("short.gguf", *(part.name for part in parts))} == {(str(parts[0]), parts, None)}
    parts[1].unlink()
    assert refusal(parts[2].name) == f"the model is split into 3 files, and {parts[1]} is missing"


@pytest.mark.parametrize(
    ("name", "recorded", "files"),
    [
        ("owner/many-GGUF:q8_0", "owner/many-GGUF:q8_0", ["m-Q8_0.gguf"]),
        ("owner/many-GGUF:F16", "owner/many-GGUF:F16", ["m-F16.gguf"]),
        ("owner/many-GGUF:Q2_K_XL", "owner/many-GGUF:Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("owner/many-GGUF:Q6_K", "owner/many-GGUF:Q6_K", REPOSITORIES["owner/many-GGUF"][1:3]),
        ("owner/many-GGUF", "owner/many-GGUF:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("hf.co/owner/many-GGUF:latest", "owner/many-GGUF:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("owner/eight-GGUF", "owner/eight-GGUF:q8_0", ["m-q8_0.gguf"]),
        ("owner/odd-gguf", "owner/odd-gguf:IQ3_M", ["m.IQ3_M.gguf"]),
    ],
)
def test_a_quantisation_is_downloaded_once(server, name, recorded, files):
    found = locate(name)
    assert (found.name, [part.read_text() for part in found.parts]) == (recorded, files)
    assert sum(request.startswith("GET /owner") for request in server.requests) == len(files)
    cached = huggingface_hub.try_to_load_from_cache(recorded.partition(":")[0], files[0], ".cache/huggingface/hub")
    assert found.parts[0].samefile(cached)
    server.requests.clear()
    assert locate(recorded) == found and not server.requests


def test_the_default_needs_no_network_once_it_is_downloaded(server, unplug):
    locate("owner/many-GGUF:F16")
    assert texts("owner/many-GGUF") == ["m-Q4_K_M.gguf"]
    odd = locate("owner/odd-gguf")
    server.requests.clear()
    assert texts("owner/many-GGUF") == ["m-Q4_K_M.gguf"] and not server.requests
    unplug()
    assert locate("owner/odd-gguf") == odd
    assert "cannot be reached" in refusal("owner/odd-gguf:Q5_0")


def test_a_download_outlives_a_new_revision(server):
    old = locate("owner/many-GGUF:F16")
    server.commit = "b" * 40
    assert locate("owner/many-GGUF:Q8_0").parts[0].parent.name == server.commit
    server.requests.clear()
    assert locate("owner/many-GGUF:F16") == old and not server.requests


def test_a_download_that_stopped_half_way_is_finished():
    locate("owner/many-GGUF:Q6_K").parts[1].resolve().unlink()
    assert texts("owner/many-GGUF:Q6_K") == REPOSITORIES["owner/many-GGUF"][1:3]


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_a_cache_is_found_where_the_environment_says(server, monkeypatch, variable, inside):
    file = write(Path("elsewhere", inside, "models--some--model/snapshots", "c" * 40, "m-Q4_0.gguf"))
    monkeypatch.setenv(variable, "elsewhere")
    assert locate("some/model:Q4_0").parts == (file,) and not server.requests


def test_a_missing_quantisation_lists_names_that_work():
    start, _, tags = refusal("owner/many-GGUF:Q4_K").partition(": it has ")
    assert (start, tags) == ("owner/many-GGUF has no Q4_K file", "Q6_K, BF16, F16, Q4_K_M, Q8_0, Q2_K_XL, UD-Q8_0")
    assert len({locate(f"owner/many-GGUF:{tag}").parts for tag in tags.split(", ")}) == 7


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("owner/plain:F16", "owner/plain has no GGUF model"),
        ("owner/gated:Q4_0", "is gated: accept its terms"),
        ("owner/absent:Q4_0", "unknown model owner/absent"),
        ("owner/a--b:Q4_0", "unknown model owner/a--b"),
        ("unpulled:1b", "run `ollama pull unpulled:1b`"),
    ],
)
def test_refusals(name, said):
    assert said in refusal(name)


@pytest.mark.parametrize("silent", [False, True])
def test_a_hub_out_of_reach_is_reported_at_once(unplug, monkeypatch, silent):
    monkeypatch.setattr(hub, "TIMEOUT", 0.2)
    unplug(silent)
    waits, connect = [], socket.create_connection

    def connect_and_note(address, timeout, **options):
        waits.append(timeout)
        return connect(address, timeout, **options)

    monkeypatch.setattr(socket, "create_connection", connect_and_note)
    assert "owner/many-GGUF:Q8_0 is not downloaded, and the hub cannot be reached" in refusal("owner/many-GGUF:Q8_0")
    assert waits.count(0.2) == 1 and sum(waits) < 5  # the library makes a request of its own, once in a process


@pytest.mark.parametrize(
    ("name", "place", "recorded"),
    [
        ("llama3.2", f"{LIBRARY}/llama3.2/latest", "llama3.2:latest"),
        ("Llama3.2:1b-q4_k_m", f"{LIBRARY}/llama3.2/1b-q4_K_M", None),
        ("llama3.2:1b", "manifests-v2/ollama.com/library/llama3.2/1b", None),
        ("someone/tuned:latest", "manifests/registry.ollama.ai/someone/tuned/latest", None),
        ("hf.co/owner/many-GGUF:Q8_0", "manifests/hf.co/owner/many-GGUF/Q8_0", None),
        ("host:5000/team/m", "manifests-v2/host%3A5000/team/m/latest", "host:5000/team/m:latest"),
    ],
)
def test_an_ollama_name_gives_the_blobs_of_its_model(store, server, name, place, recorded):
    store.pull(place, "first", "second", projector="for images")
    assert is_gguf(name) and texts(name) == ["first", "second"] and not server.requests
    assert locate(name).name == (recorded or name) and locate(recorded or name) == locate(name)


def test_the_order_of_ollamas_folders(store, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "chosen")
    for each in (store_at(ollama.SERVICE), store, chosen := store_at("chosen")):
        each.pull(f"{LIBRARY}/m/latest", str(each.folder))
        assert texts("m") == [str(each.folder)]
    chosen.pull("manifests-v2/ollama.com/library/m/latest", "newer")
    assert texts("m") == ["newer"] and locate("m").parts[0].is_absolute()


def test_of_a_list_of_manifests_the_one_for_llama_cpp_is_taken(store):
    stored = store.layer("manifest", json.dumps({"layers": [store.layer("model", "for llama.cpp")]}))
    children = [
        {"runner": "mlx", "layers": [store.layer("tensor", "for a Mac")]},
        {"runner": "ollama", "layers": [store.layer("model", "for Ollama")]},
        {"runner": "llamacpp", "digest": stored["digest"]},
    ]
    write(store.folder / "manifests-v2/ollama.com/library/m/latest", json.dumps({"manifests": children}))
    assert texts("m") == ["for llama.cpp"]
    (store.folder / "blobs" / stored["digest"].replace(":", "-")).unlink()
    assert texts("m") == ["for Ollama"]


def test_an_ollama_model_that_cannot_be_run_as_it_is(store):
    store.pull(f"{LIBRARY}/m/tuned", "base", adapter="lora")
    assert "has a LoRA adapter" in refusal("m:tuned")
    store.pull(f"{LIBRARY}/m/mlx", tensor="weights")
    write(store.folder / LIBRARY / "m/cloud", '{"layers": null}')
    assert "has no GGUF file" in refusal("m:mlx") and "has no GGUF file" in refusal("m:cloud")
    store.pull(f"{LIBRARY}/m/pruned", "gone")
    (blob := locate("m:pruned").parts[0]).unlink()
    assert f"lacks its file {blob}" in refusal("m:pruned")


@pytest.mark.parametrize(
    "text",
    ["", "[]", "3", '{"layers": [{}]}', '{"manifests": [1]}']
    + ['{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../manifests"}]}'],
)
def test_a_damaged_manifest(store, text):
    path = write(store.folder / LIBRARY / "m/latest", text)
    assert refusal("m") == f"cannot read the Ollama model m from {path}: it is damaged"


def test_a_downloaded_model_is_found_without_a_heavy_import():
    locate("owner/many-GGUF:Q8_0")
    code = "import sys, tieredkv.runtimes.gguf.locating as it; it.locate('owner/many-GGUF:Q8_0'); print(*sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=offline)
    assert not {"torch", "transformers", "llama_cpp", "huggingface_hub"} & set(done.stdout.split())


def header_of(architecture, **values):
    values = {key.replace("__", "."): value for key, value in values.items()}
    vocabulary = {"tokenizer.ggml.tokens": ["token"] * hub.HEADER_BYTES}
    return metadata.encoded(metadata.Header({"general.architecture": architecture} | values | vocabulary, []))


@pytest.mark.parametrize(
    ("architecture", "values", "words"),
    [
        ("mamba2", {}, "it is recurrent"),
        ("deepseek2", {"deepseek2__attention__kv_lora_rank": 512}, "latent attention, .*: choose another model"),
        ("bert", {"bert__attention__causal": False}, "it is an encoder"),
        ("of-next-year", {}, "llama.cpp does not know it: use its transformers model"),
        ("llama", {"tokenizer__ggml__model": "rwkv"}, "tokenizer is 'rwkv', .*: use its transformers model"),
    ],
)
def test_what_cannot_run_is_refused_before_it_is_downloaded(server, tmp_path, architecture, values, words):
    server.contents = header_of(architecture, **values)
    with pytest.raises(UnsupportedError, match=f"owner/eight-GGUF was not downloaded, since .*{words}"):
        locate("owner/eight-GGUF")
    assert not [*tmp_path.rglob("*.gguf")]


def test_a_header_that_shows_no_obstacle_is_downloaded_wherever_it_is_cut(server):
    server.contents = header_of("qwen35", tokenizer__ggml__model="gpt2", tokenizer__ggml__pre="qwen35")
    assert locate("owner/eight-GGUF").parts[0].read_bytes() == server.contents
    whole = metadata.first_values(server.contents)
    assert len(whole) == 4
    assert all(metadata.first_values(server.contents[:end]).items() <= whole.items() for end in range(250))
