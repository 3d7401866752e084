"""DSpark in float64, position by position and head by head, with no cache and nothing absorbed."""

import json
from pathlib import Path

import numpy as np
import safetensors


def float64_tensors(folder: Path) -> dict[str, np.ndarray]:
    """The BF16 ones."""
    return {
        name: (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16)
        .view("<f4")
        .astype(float)
        .reshape(tensor["shape"])
        for shard in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(shard.read_bytes())
        if tensor["dtype"] == "BF16"
    }


def rotate(vector, position):
    out = np.empty(64)
    for i in range(32):
        t = min(1, max(0, (i - 15) / 11))
        angle = position * 50000 ** (-i / 32) * (1 - t + t / 32)
        a, b = vector[2 * i : 2 * i + 2]
        out[2 * i] = a * np.cos(angle) - b * np.sin(angle)
        out[2 * i + 1] = a * np.sin(angle) + b * np.cos(angle)
    return out


def dspark_draft(folder: Path, embedding, head, residuals, newest):
    """`residuals` has [n, hidden] for each tapped layer. Gives h, the draft and its confidences."""
    config, tensors = json.loads((folder / "config.json").read_text()), float64_tensors(folder)
    heads, plain, width = (
        config[key] for key in ("num_attention_heads", "qk_nope_head_dim", "kv_lora_rank")
    )

    def times(name, x):
        return tensors[f"{name}.weight"] @ x

    def normed(name, x):
        return tensors[f"{name}.weight"] * x / np.sqrt(np.mean(x * x) + 1e-5)

    def attention(name, context, rows):
        keys, values = [], []
        for position, x in enumerate([*context, *rows]):
            both = times(f"{name}.kv_a_proj_with_mqa", x)
            wide = times(f"{name}.kv_b_proj", normed(f"{name}.kv_a_layernorm", both[:width]))
            wide, r = wide.reshape(heads, -1), rotate(both[width:], position)
            keys.append([np.append(each[:plain], r) for each in wide])
            values.append(wide[:, plain:])
        keys, values = np.array(keys), np.array(values)
        scale = (plain + 64) ** -0.5 * (1 + 0.1 * np.log(32)) ** 2
        for position, x in enumerate(rows, len(context)):
            q = normed(f"{name}.q_a_layernorm", times(f"{name}.q_a_proj", x))
            outputs = []
            for index, own in enumerate(times(f"{name}.q_b_proj", q).reshape(heads, -1)):
                query = np.append(own[:plain], rotate(own[plain:], position))
                weights = np.exp(scale * keys[:, index] @ query)
                outputs.append(weights / weights.sum() @ values[:, index])
            yield times(f"{name}.o_proj", np.concatenate(outputs))

    joined = np.concatenate(residuals, axis=1).astype(float)
    context = [normed("context_norm", times("context_proj", row)) for row in joined]
    rows = embedding[[newest] + [config["mask_token_id"]] * 6]
    for number in range(config["num_hidden_layers"]):
        layer = f"layers.{number}"
        inputs = [normed(f"{layer}.input_layernorm", row) for row in rows]
        rows = rows + np.array([*attention(f"{layer}.self_attn", context, inputs)])
        for row in rows:
            x = normed(f"{layer}.post_attention_layernorm", row)
            gate, up = times(f"{layer}.mlp.gate_proj", x), times(f"{layer}.mlp.up_proj", x)
            row += times(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)

    hidden, draft, confidences = np.array([normed("final_norm", row) for row in rows]), [], []
    for h in hidden:
        previous = tensors["markov_head.markov_w1.weight"][draft[-1] if draft else newest]
        draft.append(int(np.argmax(head @ h + times("markov_head.markov_w2", previous))))
        logit = times("confidence_head.proj", np.append(h, previous))
        confidences.append((logit + tensors["confidence_head.proj.bias"])[0])
    return hidden, draft, np.array(confidences)
