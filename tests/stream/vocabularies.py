"""Small tokenizers of each family, and tiny models to go with them."""

import re
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from string import printable

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.models import tiny_model
from tieredkv.memory.cache import Cache

PROSE = "\n".join(topics[name] for name in sorted(topics))[:60_000]
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SMALL = ["bytes", "bytes-prefixed", "bytes-split", "marker-first", "marker-always"]
REAL = ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]

_CONTROL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]")  # what real tokenizers have special tokens for
_CORPUS = [*PROSE.splitlines(keepends=True), *["=" * 40, "a" * 40, "日本語の本日本語" * 4, "1234567890"] * 40]
_LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def _byte_level(kind):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "bytes-prefixed")
    if kind == "bytes-split":
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_LLAMA_3), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.add_tokens([AddedToken("<tool_call-of_some-kind>")])
    return backend


def _with_marker(kind):
    """As converted from SentencePiece: a BOS, a marker before the first word, and bytes for unknown characters."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=SPECIALS + fallback, show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)

    backend = Tokenizer(trained.model)
    backend.model.byte_fallback = True
    backend.add_special_tokens(SPECIALS)
    if kind == "marker-first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


@cache
def tokenizer_of(kind="bytes", template=None):
    if kind in REAL:
        return AutoTokenizer.from_pretrained(kind)
    marked = kind.startswith("marker")
    return PreTrainedTokenizerFast(
        tokenizer_object=_with_marker(kind) if marked else _byte_level(kind),
        bos_token="<s>" if marked else None,
        eos_token="</s>",
        chat_template=template,
        extra_special_tokens=sorted(set(_CONTROL.findall(template))) if kind == "bytes-controlled" else [],
    )


def template_of(model):
    """A real model's, as llama.cpp's source has it."""
    return (Path(__file__).parents[2] / f".llama/source/vendor/llama.cpp/models/templates/{model}.jinja").read_text()


def model_for(tokenizer, **overrides):
    return tiny_model(vocab_size=len(tokenizer), **overrides)


def save_model(folder, template=None, **overrides):
    tokenizer = tokenizer_of("bytes", template)
    tokenizer.save_pretrained(folder)
    model_for(tokenizer, **overrides).save_pretrained(folder)
    return folder


def whole(tokenizer, text, **options):
    """The tokens of `text` in one call, with the names of special tokens as plain text."""
    return tokenizer(text, split_special_tokens=True, **options).input_ids


def record(model):
    """A list that gathers every token that goes through `model` from now on, and is not taken back."""
    seen = []

    def take_back(row, columns):
        del seen[len(seen) - columns :], row.take_back
        row.take_back(columns)

    def watch_drafts(_, __, options):
        rows = (row for each in options.values() if isinstance(each, Cache) for row in each.memory.rows)
        for row in filter(lambda row: row.mark, rows):
            row.take_back = partial(take_back, row)

    model.register_forward_pre_hook(watch_drafts, with_kwargs=True)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0][0].tolist()))
    return seen


def script(model, tokens):
    """Makes `model` predict `tokens[0]` for as long as there is one; each is taken off when the model reads it."""
    due, read = [], []

    def take(_, inputs):
        read[:] = inputs[0][0].tolist()
        if due and tokens and inputs[0][0, 0] == tokens[0]:
            del tokens[0]

    def predict(_, __, logits):
        draft = read[len(read) + 1 - logits.shape[1] :] if tokens else []
        for at, drafted in enumerate([*draft, None]):
            if tokens:
                logits[:, at:, tokens[0]] = 1e4 * (at + 1)
            if tokens[:1] != [drafted] or len(tokens) == 1:
                break
            del tokens[0]
        due[:] = tokens[:1]

    model.get_input_embeddings().register_forward_pre_hook(take)
    model.get_output_embeddings().register_forward_hook(predict)


def letters():
    """A token for each printable ASCII character. Nothing is trained, so every version of tokenizers gives the same."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([*SPECIALS, *printable])}, []))
    backend.add_special_tokens(SPECIALS)
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
