"""A pool shares out matrices whose scales serve blocks or groups."""

import json

import numpy as np
import pytest

from deltafin.client import load
from support.checkpoints import make_family
from support.converting import Fp8, Int4, convert
from support.pools import TRACER
from support.running import trace

PROMPT = [5, 6, 507]


@pytest.mark.slow
def test_fp8_and_int4_have_one_hosts_logits(hosts, tmp_path):
    original, pool = make_family(tmp_path / "original", "qwen3_moe"), hosts(2)
    formats = {"fp8": Fp8((16, 32)), "int4": Int4()}
    folders = [convert(original, tmp_path / name, each, ".*") for name, each in formats.items()]
    runs = [{"load": {"model": str(each)}, "prompts": [(PROMPT, 3)]} for each in folders]
    (pool.root / "runs.json").write_text(json.dumps(runs))
    out, err = pool.run_directly(*TRACER, pool.root)
    assert not err and all(all(result["bytes"]) for result in json.loads(out))
    for folder, logits in zip(folders, np.load(pool.root / "logits.npz").values(), strict=True):
        with load(folder) as model:
            np.testing.assert_array_equal(logits, trace(model, PROMPT, 3).logits)
