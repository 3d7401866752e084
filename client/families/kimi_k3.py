"""Kimi K3: Kimi Linear with latent experts, attention over residuals and a bounded activation."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import kimi_k3

from deltafin.client.blocks.runtime import Runtime
from deltafin.client.families import kimi
from deltafin.client.families.configs import check_top_k, require
from deltafin.client.families.family import Family, Network
from deltafin.client.kernels.backend import Activation
from deltafin.client.text.formats.k3 import K3Chat


def _stock(config: dict[str, Any]) -> Any:
    args = kimi_k3.ModelArgs.from_dict(config)
    require(vars(args.text_config), mla_use_nope=True)
    check_top_k(args.text_config.num_experts_per_token, args.text_config.num_experts)
    return kimi_k3.Model(args)


def _build(model: Any, resident: dict[str, mx.array], runtime: Runtime) -> Network:
    args = model.args.text_config
    situ = Activation(args.activation_situ_beta or 1.0, args.activation_situ_linear_beta or 0.0)
    return kimi.build(model, resident, runtime, situ)


FAMILY = Family(_stock, kimi.footprint, kimi.fit, _build, K3Chat)
