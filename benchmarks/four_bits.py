"""llama.cpp's own cache with q4_0 keys and values, which holds 3.6 times as many tokens in the same bytes."""

from types import SimpleNamespace

import numpy as np
from contenders import Llama, Settings

from tieredkv.evaluate.subject import Subject

BITS = 4.5  # a number, with its share of the block's scale
KEPT = 64  # tokens at the start of the prompt
PIECE = 32  # tokens between two trims


class FourBits(Subject):
    """Holds the start of the prompt and the latest tokens, in the bytes of `budget` tokens at 16 bits.

    It gets the benefit of the doubt: the latest piece, or a question and its answer, are held on top of those bytes.
    """

    def __init__(self, path, runtime, budget):
        self.peer = Llama(SimpleNamespace(model=path, threads=runtime.stepper.threads), [])
        self.trained_length, self.tokens = runtime.trained_length, int(budget * 16 / BITS)
        self.name = f"llama.cpp q4_0:{budget}"
        if self.tokens <= KEPT:
            raise SystemExit(f"{self.name} holds {self.tokens} tokens, and needs more than {KEPT}")
        shapes = runtime.new_cache("exact").architecture.shapes
        self.token_bytes = int(sum(2 * shape.heads * shape.width for shape in shapes) * BITS / 8)

    def new_cache(self, spec, room):
        return self.peer.open(Settings("q4_0", "q4_0"), 0, room)

    def nbytes(self, session):
        return min(session.length, self.tokens) * self.token_bytes

    def prefill(self, session, ids):
        """A prompt that is too long loses its middle before it is read."""
        excess = max(0, len(ids) - self.tokens)
        session.read(ids[:KEPT] + ids[KEPT + excess :])

    def read(self, session, batch, last_only):
        """The oldest tokens are dropped with no shift of the others, which would round their keys again."""
        (ids,), logits = batch, []
        for start in range(0, len(ids), PIECE):
            piece = ids[start : start + PIECE]
            logits.append(session.predict(piece, range(len(piece))).copy())
            session.drop(KEPT, KEPT + max(0, session.length - self.tokens))
        return np.concatenate(logits)[None, -1 if last_only else 0 :]

    def branch(self, session, rows, scored):
        length, logits = session.length, []
        for row, count in zip(rows, scored, strict=True):
            logits.append(session.predict(row, range(len(row) - count, len(row))).copy())
            session.crop(length)
        return np.concatenate(logits)
