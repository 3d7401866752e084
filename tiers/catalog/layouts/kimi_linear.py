"""The tensor names of Kimi Linear, which K3's language model has too."""

from deltafin.tiers.catalog.layouts.layout import GLU, Config, Layout, count, decoder, either_naming

# The second is mlx-lm's name for the block.
_BLOCKS = ("block_sparse_moe", "mlp")
_MIXTURE = (
    "routed_expert_down_proj",
    *(f"shared_experts.{name}" for name in GLU),
    "routed_expert_up_proj",
)
_MATRICES = (
    # A layer has either the first line, which is KDA, or the next three, which are MLA.
    *(f"self_attn.{name}_proj" for name in ("qkv", "q", "k", "v", "f_a", "f_b", "b")),
    *("self_attn.q_a_proj", "self_attn.q_b_proj"),
    *(f"self_attn.indexer.{name}" for name in ("wq_b", "wk", "weights_proj")),  # Only in K3.1.
    "self_attn.kv_a_proj_with_mqa",
    *(f"self_attn.{name}_proj" for name in ("g", "g_a", "g_b", "o")),
    *(f"mlp.{name}" for name in GLU),
    *(f"{block}.{name}" for name in _MIXTURE for block in _BLOCKS),
)


def layout(config: Config, root: str = "", skipped: tuple[str, ...] = ()) -> Layout:
    dense = count(config, "first_k_dense_replace", default=0, least=0)
    every = count(config, "moe_layer_freq", default=1)
    return decoder(
        config,
        experts=count(config, "num_experts"),
        top_k=count(config, "num_experts_per_token", default=1),
        expert=either_naming(f"(?:{'|'.join(_BLOCKS)})"),
        matrices=_MATRICES,
        has_experts=lambda layer: layer >= dense and layer % every == 0,
        root=root,
        skipped=(*skipped, f"{root}model.mtp"),
    )
