import pytest
import torch
import torch.nn.functional as F

from tieredkv.kernels.cpu import pool
from tieredkv.kernels.cpu.linear import linear


def random(dtype, *sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(dtype) for size in sizes]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_is_the_rounded_product_and_each_token_is_as_if_alone(dtype, threads, monkeypatch):
    monkeypatch.setattr("tieredkv.kernels.cpu.linear.F", None)
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for tokens, outputs in [(1, 4), (2, 20), (3, 8), (4, 36), (5, 12), (7, 20), (10, 28)]:
            inputs, weight, bias = random(dtype, (tokens, 1, 96), (outputs, 48), (outputs,))
            inputs, bias = inputs[..., ::2], bias if tokens % 2 else None
            exact = F.linear(inputs.double(), weight.double(), None if bias is None else bias.double())
            got = linear(inputs, weight, bias)
            torch.testing.assert_close(got, exact.to(dtype))
            assert torch.equal(got, torch.cat([linear(token, weight, bias) for token in inputs.split(1)]))
    finally:
        torch.set_num_threads(usual)


def test_what_it_cannot_take_is_left_to_torch(monkeypatch):
    monkeypatch.delattr(pool, "run")
    inputs, weight, bias = random(torch.float32, (2, 32), (32, 32), (64,))
    for arguments in [
        (inputs, weight.T, None),
        (inputs, weight[:5], None),
        (inputs[:, :7], weight[:, :7].contiguous(), None),
        (inputs, weight, bias[::2]),
        (inputs, weight, bias[:1]),
        (inputs.double(), weight.double(), None),
    ]:
        assert torch.equal(linear(*arguments), F.linear(*arguments))
    for arguments in [(inputs[:, :16], weight, None), (inputs.half(), weight, None)]:
        with pytest.raises(RuntimeError):
            linear(*arguments)
