"""Quicker 16-bit models on a CPU, for measures of quality. It needs torch alone, so that the peers can use it too."""

from functools import partial

import torch


def widen_products(model: torch.nn.Module) -> None:
    """Multiply in float32 and round the result, as a 16-bit product does. Many processors emulate those slowly."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.is_cpu and module.weight.element_size() == 2:
            bias = None if module.bias is None else module.bias.detach().float()
            module.forward = partial(_linear, module.weight.detach().float(), bias)


class WideProducts(torch.overrides.TorchFunctionMode):
    """The same for `matmul` and `einsum`, while it is entered."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function not in (torch.matmul, torch.einsum)
            or not torch.is_tensor(args[-1])
            or args[-1].element_size() != 2
        ):
            return function(*args, **kwargs or {})
        return function(*(each.float() if torch.is_tensor(each) else each for each in args)).to(args[-1].dtype)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(inputs.float(), weight, bias).to(inputs.dtype)
