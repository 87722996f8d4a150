import pytest
import torch
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import tieredkv
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.runtimes.transformers import linear


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.dtypes.append(args[0].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_emulated_products_are_widened_in_a_long_pass_of_ours_alone(dtype, monkeypatch):
    model, ids = tiny_model("gpt_neox", dtype), random_ids(60)

    def read(emulated, spec="exact", pieces=None):
        monkeypatch.setattr(linear, "is_emulated", lambda dtype: emulated)
        cache = spec and tieredkv.attach(model, spec)
        with Products() as seen:
            return logits_of(model, ids, cache, pieces), seen.dtypes.count(torch.float32)

    (wide, widened), (narrow, none) = read(True), read(False)
    assert (widened, none, read(True, None)[1], read(True, pieces=30)[1]) == (2 * 4, 0, 0, 0)
    assert divergence(narrow, wide) < 1e-4


def test_a_layer_that_is_replaced_or_pruned_keeps_its_meaning(monkeypatch):
    monkeypatch.setattr(linear, "is_emulated", lambda dtype: True)
    model, ids = tiny_model(), random_ids(40)
    layer = model.model.layers[0].mlp.down_proj
    layer.forward = own = layer.forward
    cache = tieredkv.attach(model, "exact")
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    torch.testing.assert_close(logits_of(model, ids, cache), logits_of(model, ids), atol=2e-4, rtol=0)
    tieredkv.detach(model)
    assert [vars(each)["forward"] for each in model.modules() if "forward" in vars(each)] == [own]
