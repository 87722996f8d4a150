"""Ollama's models: files in its own form, and what a Modelfile adds to one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from hashlib import sha256

import pytest
import torch

import tieredkv
from tests.gguf import files
from tests.gguf.runs import logits_of, random_ids
from tests.layers import stored
from tieredkv import calibrations
from tieredkv.atomic import DRAFT
from tieredkv.memory.files import read_header
from tieredkv.runtimes.gguf import loading, metadata, survey, translation
from tieredkv.runtimes.loading import load_runtime

TOKENIZER = "tokenizer.ggml."
CHATML = "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}<|im_start|>user\n{{ .Prompt }}"
CHATML += "<|im_end|>\n<|im_start|>assistant\n"
TURNS = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
OLLAMAS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}


def renamed(path, prefix, names):
    """The changes that give keys their names in Ollama."""
    values, changes = metadata.read(path).values, {}
    for usual, theirs in names.items():
        changes |= {prefix + usual: None, prefix + theirs: values[prefix + usual]}
    return changes


def gemma_3(path):
    names = {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"}
    return {}, renamed(path, "gemma3.", names) | {"gemma3.final_logit_softcapping": 30.0}


def large_gemma_3(path):
    common = {"gemma3.context_length": 131_072, "gemma3.rope.freq_base_swa": None}
    missing = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    return common | {"gemma3.rope.freq_base": 1e6}, common | {f"gemma3.{key}": None for key in missing}


def gemma_4(path):
    return {}, {TOKENIZER + "model": "llama"}


def mistral_3(path):
    names = {f"rope.scaling.yarn_beta_{speed}": f"rope.scaling.beta_{speed}" for speed in ("fast", "slow")}
    names["rope.scaling.yarn_log_multiplier"] = "rope.scaling.mscale_all_dim"
    names["attention.temperature_scale"] = "rope.scaling_beta"
    return {TOKENIZER + "pre": "tekken"}, renamed(path, "mistral3.", names) | {TOKENIZER + "pre": "default"}


def llama_3(path):
    tokens = metadata.read(path).values[TOKENIZER + "tokens"]
    tokens[2:5] = "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"
    common = {TOKENIZER + "tokens": tokens, "tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}"}
    hubs = {TOKENIZER + "pre": "llama-bpe", TOKENIZER + "eos_token_id": 4}
    return common | hubs, common | {TOKENIZER + "pre": None, TOKENIZER + "eos_token_id": 2}


# Each gives the changes that make a tiny file into the hub's form, and into Ollama's.
FORMS = {"gemma3": gemma_3, "gemma3-linear": large_gemma_3, "gemma4": gemma_4, "ministral3": mistral_3}
FORMS["llama"] = llama_3


@pytest.mark.parametrize("name", FORMS)
def test_ollamas_form_of_a_file_gives_what_the_hubs_does(tiny, tmp_path, name):
    path, ids, found = tiny(name).path, random_ids(100), []
    for form, changes in zip(("hub", "ollama"), FORMS[name](path), strict=True):
        runtime = load_runtime(str(files.edited(path, tmp_path / form, changes)))
        chat = runtime.render_chat([{"role": "user", "content": "Hi"}], None)
        facts = runtime.vocabulary.encode(loading.PROBE).ids, runtime.end_tokens, runtime.trained_length, chat
        found.append((logits_of(runtime, runtime.new_cache("exact"), ids, 60), facts))
    assert torch.equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]


def gemma_3_with_images(path):
    values, (hubs, ollamas) = metadata.read(path).values, large_gemma_3(path)
    more = {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 3}
    return hubs, ollamas | {TOKENIZER + key: [*values[TOKENIZER + key], each] for key, each in more.items()}, {}


def qwen_3_5(path):
    changes = {"attention.head_count_kv": [0, 2, 0, 2], "rope.dimension_sections": [3, 3, 2]}
    changes |= {"ssm.v_head_reordered": True, "attention.recurrent_layers": None, "vision.block_count": 2}
    return {}, {f"qwen35.{key}": value for key, value in changes.items()}, {"ssm_dt.bias": "ssm_dt"}


def gpt_oss(path):
    own = {key: value for key, value in metadata.read(path).values.items() if key.startswith("gpt-oss.")}
    changes = dict.fromkeys(own) | {key.replace("-", "", 1): value for key, value in own.items()}
    changes |= {"gptoss.expert_feed_forward_length": None, "gptoss.rope.scaling.type": None}
    names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    return {TOKENIZER + "pre": "gpt-4o"}, changes | {"general.architecture": "gptoss"}, names


def lfm_2(path):
    return {TOKENIZER + "pre": "lfm2"}, {"lfm2.feed_forward_length": 288}, {"token_embd_norm": "output_norm"}


# As FORMS, and Ollama's names for weights.
COPIED = {"gemma3-linear": gemma_3_with_images, "qwen3.5": qwen_3_5, "gpt-oss": gpt_oss, "lfm2": lfm_2}
COPIED["gemma4-shared"] = lambda path: (*gemma_4(path), {})
MEDIA = ["v.blk.0.attn_q.weight", "mm.input_projection.weight", "a.conv1d.0.weight", "mtp.fc.weight"]


@pytest.mark.parametrize("name", COPIED)
def test_ollamas_own_weights_give_what_the_hubs_do_and_its_file_is_only_read(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    path, ids = files.quantised(tiny(name).path, "Q8_0"), random_ids(100)
    hubs, ollamas, names = COPIED[name](path)
    media = MEDIA if name.startswith(("gemma", "qwen")) else []
    own = files.edited(path, tmp_path / "own", ollamas, media, lambda x: reduce(replaced, names.items(), x))
    before, found = own.read_bytes(), []
    for file in (files.edited(path, tmp_path / "hub", hubs), own):
        runtime = load_runtime(str(file))
        assert (runtime.model.parts == (file,)) == (file != own)
        facts = runtime.vocabulary.encode(loading.PROBE).ids, runtime.end_tokens, runtime.trained_length, runtime.norms
        found.append((logits_of(runtime, runtime.new_cache("exact"), ids, 60), facts))
    assert torch.equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]
    assert own.read_bytes() == before and runtime.name == str(own)


def replaced(text, change):
    return text.replace(*change)


def test_a_copy_is_made_once_and_again_if_it_is_lost_and_goes_with_its_source(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "_survey_in_child", survey._survey)  # which is quicker
    first, second = (files.edited(tiny("gemma3").path, tmp_path / name, {}, MEDIA) for name in "ab")
    runtime = load_runtime(str(first))
    (copy,), cache = runtime.model.parts, runtime.new_cache("exact")
    runtime.step([(cache, [9, 10])])
    cache.save(tmp_path / "state")
    made = copy.stat().st_mtime_ns
    assert load_runtime(str(first)).model.parts[0].stat().st_mtime_ns == made
    copy.unlink()
    assert load_runtime(str(first)).load_cache(tmp_path / "state").tokens_seen == 2
    first.unlink()
    assert [*load_runtime(str(second)).model.parts] == [*tmp_path.rglob("*.gguf")] != [copy]

    monkeypatch.setenv("TIEREDKV_CACHE", str(second))  # no folder can be made in a file
    with pytest.raises(tieredkv.InputError, match="weights for text cannot be copied .* TIEREDKV_CACHE"):
        load_runtime(str(second))


def test_openings_at_once_make_one_copy_and_remove_one_that_was_left_unfinished(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    path = files.edited(tiny("gemma3").path, tmp_path / "file", {}, MEDIA)
    copy, write, writes = translation.copy_of(path), translation._write, []
    unfinished = copy.rename(copy.with_name(f".earlier{DRAFT}"))
    monkeypatch.setattr(translation, "_write", lambda *given: writes.append(given) or write(*given))
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(translation.copy_of, [path] * 4)) == {copy}
    assert len(writes) == 1 and copy.exists() and not unfinished.exists()


def test_a_copy_that_llama_cpp_refuses_is_not_kept_and_the_error_names_the_users_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path / "cache"))
    path = files.edited(tiny("gemma3").path, tmp_path / "file", {}, [*MEDIA, "unknown.weight"])
    with pytest.raises(tieredkv.InputError, match=f"cannot load {path}"):
        load_runtime(str(path))
    assert path.exists() and [*tmp_path.rglob("source")] and not [*tmp_path.rglob("*.gguf")]


@pytest.mark.parametrize(
    ("name", "changes", "weights", "words"),
    [
        ("llama", {}, ["v.patch_embedding.weight"], "Ollama's own llama files do: use its GGUF from the hub"),
        ("gemma3", {"gemma3.pooling_type": 1}, ["dense.0.weight"], "gemma3 model is not supported: it is an encoder"),
        ("llama", {"general.architecture": "olmo3"}, [], "own form of olmo3: use its GGUF from the hub"),
        ("llama", {"general.architecture": "glm4moelite"}, [], "own form of glm4moelite: .* choose another model"),
        ("qwen3.5", {"qwen35.ssm.v_head_reordered": False}, ["v.a"], "has its heads in an order"),
    ],
)
def test_a_form_that_cannot_be_corrected_is_refused_by_name(tiny, tmp_path, name, changes, weights, words):
    with pytest.raises(tieredkv.TieredKVError, match=words):
        load_runtime(str(files.edited(tiny(name).path, tmp_path / "file", changes, weights)))


def test_what_was_kept_for_a_file_before_it_was_corrected(tiny, tmp_path, monkeypatch):
    """Only the sixth layer is global, so its keys differ from the right ones by their rotation alone."""
    bases = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None, "gemma3.rope.global.freq_base": 1e6}
    path, ids = str(files.edited(tiny("gemma3").path, tmp_path / "file", bases)), random_ids(150)
    with monkeypatch.context() as patch:
        patch.setattr("tieredkv.runtimes.gguf.compat.overrides", lambda values: {})
        patch.setattr(loading, "surveyed", survey._survey)
        patch.setattr(loading, "_SURVEYORS", [])
        earlier = load_runtime(path, dtype="float32")
    runtime = load_runtime(path, dtype="float32")
    for spec in ("exact", "sink:4,60", "evict:budget=400"):
        old, right = earlier.new_cache(spec), runtime.new_cache(spec)
        earlier.step([(old, ids)])
        runtime.step([(right, ids)])
        old.save(tmp_path / "state")
        opened = runtime.load_cache(tmp_path / "state")
        opened.save(tmp_path / "state")  # and it is not turned twice
        for cache in (opened, runtime.load_cache(tmp_path / "state")):
            got, expected, was = (stored(each.memory)[5] for each in (cache, right, old))
            assert not torch.allclose(was["keys"], expected["keys"], atol=0.5)
            for field in ("keys", "bank_keys"):
                torch.testing.assert_close(got[field], expected[field], atol=1e-3, rtol=0)

    heads = [shape.heads for shape in old.architecture.shapes]
    calibrations.keep(old.architecture.fingerprint, [[0.5] * count for count in heads])
    assert calibrations.find(right.architecture.fingerprint, heads) is None


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Like `ollama create`, from a file or a `parent`. Each of `layers` is text, or else written as JSON."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    manifests = tmp_path / "manifests/registry.ollama.ai/library/m"
    manifests.mkdir(parents=True)

    def blob(kind, data):
        digest = sha256(data).hexdigest()
        if not (path := tmp_path / "blobs" / f"sha256-{digest}").exists():
            path.write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def create(tag, file=None, parent=None, config=(), **layers):
        found = [blob("model", file.read_bytes())] if file else []
        if parent:
            found = [each | {"from": f"m:{parent}"} for each in json.loads((manifests / parent).read_text())["layers"]]
        found += [blob(kind, (v if isinstance(v, str) else json.dumps(v)).encode()) for kind, v in layers.items()]
        latest = list({each["mediaType"]: each for each in found}.values())
        config = blob("config", json.dumps(dict(config)).encode())
        (manifests / tag).write_text(json.dumps({"config": config, "layers": latest}))
        return f"m:{tag}"

    return create


def sampling(name):
    return {key: value for key, value in load_runtime(name).generation_defaults.items() if key != "eos_token_id"}


def test_a_modelfile_is_applied_and_again_under_the_name_that_a_state_records(tiny, create, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ciao!"}]
    stops = ["<|im_start|>", "User:"]
    parameters = {"temperature": 1, "top_k": 7, "typical_p": 0.5, "repeat_penalty": 1.2, "presence_penalty": 1.5}
    parameters |= {"frequency_penalty": 0.1, "seed": 3, "num_predict": 9, "stop": stops, "num_ctx": 512}
    messages = [{"role": "system", "content": "Be brief."}, *turns]
    create("latest", tiny("llama").path, template=CHATML, system="You are Mario.", messages=messages, params=parameters)
    runtime = load_runtime("m")
    runtime.new_cache("exact").save(tmp_path / "state")
    for each in (runtime, load_runtime(read_header(tmp_path / "state").model)):
        assert each.default_messages == [{"role": "system", "content": "You are Mario.\n\nBe brief."}, *turns]
        assert each.generation_defaults == {
            **{"temperature": 1, "top_k": 7, "top_p": 0.9, "min_p": 0, "typical_p": 0.5, "repetition_penalty": 1.2},
            **{"presence_penalty": 1.5, "frequency_penalty": 0.1, "seed": 3, "max_new_tokens": 9},
            **{"stop_strings": stops, "eos_token_id": each.end_tokens},
        }
        assert each.vocabulary.token_to_id("<|im_start|>") in each.end_tokens


def test_sampling_options_that_are_not_stated_are_ollamas_or_llama_cpps(tiny, create, tmp_path):
    path = tiny("llama").path
    assert sampling(str(path)) == {} and sampling(create("plain", path)) == OLLAMAS
    off = {"temperature": 0, "top_k": -1, "seed": -1, "num_predict": -1, "repeat_penalty": 1.1, "repeat_last_n": 0}
    assert sampling(create("off", path, params=off)) == {"do_sample": False, "top_k": 0, "top_p": 0.9, "min_p": 0}

    header = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20, TOKENIZER + "suppress_tokens": [9, 9999]}
    stating = files.edited(path, tmp_path / "file", header | {TOKENIZER + "eos_token_ids": [4, 11]})
    stated = {"temperature": 0.5, "top_k": 20, "suppress_tokens": [9]}
    assert sampling(str(stating)) == stated | {"top_p": 0.95, "min_p": 0.05}
    assert sampling(create("both", stating, params={"top_k": 5})) == OLLAMAS | stated | {"top_k": 5}
    assert 11 in load_runtime("m:both").end_tokens


def test_a_model_with_only_ollamas_template_is_refused_and_a_base_model_is_not(tiny, create, tmp_path):
    path = files.edited(tiny("llama").path, tmp_path / "file", {"tokenizer.chat_template": None})
    infill = "{{- if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}<MID>{{ else }}{{ .Prompt }}{{ end }}"
    for layers in ({}, {"template": "{{- .Prompt }}\n"}, {"template": infill}):
        assert not load_runtime(create("base", path, **layers)).has_chat_template
    for layers in ({"template": CHATML}, {"template": TURNS}, {"config": {"renderer": "qwen3-coder"}}):
        with pytest.raises(tieredkv.UnsupportedError, match="m:chat has only Ollama's own chat template") as caught:
            load_runtime(create("chat", path, **layers))
    assert load_runtime(str(caught.value).rpartition("--model ")[2].removesuffix(" to continue plain text"))


def test_a_family_whose_files_have_no_template_gets_ours(tiny, create, tmp_path):
    path = files.edited(tiny("gemma3").path, tmp_path / "file", {"tokenizer.chat_template": None})
    turns = "{{ range .Messages }}<start_of_turn>{{ .Role }}\n{{ .Content }}<end_of_turn>\n{{ end }}"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    written = load_runtime(create("chat", path, template=turns)).render_chat(chat, None)
    assert written == "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert not load_runtime(create("base", path)).has_chat_template


def test_a_template_that_the_user_wrote_is_refused(tiny, create):
    from_file = partial(create, file=tiny("llama").path)
    from_file("pulled", template=TURNS)
    for name in (from_file("alike", template=CHATML), create("child", parent="pulled", system="Be brief.")):
        assert load_runtime(name).has_chat_template
    for name in (
        from_file("words", template=CHATML.replace("{{ .Prompt }}", "In French: {{ .Prompt }}")),
        create("replaced", parent="pulled", template="Be brief.\n" + TURNS),
        create("inherited", parent="replaced"),
    ):
        with pytest.raises(tieredkv.UnsupportedError, match=f"{name} has a TEMPLATE of its own"):
            load_runtime(name)


def test_a_damaged_or_missing_layer_gets_one_line(tiny, create, tmp_path):
    for layers in ({"params": "{"}, {"params": {"temperature": "hot"}}, {"messages": [{"role": "cook"}]}):
        with pytest.raises(tieredkv.InputError, match="cannot read the Ollama model m:bad .* it is damaged"):
            load_runtime(create("bad", tiny("llama").path, **layers))
    name = create("pruned", tiny("llama").path, system="gone")
    shutil.move(tmp_path / "blobs" / f"sha256-{sha256(b'gone').hexdigest()}", tmp_path / "elsewhere")
    with pytest.raises(tieredkv.InputError, match="lacks its file .* run `ollama pull m:pruned`"):
        load_runtime(name)
