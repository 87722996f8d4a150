"""What an Ollama model's Modelfile adds to its GGUF file, and the sampling options of either."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tieredkv.errors import UnsupportedError

# What each program uses where a model states nothing.
_LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_OLLAMA = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
# Ollama's name for each option that a header can state under general.sampling.
_IN_HEADER = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_IN_HEADER |= {"penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}
_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)  # of a Go template


@dataclass(frozen=True)
class Parameters:
    """Those that change an answer. The rest, such as num_ctx and num_gpu, are about Ollama's own engine."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    num_predict: int | None = None
    stop: list[str] | None = None


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True)
class Modelfile:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    parameters: Parameters = Parameters()
    template: str = ""  # in Go's language
    renderer: str = ""  # the name of code in Ollama that takes the template's place
    replaces_template: bool = False  # of the model that it was created from

    @property
    def messages(self) -> list[dict[str, str]]:
        """What every chat opens with. System messages are joined, since many templates take only one."""
        system = [self.system, *(turn.content for turn in self.turns if turn.role == "system")]
        messages = [{"role": turn.role, "content": turn.content} for turn in self.turns if turn.role != "system"]
        if any(system):
            messages.insert(0, {"role": "system", "content": "\n\n".join(filter(None, system))})
        return messages

    @property
    def is_for_chat(self) -> bool:
        return self._frames_chats or bool(self.renderer)

    @property
    def _frames_chats(self) -> bool:
        is_for_code = ".Suffix" in self.template and not re.search(r"\.(Messages|System)\b", self.template)
        return bool(_ACTION.sub(" ", self.template).strip()) and not is_for_code

    def require_template(self, name: str, path: str, jinja: str, named_tokens: list[str]) -> None:
        """Go templates are not run, so the file's `jinja` template must be able to stand in for this one."""
        text = _ACTION.sub(" ", self.template)
        if not jinja and self.is_for_chat:
            raise UnsupportedError(
                f"the Ollama model {name} has only Ollama's own chat template, which cannot be run here: use its GGUF "
                f"from the hub, as in --model owner/repository-GGUF, or --model {path} to continue plain text"
            )
        is_custom = self.replaces_template
        if not re.search(r"\.(Messages|Tools)\b", self.template):
            # It writes the same text around every turn, so a word that the file's template lacks is a change.
            known = set(re.findall(r"\w+", " ".join([jinja.replace("\\n", " "), *named_tokens])))
            is_custom |= not known.union(["system", "user", "assistant"]).issuperset(re.findall(r"\w+", text))
        if jinja and self._frames_chats and is_custom:
            raise UnsupportedError(
                f"the Ollama model {name} has a TEMPLATE of its own, which cannot be run here: create it again "
                f"without one and with its instructions in SYSTEM, or use the file's template with --model {path}"
            )


def sampling_defaults(values: Mapping[str, Any], modelfile: Modelfile | None) -> dict[str, Any]:
    """By transformers' names. The Modelfile comes first, then the file's header, then Ollama's or llama.cpp's own."""
    stated: dict[str, Any] = {}
    for key, name in _IN_HEADER.items():
        if isinstance(value := values.get(f"general.sampling.{key}"), int | float):
            stated[name] = value
    if modelfile:
        given = {name: value for name, value in vars(modelfile.parameters).items() if value is not None}
        stated = _OLLAMA | stated | given
    elif stated.keys() & _LLAMA_CPP.keys():
        stated = _LLAMA_CPP | stated

    # These programs take a number that is out of range to turn an option off. transformers refuses it.
    options: dict[str, Any] = {}
    if "temperature" in stated:
        options = {"temperature": stated["temperature"]} if stated["temperature"] > 0 else {"do_sample": False}
        options["top_k"] = max(0, int(stated["top_k"]))
        options |= {name: min(max(0.0, stated[name]), 1.0) for name in ("top_p", "min_p")}
    if 0 < stated.get("typical_p", 1) < 1:
        options["typical_p"] = stated["typical_p"]
    if stated.get("repeat_last_n") != 0:
        if stated.get("repeat_penalty", 0) > 0:
            options["repetition_penalty"] = stated["repeat_penalty"]
        options |= {name: stated[name] for name in ("presence_penalty", "frequency_penalty") if name in stated}
    if stated.get("seed", -1) >= 0:
        options["seed"] = stated["seed"]
    if stated.get("num_predict", 0) > 0:
        options["max_new_tokens"] = stated["num_predict"]
    if stops := [text for text in stated.get("stop", []) if text]:
        options["stop_strings"] = stops
    return options
