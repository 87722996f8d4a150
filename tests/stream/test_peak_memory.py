import subprocess
import sys

import pytest

import tieredkv
from tests.models import logits_of, random_ids, tiny_model

SCRIPT = """
import re, torch, tieredkv
from tests.models import tiny_model
from tests.stream.vocabularies import PROSE, tokenizer_of

torch.set_num_threads(1)
tokenizer = tokenizer_of()
model = tiny_model(vocab_size=len(tokenizer), head_dim=128, num_key_value_heads=4, num_hidden_layers=1)
stream = tieredkv.Stream(model, tokenizer, "adaptive:budget=256")
for characters in (6_000, 60_000):
    stream.feed(PROSE[:characters])
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(stream.tokens, stream.cache.nbytes, peak)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child's peak starts from its parent's")
def test_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch):
    """The ordinary cache of this model would grow by 80 MB, over a tenth of the process."""
    logits_of(model := tiny_model(), random_ids(1), tieredkv.attach(model))  # compiling would raise the first peak
    monkeypatch.setenv("TIEREDKV_CACHE", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (few, small, early), (many, large, late) = (map(int, line.split()) for line in done.stdout.splitlines())
    assert few > 2000 and many > 20_000 and small == large
    assert late < 1.05 * early
