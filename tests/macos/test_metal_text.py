"""Every variant of the Metal kernel, compiled from its exact text and run against float64."""

import functools

import mlx.core as mx
import pytest

from deltafin.client.kernels import gpu_product, gpu_text
from deltafin.client.kernels.gpu_product import GpuProduct
from support.metal_compiler import metal_kernel_by_clang

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.fixture(autouse=True)
def clang(monkeypatch, capfd):
    compiler = functools.partial(metal_kernel_by_clang, lambda: capfd.readouterr().out)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx.fast, "metal_kernel", compiler)


def test_every_variant_compiles_and_agrees_with_float64():
    faults = GpuProduct.faults()
    assert faults == dict.fromkeys(faults)
    needed = {
        gpu_product._variant(format, columns, rows).name
        for format in gpu_text.DECODERS
        for columns in range(32, 40)
        for rows in range(format not in gpu_product.WIDENED, gpu_product.MOST_ROWS + 1)
    }
    assert set(faults) == needed


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("const DEVICE unsigned char* data", "const unsigned char* data", "address space"),
        ("+ task[1]", "+ task[1] + 2", "it is off by"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, right, wrong, words):
    monkeypatch.setattr(gpu_text, "HEAD", gpu_text.HEAD.replace(right, wrong))
    warned = []
    assert not GpuProduct(warned.append).takes("bf16", 64, 1)
    assert words in warned[0].replace("address_space", "address space").replace(
        "device", "address space"
    )
