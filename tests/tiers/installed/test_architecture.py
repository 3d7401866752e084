import json

import mlx.core as mx
import pytest

from deltafin.client.engine.description import ModelFiles
from deltafin.tiers.installed.architecture import read_architecture
from support.checkpoints import make_family, make_k3
from support.family_plans import CONFIGS
from support.installing import install_folder
from support.quantizing import quantize


def architecture(home, folder):
    return read_architecture(home.models / install_folder(home, folder).id)


def test_the_parameters_are_the_elements_of_the_checkpoints_tensors(home, tiny_granite):
    sizes = {
        name: tensor.size
        for shard in tiny_granite.glob("*.safetensors")
        for name, tensor in mx.load(str(shard)).items()
    }
    config, found = (
        json.loads((tiny_granite / "config.json").read_text()),
        architecture(home, tiny_granite),
    )
    experts = sum(size for name, size in sizes.items() if "put_linear" in name)
    unused = config["num_local_experts"] - config["num_experts_per_tok"]
    assert found.parameters == sum(sizes.values())
    assert (
        found.parameters - found.active_parameters
        == experts * unused // config["num_local_experts"]
    )


def test_mxfp4_has_as_many_parameters_as_the_floats(home, tiny_k3, tmp_path):
    packed = architecture(home, tiny_k3)
    plain = architecture(home, make_k3(tmp_path / "plain", mxfp4=False))
    assert (packed.parameters, packed.expert_formats) == (plain.parameters, ["MXFP4"])


def test_mixed_quantization_keeps_the_count_and_names_each_format(home, tiny_granite, tmp_path):
    def own(path, _):
        return {"bits": 6, "group_size": 32} if ".0." in path and "down_proj" in path else True

    mixed = architecture(home, quantize(tiny_granite, tmp_path / "mixed", group=32, own=own))
    assert mixed.parameters == architecture(home, tiny_granite).parameters
    assert mixed.expert_formats == ["4-bit affine", "6-bit affine"]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in CONFIGS),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_the_context_is_the_one_that_the_loaded_model_has(home, tmp_path, family, config):
    folder = make_family(tmp_path / family, family, **config)
    files = ModelFiles(folder)
    stock = files.family.stock(files.config)
    assert architecture(home, folder).context == stock.args.max_position_embeddings
