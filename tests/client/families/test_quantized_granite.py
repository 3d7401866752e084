"""The real Granite as `mlx_lm.convert -q` writes it, and in block FP8."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from deltafin.client import load
from support.converting import Fp8, convert
from support.internals import engine_of
from support.running import slots, trace
from support.stock import stock_greedy

pytestmark = [pytest.mark.granite, pytest.mark.timeout(900)]

STEPS = 3  # Stock mlx-lm takes seconds for each token on a CPU.


@pytest.fixture
def converted(granite_files, tmp_path):
    folder = tmp_path / "granite-4bit"
    paths = ["--hf-path", granite_files, "--mlx-path", folder]
    subprocess.run([sys.executable, "-m", "mlx_lm", "convert", "-q", *paths], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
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


@pytest.mark.stress
def test_in_block_fp8_it_answers_as_it_does_in_bf16(home, granite_files, tmp_path):
    folder, found = convert(granite_files, tmp_path / "granite-fp8", Fp8()), []
    try:
        for each in (granite_files, folder):
            with load(each, backend="native", memory="1.5GB") as model:
                prompt = engine_of(model).tokenizer.encode("The capital of France is")
                question = {"role": "user", "content": "What is the capital of France?"}
                found.append((trace(model, prompt, 1), model.chat([question], max_new=8).finish()))
        with load(folder, backend="mlx", memory=slots(folder, 40)) as model:
            mlx = trace(model, prompt, 1)
    finally:
        shutil.rmtree(folder)
    (original, expected), (native, answer) = found
    assert "Paris" in answer.text and answer.output_ids == expected.output_ids
    assert native.ids == original.ids
    assert 0.99 < np.corrcoef(native.logits[0], original.logits[0])[0, 1] < 1
    np.testing.assert_allclose(mlx.logits, native.logits, rtol=0, atol=1e-3)
