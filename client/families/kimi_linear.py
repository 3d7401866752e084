"""Kimi Linear. Its frame is mlx-lm's K3 with K3's additions left out, so the two share blocks."""

from functools import partial
from typing import Any

from mlx_lm.models import kimi_k3, kimi_linear

from deltafin.client.families import kimi
from deltafin.client.families.configs import (
    UNSTATED_CONTEXT,
    check_top_k,
    require,
    with_rotary_keys,
)
from deltafin.client.families.family import Family
from deltafin.client.kernels.backend import Activation
from deltafin.client.text.formats.kimi_linear import KimiLinearChat


def _stock(config: dict[str, Any]) -> Any:
    require(config, hidden_act="silu", q_lora_rank=None, mla_use_nope=True)
    own = kimi_linear.ModelArgs.from_dict(with_rotary_keys(config))
    check_top_k(own.num_experts_per_token, own.num_experts)
    # What mlx-lm's own Kimi Linear takes where a key is absent or null.
    taken = {
        "max_position_embeddings": own.model_max_length or UNSTATED_CONTEXT,
        "mla_use_nope": True,
        "qk_nope_head_dim": own.qk_nope_head_dim or own.head_dim,
        "v_head_dim": own.v_head_dim or own.head_dim,
    }
    args = kimi_k3.TextArgs.from_dict(vars(own) | taken)
    return kimi_k3.LanguageModel(args)


_build = partial(kimi.build, activation=Activation())
FAMILY = Family(_stock, kimi.footprint, kimi.fit, _build, KimiLinearChat)
