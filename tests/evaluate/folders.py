"""A tiny model and a text, saved where a command can find them."""

from tests.stream.vocabularies import PROSE, model_for, tokenizer_of

TRAINED = 512


def save_model_and_text(folder):
    tokenizer = tokenizer_of()
    model_for(tokenizer, max_position_embeddings=TRAINED).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(PROSE, encoding="utf-8")
    return str(folder / "model"), str(folder / "text.txt")
