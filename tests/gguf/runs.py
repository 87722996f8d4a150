"""Running ids through a GGUF runtime."""

import torch

from tests.gguf.files import VOCABULARY


def random_ids(count, seed=0):
    return torch.randint(8, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_of(runtime, cache, ids, pieces):
    steps = [piece.tolist() for piece in torch.tensor(ids).split(pieces)]
    return torch.cat([torch.from_numpy(runtime.predict([(cache, piece)], range(len(piece)))) for piece in steps])


def step(runtime, rows):
    return torch.from_numpy(runtime.step(rows))


def divergence(expected, got):
    expected, got = expected.log_softmax(-1), got.log_softmax(-1)
    return float((expected.exp() * (expected - got)).sum(-1).mean().detach())
