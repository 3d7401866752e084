"""Which `quantization_config` is accepted, and that each other is refused by its own name."""

import pytest

from deltafin.tiers.catalog.methods import check_method
from deltafin.tiers.catalog.quantized import block_shift
from deltafin.tiers.errors import ModelError


def fp8(**table):
    return {"quant_method": "fp8", "activation_scheme": "dynamic"} | table


def compressed(format, weights, **table):
    groups = {"group_0": {"weights": {"symmetric": True} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | table


def int4(**weights):
    return compressed("pack-quantized", {"num_bits": 4, "type": "int", "group_size": 32} | weights)


def floats(**weights):
    return compressed("float-quantized", {"num_bits": 8, "type": "float"} | weights)


ACCEPTED = [
    fp8(fmt="e4m3", weight_block_size=[128, 128], scale_fmt="ue8m0"),
    fp8(fmt="float8_e4m3fn", weight_block_size=[128, 128]),
    fp8(weight_block_size=None, activation_scheme="static"),
    fp8(quant_method="mxfp8", weight_block_size=[1, 32]),
    floats(strategy="channel", group_size=None),
    floats(strategy="block", block_structure=[128, 128]),
    int4(actorder=None) | {"sparsity_config": {}, "transform_config": {}},
    int4(actorder="static", group_size=128),
]
REFUSED = [
    (fp8(fmt="e5m2"), "codes in e5m2"),
    (fp8(weight_block_size=[96, 128]), r"blocks of \[96, 128\]"),
    (fp8(weight_block_size=[16, 16]), r"blocks of \[16, 16\]"),
    (fp8(weight_block_size="large"), "blocks of large"),
    (floats(block_structure=[128, 48]), "blocks of"),
    (floats(type="int"), "8-bit int weights"),
    (int4(symmetric=False), "zero points"),
    (int4(actorder="group"), "activation order"),
    (int4(actorder=True), "activation order"),
    (int4(num_bits=8), "8-bit int weights"),
    (int4(group_size=16), "groups of 16"),
    (int4(group_size=None, strategy="channel"), "a scale for each channel"),
    (int4() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
    (compressed("nvfp4-pack-quantized", {}), "compressed-tensors nvfp4-pack-quantized"),
]


@pytest.mark.parametrize("table", ACCEPTED)
def test_what_publishers_write_is_accepted_and_the_same_from_another_tool_is_not(table):
    check_method({"quantization_config": table}, "model")
    with pytest.raises(ModelError, match="quantized with awq, which"):
        check_method({"quantization_config": table | {"quant_method": "awq"}}, "model")


@pytest.mark.parametrize(("table", "words"), REFUSED)
def test_a_setting_that_no_back_end_follows_is_refused_by_name(table, words):
    with pytest.raises(ModelError, match=f"with {words}.*, which is not supported"):
        check_method({"quantization_config": table}, "model")


def test_a_blocks_size_follows_from_the_count_of_blocks():
    for size in range(1, 200):
        least = {-(-size // 2**shift): shift for shift in reversed(range(9))}
        assert [block_shift(size, n) for n in range(201)] == [least.get(n) for n in range(201)]
