"""Makes a tiny Granite, runs it through a daemon of its own, and compares with stock mlx-lm."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import tokenizers
from mlx.utils import tree_flatten
from mlx_lm.models import granitemoe

from deltafin.client.diagnostics.finding import Finding, Warnings
from deltafin.client.model import load_with
from deltafin.daemon.settings import Settings
from deltafin.tiers.home import Home
from deltafin.tiers.sizes import KIB

PROMPT = list(range(3, 90, 7))
TOKENS = 24
MEMORY = 384 * KIB  # Less than the experts take, so that slots are used again.
_MULTIPLIERS = ("logits_scaling", "embedding_multiplier", "residual_multiplier")
CONFIG = dict.fromkeys(_MULTIPLIERS, 1.0) | {
    "model_type": "granitemoe",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "attention_bias": False,
    "attention_multiplier": 0.2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def write_model(folder: Path) -> Any:
    """Saves mlx-lm's own model with seeded BF16 weights, and returns it in float32."""
    stock = granitemoe.Model(granitemoe.ModelArgs.from_dict(CONFIG))
    random, weights = np.random.RandomState(0), {}  # Its numbers never change with NumPy's release.
    for name, initial in sorted(dict(tree_flatten(stock.parameters())).items()):
        values = random.standard_normal(initial.shape) / initial.shape[-1] ** 0.5
        weights[name] = mx.array(values + (initial.ndim == 1), mx.float32).astype(mx.bfloat16)
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    letters = {chr(32 + token): token for token in range(stock.args.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    stock.load_weights([(name, value.astype(mx.float32)) for name, value in weights.items()])
    return stock


def stock_logits(stock: Any, answer: list[int]) -> Any:
    """Those before each of the answer's tokens, from one pass."""
    return np.array(stock(mx.array([PROMPT + answer[:-1]])))[0, len(PROMPT) - 1 :]


def check_model(settings: Settings, scratch: Path) -> Iterator[Finding]:
    cpu, folder, warnings = mx.Device(mx.cpu), scratch / "model", Warnings()
    with mx.stream(cpu):
        stock = write_model(folder)
    home = Home(scratch / "home")
    own = Settings(home, str(folder), MEMORY, settings.backend, draft="off", saved_state=0)
    with load_with(own, warnings) as model:
        answer = model.complete(PROMPT, max_new=TOKENS).finish().output_ids
        backend = model.description["back end"]
    mx.disable_compile()  # On the CPU it needs a C++ compiler.
    with mx.stream(cpu):
        expected = stock_logits(stock, answer).argmax(-1).tolist()
    if len(answer) == TOKENS and answer == expected:
        yield Finding("ok", f"A tiny model gave stock mlx-lm's {TOKENS} tokens ({backend}).")
    else:
        yield Finding(
            "failed",
            f"A tiny model gave {answer}, where stock mlx-lm picks {expected} ({backend}).",
            "Do not trust this back end: set DELTAFIN_BACKEND to another, and please report it.",
        )
    yield from warnings.findings
