"""`deltafin perplexity`."""

import codecs
import math

import pytest

from deltafin.client import load
from support.running import run, run_json

TEXT = "One line, é.\nAnd another, 世界.\n" * 3


@pytest.mark.slow
def test_every_token_but_the_first_is_scored_once_however_the_file_was_saved(
    home, tiny_granite, tmp_path
):
    file = tmp_path / "a text.txt"
    file.write_bytes(codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"))
    found = run_json("deltafin", "perplexity", file, "--model", tiny_granite, "--window", 6)
    with load(tiny_granite) as model:
        ids = model.score(TEXT).finish().prompt_ids
        replies = [model.score(ids[start : start + 6]) for start in range(0, len(ids), 5)]
        scores = [each.logprob for reply in replies for each in reply.finish().prompt_logprobs[1:]]
    assert found["tokens"] == len(scores) == len(ids) - 1 > 8 * 5
    assert found["perplexity"] == pytest.approx(math.exp(-sum(scores) / len(scores)))
    assert found["bits_per_byte"] == pytest.approx(-sum(scores) / math.log(2) / len(TEXT.encode()))


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "is empty"), (b"caf\xe9", "UTF-8"), (None, "No")]
)
def test_a_file_that_is_no_text_is_refused_before_the_model_is_looked_for(
    home, tmp_path, data, cause
):
    if data is not None:
        (tmp_path / "file").write_bytes(data)
    result = run("deltafin", "perplexity", tmp_path / "file", "--model", "/nowhere")
    assert result.returncode == 1 and cause in result.stderr
