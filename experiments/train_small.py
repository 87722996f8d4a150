"""Train a model like the papers' own: a small Llama with RoPE and a trained length of 256.

    python experiments/train_small.py TEXT FOLDER

FOLDER becomes an ordinary model folder. The last tenth of TEXT trains neither the tokenizer nor the model, and is
saved there as held_out.txt.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

TRAINED_LENGTH = 256
VOCABULARY = 512  # small, so that a megabyte of text is half a million tokens
BATCH = 8
DROPOUT = 0.1
END = "<|endoftext|>"


def train_tokenizer(text: str) -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END, pad_token=END)


def new_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=TRAINED_LENGTH,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    # The text is read many times over, and Llama has no residual dropout to stop it being learnt by heart.
    for layer in model.model.layers:
        for branch in (layer.self_attn.o_proj, layer.mlp):
            branch.register_forward_hook(lambda module, _, out: torch.dropout(out, DROPOUT, module.training))
    return model


@torch.no_grad()
def validation_loss(model: LlamaForCausalLM, ids: torch.Tensor) -> float:
    """Mean cross-entropy, in nats a token, over consecutive windows of the trained length."""
    model.eval()
    batches = ids.unfold(0, TRAINED_LENGTH, TRAINED_LENGTH).split(BATCH)
    total = sum(model(batch, labels=batch, use_cache=False).loss.item() * len(batch) for batch in batches)
    return total / sum(map(len, batches))


def train(model: LlamaForCausalLM, ids: torch.Tensor, held_out: torch.Tensor, steps: int, bfloat16: bool) -> None:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.2},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.98), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 25, steps)
    windows = ids.unfold(0, TRAINED_LENGTH, 1)
    for step in range(1, steps + 1):
        model.train()
        batch = windows[torch.randint(len(windows), (BATCH,))]
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 500 == 0:
            losses = f"training {loss.item():.3f}, validation {validation_loss(model, held_out):.3f}"
            print(f"step {step} of {steps}: {losses}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text of about a megabyte")
    parser.add_argument("folder", type=Path, help="where to save the model")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="autocast; faster only where the processor has it")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    started = time.perf_counter()
    try:
        text = options.text.read_text(encoding="utf-8")
        options.folder.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    cut = len(text) * 9 // 10
    tokenizer = train_tokenizer(text[:cut])
    ids, held_out = (torch.tensor(tokenizer(part).input_ids) for part in (text[:cut], text[cut:]))
    if min(len(ids), len(held_out)) < TRAINED_LENGTH:
        parser.error(f"{options.text} is too short: its last tenth must hold at least {TRAINED_LENGTH} tokens")

    torch.manual_seed(options.seed)
    model = new_model(tokenizer)
    print(f"{model.num_parameters():,} parameters, {len(ids):,} training tokens", file=sys.stderr)
    train(model, ids, held_out, options.steps, options.bfloat16)

    model.save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)
    (options.folder / "held_out.txt").write_text(text[cut:], encoding="utf-8")
    print(f"validation loss: {validation_loss(model, held_out):.4f} nats a token")
    print(f"wall time: {time.perf_counter() - started:.0f} s on {torch.get_num_threads()} thread(s)")


if __name__ == "__main__":
    main()
