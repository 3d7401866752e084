"""The real Granite as `mlx_lm.convert -q` writes it, against stock mlx-lm in float32."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from deltafin.client import load
from support.internals import engine_of
from support.running import slots, trace
from support.stock import stock_greedy

pytestmark = [pytest.mark.granite, pytest.mark.slow, pytest.mark.timeout(900)]

STEPS = 3  # Stock mlx-lm takes seconds for each token on a CPU.


@pytest.fixture
def converted(granite_files, tmp_path):
    folder = tmp_path / "granite-4bit"
    paths = ["--hf-path", granite_files, "--mlx-path", folder]
    subprocess.run([sys.executable, "-m", "mlx_lm", "convert", "-q", *paths], check=True)
    yield folder
    shutil.rmtree(folder)


def test_it_gives_stock_mlx_lms_ids_and_logits_and_answers_a_chat(home, converted):
    with load(converted, backend="native", memory="1.5GB") as model:
        prompt = engine_of(model).tokenizer.encode("The capital of France is")
        native = trace(model, prompt, STEPS)
        question = {"role": "user", "content": "What is the capital of France?"}
        assert "Paris" in model.chat([question], max_new=16).finish().text
    with load(converted, backend="mlx", memory=slots(converted, 40)) as model:
        mlx = trace(model, prompt, 1)
    ids, logits = stock_greedy(converted, prompt, STEPS)
    assert native.ids == ids
    np.testing.assert_allclose(native.logits, logits, rtol=0, atol=1e-3)
    np.testing.assert_allclose(mlx.logits, logits[:1], rtol=0, atol=1e-3)
