import sys

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.kernels import _native
from support.running import Notes
from support.stock import stock_greedy

PROMPT = [5, 80, 113]


def _falls_back(folder, sentence):
    notes = Notes()
    with load(folder, backend="native", observer=notes) as model:
        ids = model.complete(PROMPT, max_new=3).finish().output_ids
    assert ids == stock_greedy(folder, PROMPT, 3)[0]
    assert sentence in notes.warned[0]
    assert notes.said("Back end").startswith("mlx")
    assert notes.said("Back end").endswith("(as a fallback).")


def test_missing_kernels_are_announced_and_mlx_takes_over(home, tiny_granite, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltafin.client.kernels.native_backend", None)
    _falls_back(tiny_granite, "native kernels are missing")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["matmul", "mix", "mix_residuals", "attend", "delta_rule"])
def test_a_kernel_with_reduced_precision_is_not_used(home, tiny_granite, monkeypatch, kernel):
    real = getattr(_native, kernel)

    def like_tf32(*args):
        real(*args)
        out = [each for each in args if isinstance(each, np.ndarray)][-1]
        out[...] = out.astype(np.float16)

    monkeypatch.setattr(_native, kernel, like_tf32)
    _falls_back(tiny_granite, "is off by")
