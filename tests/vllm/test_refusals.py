"""What cannot work is refused at the start, and without the option vLLM is as it was."""

import pytest
from in_vllm import engine
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.vllm.test_engine import SPEC, saved
from tieredkv.errors import InputError, SpecError, UnsupportedError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


def config(folder, spec=SPEC, **options):
    return EngineArgs(folder, additional_config={"tieredkv": spec}, **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"decode_context_parallel_size": 2}, "context parallelism"),
        ({"enable_dbo": True}, "--enable-dbo"),
        ({"async_scheduling": True}, "--async-scheduling"),
        ({"kv_sharing_fast_prefill": True}, "--kv-sharing-fast-prefill"),
        ({"disable_sliding_window": True}, "--disable-sliding-window"),
        ({"kv_transfer_config": KVTransferConfig(kv_connector="Some", kv_role="kv_both")}, "--kv-transfer-config"),
        ({"hf_config_path": "."}, "--hf-config-path"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "--hf-overrides"),
        ({"runner": "pooling"}, "does not generate"),
        ({"worker_cls": "some.Worker"}, "the worker some.Worker"),
    ],
)
def test_a_feature_is_refused_by_name(folder, options, name):
    with pytest.raises(UnsupportedError, match=name):
        config(folder, **options)


@pytest.mark.parametrize(
    ("family", "architecture", "name"),
    [("lfm2", "Lfm2ForCausalLM", "a hybrid"), ("deepseek_v3", "DeepseekV3ForCausalLM", "MLA")],
)
def test_a_kind_of_model_is_refused_by_its_config(family, architecture, name, tmp_path):
    own = {"layer_types": 16 * ["conv", "full_attention"]} if family == "lfm2" else {}
    AutoConfig.for_model(family, architectures=[architecture], **own).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=name):
        config(str(tmp_path), skip_tokenizer_init=True)


@pytest.mark.parametrize("spec", ["adaptiv", "adaptive:budget=3", True])
def test_a_bad_spec_is_refused(folder, spec):
    with pytest.raises(SpecError):
        config(folder, spec)


def test_an_untested_version_is_refused_only_if_the_plugin_is_asked_for(folder, monkeypatch):
    monkeypatch.setattr("tieredkv.runtimes.vllm.config.version", lambda _: "0.37.0")
    with pytest.raises(UnsupportedError, match=r"vLLM 0.37.0: install vllm==0.36.0"):
        config(folder)
    stock = EngineArgs(folder, additional_config={"other": 1}).create_engine_config()
    assert stock.parallel_config.worker_cls.startswith("vllm.") and stock.cache_config.enable_prefix_caching
    with pytest.raises(ValueError, match="max_model_len"):
        EngineArgs(folder, max_model_len=1_000_000).create_engine_config()


def test_what_only_the_model_shows_is_refused_as_it_loads(folder, tmp_path):
    with pytest.raises(SpecError, match="exact grows"), engine(folder, "exact"):
        pass
    saved(tmp_path / "wider", num_key_value_heads=4)
    for source, error, reason in (("wider", UnsupportedError, "differs from"), (".", InputError, "tieredkv_source")):
        given = {"tieredkv": SPEC, "tieredkv_source": str(tmp_path / source)}
        with pytest.raises(error, match=reason), engine(folder, None, additional_config=given):
            pass
    saved(tmp_path / "scaled", "ministral3")
    with pytest.raises(UnsupportedError, match="scales its queries"), engine(tmp_path / "scaled", SPEC):
        pass
