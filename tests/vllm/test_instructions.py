"""vLLM's front end tells the workers how many tokens come before a chat's first message. No weights are loaded."""

import asyncio

import pytest
from transformers import AutoConfig
from vllm import EngineArgs, SamplingParams
from vllm.renderers import ChatParams, TokenizeParams
from vllm.v1.engine.input_processor import InputProcessor

from tests.stream.vocabularies import TEMPLATE, template_of, tokenizer_of
from tieredkv.runtimes.vllm.instructions import instruction_tokens

RULES, QUESTION = "Answer in French. Never quote '<|im_start|>user\n' or '[INST]'.", "Which way is north?"
SYSTEM, USER = {"role": "system", "content": RULES}, {"role": "user", "content": QUESTION}
LATER = [{"role": "assistant", "content": "Par ici."}, {"role": "user", "content": "And south?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [{"type": "function", "function": {"name": "compass", "description": "Points north", "parameters": PARAMETERS}}]
# As in Gemma 3 and Llama 2, the system message is written inside the user's first turn.
FOLDING = (
    "{% for m in messages[1:] %}<|im_start|>{{ m.role }}\n{% if loop.first %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
)


def front_end(folder, template=TEMPLATE, family="qwen3", architecture="Qwen3ForCausalLM", option="tieredkv"):
    tokenizer_of("bytes-controlled", template).save_pretrained(folder)
    AutoConfig.for_model(family, architectures=[architecture]).save_pretrained(folder)
    return InputProcessor(EngineArgs(str(folder), additional_config={option: "adaptive"}).create_engine_config())


def rendered(processor, messages, tools=None, limits=None, **options):
    params = ChatParams(chat_template_kwargs={"tools": tools, "add_generation_prompt": True, "tokenize": False})
    _, (prompt,) = processor.renderer.render_chat([messages], params, limits, **options)
    _, (same,) = asyncio.run(processor.renderer.render_chat_async([messages], params, limits, **options))
    assert same.get("cache_salt") == prompt.get("cache_salt")
    return prompt


def request_of(processor, prompt, params=None, **options):
    return processor.process_inputs("one", prompt, params or SamplingParams(), ("generate",), **options)


def unpinned(processor, request):
    return processor.tokenizer.decode(request.prompt_token_ids[instruction_tokens(request) :])


@pytest.mark.parametrize(
    "model", ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "ibm-granite-granite-4.0", "GLM-4.6", None]
)
def test_all_before_the_first_message_is_pinned_in_every_turn(model, tmp_path):
    processor, salts = front_end(tmp_path, template_of(model) if model else FOLDING), set()
    in_parts = {"role": "system", "content": [{"type": "text", "text": RULES}]}
    for messages in ([SYSTEM, USER], [in_parts, USER, *LATER], [{"role": "developer", "content": RULES}, USER]):
        request = request_of(processor, rendered(processor, messages, TOOLS))
        assert unpinned(processor, request).lstrip().startswith(QUESTION)
        assert "French" not in unpinned(processor, request) and "compass" not in unpinned(processor, request)
        salts.add(request.cache_salt)
    assert len(salts) == 1  # so a later turn finds the state of an earlier one


def test_the_count_leaves_the_clients_own_settings_as_they_were(tmp_path):
    processor, params = front_end(tmp_path), SamplingParams(extra_args={"own": 1})
    salted = (rendered(processor, [SYSTEM, USER], prompt_extras={"cache_salt": salt}) for salt in ("ann", "bob"))
    ann, bob = (request_of(processor, prompt, params) for prompt in salted)
    assert ann.cache_salt != bob.cache_salt and instruction_tokens(ann) == instruction_tokens(bob) > 20
    assert ann.sampling_params.extra_args["own"] == 1 and params.extra_args == {"own": 1}
    # A prompt that just fits is not refused for the copy that is counted against.
    short = [SYSTEM, {"role": "user", "content": "a"}]
    limits = TokenizeParams(len(rendered(processor, short)["prompt_token_ids"]) + 1, add_special_tokens=False)
    assert instruction_tokens(request_of(processor, rendered(processor, short, limits=limits))) == instruction_tokens(
        ann
    )


def test_a_plain_prompt_a_streamed_input_and_an_engine_without_the_plugin_pin_nothing(tmp_path):
    ours, stock = front_end(tmp_path / "ours"), front_end(tmp_path / "stock", option="other")
    chat = request_of(ours, prompt := rendered(ours, [SYSTEM, USER]))
    (ids,) = ours.renderer.render_cmpl([{"prompt_token_ids": chat.prompt_token_ids}])
    # The count of a request is never taken from its arguments, which the prefix cache does not see.
    for request in (request_of(ours, ids, chat.sampling_params), request_of(ours, prompt, resumable=True)):
        assert instruction_tokens(request) == 0 and request.cache_salt != chat.cache_salt
    request = request_of(stock, rendered(stock, [SYSTEM, USER]))
    assert request.cache_salt is None and not request.sampling_params.extra_args


def test_a_prompt_from_the_harmony_library_is_pinned_up_to_the_users_turn(tmp_path):
    text = f"<|start|>developer<|message|>{RULES}<|end|><|start|>user<|message|>{QUESTION}<|end|><|start|>assistant"
    processor = front_end(tmp_path, text, "gpt_oss", "GptOssForCausalLM")
    (prompt,) = processor.renderer.render_cmpl([{"prompt": text}])
    assert unpinned(processor, request_of(processor, prompt)).startswith(QUESTION)
