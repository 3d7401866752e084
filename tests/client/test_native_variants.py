"""Runs the kernels where Python cannot go: under sanitizers, and on an emulated arm64 CPU."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deltafin.client.kernels import _native as native

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "client" / "kernels" / "csrc"
SUPPORT = ROOT / "tests" / "support"
SOURCES = [
    *(path for path in sorted(CSRC.glob("*.c")) if path.stem not in {"arguments", "module"}),
    SUPPORT / "kernel_harness.c",
]
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-pthread", "-Wall", f"-I{CSRC}"]

pytestmark = pytest.mark.slow


def run(*command):
    # The leak checker needs ptrace, which containers often forbid.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def build_harness(folder, compiler, *flags, sources=SOURCES):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        run(compiler, *FLAGS, *flags, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        objects = list(compilers.map(compile_one, sources))
    run(compiler, *FLAGS, *flags, *objects, "-lm", "-o", folder / "harness")
    return folder / "harness"


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_every_variant_of_this_cpu_passes_under_a_sanitizer(tmp_path, sanitizer):
    require("cc")
    flag, probe = f"-fsanitize={sanitizer}", tmp_path / "probe"
    probe.with_suffix(".c").write_text("int main(void) { return 0; }\n")
    for command in (["cc", flag, probe.with_suffix(".c"), "-o", probe], [probe]):
        try:
            run(*command)
        except AssertionError:
            pytest.skip(f"cc has no working {sanitizer} sanitizer")
    assert run(build_harness(tmp_path, "cc", "-O0", flag)).split() == native.variants()


def test_the_neon_variant_passes_on_an_emulated_cpu(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    harness = build_harness(tmp_path, "aarch64-linux-gnu-gcc", "-O1", "-static")
    assert run("qemu-aarch64", harness).split() == ["neon", "portable"]


def test_the_avx512_variant_passes_on_stand_ins_for_its_instructions(tmp_path):
    # QEMU has no AVX-512. So the variant, less its CPU checks, takes the portable one's place.
    require("cc")
    text = (CSRC / "avx512.c").read_text()
    text = re.sub(r"^#pragma .*$", "", text, flags=re.MULTILINE)
    text = text.replace("defined(__x86_64__)", "1").replace("avx512_variant", "portable_variant")
    stand_in = tmp_path / "stand_in.c"
    stand_in.write_text(text.replace("<immintrin.h>", '"avx512_stand_ins.h"'))
    sources = [stand_in, *(source for source in SOURCES if source.stem != "portable")]
    harness = build_harness(tmp_path, "cc", "-O0", "-w", f"-I{SUPPORT}", sources=sources)
    assert run(harness).split()[-1] == "avx512"
