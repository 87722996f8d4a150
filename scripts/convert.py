"""Converts a transformers model to a GGUF file, with llama.cpp's own converter and quantiser.

.venv/bin/python scripts/convert.py HuggingFaceTB/SmolLM2-135M-Instruct 135M-Q8_0.gguf --quant Q8_0
"""

import argparse
import logging
import sys
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import patch

LLAMA_CPP = Path(__file__).resolve().parents[1] / ".llama/source/vendor/llama.cpp"  # `make setup` unpacks it
UNQUANTISED = ("F32", "F16", "BF16")


@cache
def vendored(module: str) -> ModuleType:
    """llama.cpp's `conversion` or `gguf`. Its folder is left off the path, as it has a `tests` and a `scripts` too."""
    if not (LLAMA_CPP / "conversion").is_dir():
        raise FileNotFoundError(f"llama.cpp's converter is not in {LLAMA_CPP}: run `make setup`")
    with patch.object(sys, "path", [str(LLAMA_CPP / "gguf-py"), str(LLAMA_CPP), *sys.path]):
        return import_module(module)


def convert(folder: Path, out: Path, dtype: str = "F16", pre_tokenizer: str | None = None, **options: object) -> None:
    """`pre_tokenizer` is llama.cpp's name for how a BPE tokenizer splits text, where the converter cannot tell."""
    import torch

    conversion, types = vendored("conversion"), vendored("gguf").LlamaFileType
    settings = conversion.ModelBase.load_hparams(folder, False)
    family = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    with torch.inference_mode(), ExitStack() as stack:
        if pre_tokenizer:
            stack.enter_context(patch.object(conversion.TextModel, "get_vocab_base_pre", return_value=pre_tokenizer))
        family(folder, types["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"], out, **options).write()


def quantisations() -> dict[str, int]:
    import llama_cpp

    prefix = "LLAMA_FTYPE_MOSTLY_"
    return {name.removeprefix(prefix): kind for name, kind in vars(llama_cpp).items() if name.startswith(prefix)}


def quantise(source: Path, out: Path, quant: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = quantisations()[quant]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), options):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {quant}")


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("out", type=Path)
    parser.add_argument("--quant", type=str.upper, default="F16", help="F32, F16 (the default), Q8_0, Q4_K_M...")
    given = parser.parse_args()
    if given.quant not in UNQUANTISED and given.quant not in quantisations():
        parser.error(f"unknown quantisation {given.quant}: choose from F32, {', '.join(quantisations())}")

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    folder = folder_of(given.model)
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=given.out.parent) as scratch:  # a run that is cut short leaves no file to be trusted
        made = Path(scratch, "converted.gguf")
        dtype = given.quant if given.quant in UNQUANTISED else "F16"
        convert(folder, made, dtype, model_name=Path(given.model).resolve().name)
        if given.quant != dtype:
            quantise(made, made := Path(scratch, "quantised.gguf"), given.quant)
        made.replace(given.out)


if __name__ == "__main__":
    main()
