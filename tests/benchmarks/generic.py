"""The generic family: Granite beside the tuned one and in block FP8, and a sparse DeepSeek-V3."""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measuring import GOLDEN, alternating, fresh_home, run_deltafin, spread, timed
from deltafin.client import load
from deltafin.tiers.sizes import format_size
from support.chat_files import write_chat_files
from support.converting import Fp8, convert
from support.internals import engine_of, forward
from support.real_granite import find_granite
from support.running import run
from support.shards import write_json

TOKENS, ROUNDS = 24, 6
MOST_MEMORY = 6e9
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163_840,
    "quantization_config": Fp8().config,
}


def _cases():
    return json.loads(GOLDEN.read_text())["cases"]


def _loaded(folder, family):
    with mock.patch.dict("os.environ", DELTAFIN_FAMILY=family):
        return load(folder)


def _rates(model, prompt):
    """Tokens a second of the prompt, of decoding, and of decoding by the client's CPU time."""
    engine = engine_of(model)
    cache = engine.network.make_cache()
    prompt_s, logits = timed(lambda: forward(engine, prompt, cache))
    started, used = time.perf_counter(), time.process_time()
    for _ in range(TOKENS):
        logits = forward(engine, [int(logits.argmax())], cache)
    seconds, cpu_s = time.perf_counter() - started, time.process_time() - used
    return len(prompt) / prompt_s, TOKENS / seconds, TOKENS / cpu_s


def granite():
    folder, cases, rates = find_granite(download=False), _cases(), defaultdict(list)
    with fresh_home(), _loaded(folder, "auto") as tuned, _loaded(folder, "generic") as generic:
        for case in cases:
            reply = generic.complete(case["prompt_ids"], max_new=case["max_new"]).finish()
            if reply.output_ids != case["output_ids"]:
                raise SystemExit(f"The generic family gave other ids for {case['name']}.")
        print(f"The generic family gives the reference ids of all {len(cases)} cases")
        prompt = max((case["prompt_ids"] for case in cases), key=len)[:64]
        models = {"tuned": tuned, "generic": generic}
        _rates(tuned, prompt)
        for name in alternating(models, ROUNDS):
            rates[name].append(_rates(models[name], prompt))
    for column, what in enumerate((f"A prompt of {len(prompt)}", "Decoding", "By CPU time")):
        own = {name: [each[column] for each in rates[name]] for name in rates}
        ratio = statistics.median(np.divide(own["generic"], own["tuned"]))
        told = ", ".join(f"{name} {spread(values, 1)}" for name, values in own.items())
        print(f"{what}, tokens a second: {told}; generic at {ratio:.2f} of tuned", flush=True)


def fp8():
    with tempfile.TemporaryDirectory() as temporary, fresh_home():
        folder, cases = convert(find_granite(False), Path(temporary, "fp8"), Fp8()), _cases()[:3]
        with _loaded(folder, "auto") as tuned, _loaded(folder, "generic") as generic:
            for case in cases:
                first, reply = (
                    model.complete(case["prompt_ids"], max_new=TOKENS).finish()
                    for model in (tuned, generic)
                )
                if reply.output_ids != first.output_ids:
                    raise SystemExit(f"In FP8, the two families differ on {case['name']}.")
                is_same = reply.output_ids == case["output_ids"][:TOKENS]
                print(f"{case['name']}, {'as' if is_same else 'not as'} in BF16: {reply.text!r}")
            rates = [_rates(generic, cases[0]["prompt_ids"])[1] for _ in range(3)]
        print(f"In block FP8, the generic family decodes {spread(rates, 1)} tokens a second")


def _deepseek_layer(number):
    """Each tensor's name, type and shape, as DeepSeek publishes them."""
    hidden, attention = DEEPSEEK_V3["hidden_size"], "self_attn."
    matrices = {
        f"{attention}q_a_proj": (1536, hidden),
        f"{attention}q_b_proj": (128 * 192, 1536),
        f"{attention}kv_a_proj_with_mqa": (576, hidden),
        f"{attention}kv_b_proj": (128 * 256, 512),
        f"{attention}o_proj": (hidden, 128 * 128),
    }
    norms = {"input": hidden, "post_attention": hidden, f"{attention}q_a": 1536}
    for name, width in (norms | {f"{attention}kv_a": 512}).items():
        yield f"{name}_layernorm.weight", "BF16", (width,)
    blocks, inner = ["mlp"], DEEPSEEK_V3["intermediate_size"]
    if number >= DEEPSEEK_V3["first_k_dense_replace"]:
        blocks, inner = ["mlp.shared_experts", *(f"mlp.experts.{n}" for n in range(256))], 2048
        yield "mlp.gate.weight", "BF16", (256, hidden)
        yield "mlp.gate.e_score_correction_bias", "F32", (256,)
    for block in blocks:
        matrices |= {f"{block}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        matrices[f"{block}.down_proj"] = hidden, inner
    for name, shape in matrices.items():
        yield f"{name}.weight", "F8_E4M3", shape
        yield f"{name}.weight_scale_inv", "F32", tuple(-(-size // 128) for size in shape)


def write_sparse_deepseek(folder):
    """All its weights are zeros in holes. A last layer predicts further tokens."""
    ends = DEEPSEEK_V3["vocab_size"], DEEPSEEK_V3["hidden_size"]
    shards = [[(f"{name}.weight", "BF16", ends) for name in ("model.embed_tokens", "lm_head")]]
    shards[0].append(("model.norm.weight", "BF16", ends[1:]))
    for n in range(DEEPSEEK_V3["num_hidden_layers"] + 1):
        shards.append([(f"model.layers.{n}.{name}", *rest) for name, *rest in _deepseek_layer(n)])
    for number, tensors in enumerate(shards):
        header, end = {}, 0
        for name, dtype, shape in sorted(tensors, key=lambda each: (each[1] != "F32", each[0])):
            size = math.prod(shape) * {"F32": 4, "BF16": 2, "F8_E4M3": 1}[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / f"model-{number:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    write_chat_files(folder, "olmoe")
    write_json(folder / "config.json", DEEPSEEK_V3)


def deepseek():
    with tempfile.TemporaryDirectory() as temporary, fresh_home() as home:
        write_sparse_deepseek(folder := Path(temporary))
        size = sum(path.stat().st_size for path in folder.iterdir())
        seconds, plan = timed(lambda: run("deltafin", "setup", folder, "--dry-run", timeout=900))
        print(f"{format_size(size)} of sparse files. In {seconds:.0f} s, the dry run says:")
        print(plan.stdout + plan.stderr, flush=True)
        flags = "--model", folder, "--max-new", 1, "--memory", "500MB"
        seconds, found = timed(lambda: run_deltafin(home, "complete", "a", *flags))
    print(found["said"])
    print(f"{len(found['output_ids'])} token in {seconds:.0f} s with the start, and client and")
    print(f"daemon together held at most {format_size(found['peak'])}")
    if found["peak"] >= MOST_MEMORY:
        raise SystemExit(f"That is over {format_size(int(MOST_MEMORY))}.")


def main():
    parts = {part.__name__: part for part in (granite, fp8, deepseek)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
