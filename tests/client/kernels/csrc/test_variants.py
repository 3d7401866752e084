"""Runs the kernels where Python cannot go: under sanitizers, and on an emulated arm64 CPU."""

import functools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deltafin.client.kernels import _native as native

ROOT = Path(__file__).parents[4]
CSRC = ROOT / "client" / "kernels" / "csrc"
HARNESS = ROOT / "tests" / "support" / "harness"
NEED_PYTHON = {"arguments", "module", "stored"}
SOURCES = [
    *(path for path in sorted(CSRC.glob("*.c")) if path.stem not in NEED_PYTHON),
    *sorted(HARNESS.glob("*.c")),
]
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-pthread", "-Wall", f"-I{CSRC}", f"-I{HARNESS}"]
FLAGS += [f"-I{ROOT / 'tiers' / 'catalog' / 'csrc'}"]
ARM_CC = "aarch64-linux-gnu-gcc"
ADDRESS = "-fsanitize=address"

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


def require_sanitizer(folder, flag):
    require("cc")
    probe = folder / "probe"
    probe.with_suffix(".c").write_text("int main(void) { return 0; }\n")
    for command in (["cc", flag, probe.with_suffix(".c"), "-o", probe], [probe]):
        try:
            run(*command)
        except AssertionError:
            pytest.skip(f"cc has no working {flag}")


def with_portable(folder, text):
    """The sources, with this text in place of the portable variant's."""
    (folder / "stand_in.c").write_text(text)
    return [folder / "stand_in.c", *(source for source in SOURCES if source.stem != "portable")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Links the harness. A source is compiled once for each compiler and flags."""

    @functools.cache
    def compile_one(compiler, flags, source):
        target = tmp_path_factory.mktemp("object") / f"{source.stem}.o"
        run(compiler, *FLAGS, *flags, "-c", source, "-o", target)
        return target

    def link(compiler, *flags, sources=SOURCES):
        harness = tmp_path_factory.mktemp("harness") / "harness"
        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            objects = list(compilers.map(functools.partial(compile_one, compiler, flags), sources))
        run(compiler, *FLAGS, *flags, *objects, "-lm", "-o", harness)
        return harness

    return link


@pytest.mark.parametrize("flag", [ADDRESS, "-fsanitize=thread"])
def test_every_variant_of_this_cpu_passes_under_a_sanitizer(tmp_path, build, flag):
    require_sanitizer(tmp_path, flag)
    assert run(build("cc", "-O0", flag)).split() == native.variants()


def test_the_neon_variant_passes_on_an_emulated_cpu_under_the_address_sanitizer(tmp_path, build):
    require(ARM_CC, "qemu-aarch64")
    libraries = Path(run(ARM_CC, "-print-file-name=libc.so.6").strip()).resolve().parents[1]
    unused = '#include "variant.h"\nconst Variant portable_variant = {.name = "unused"};\n'
    # Checks of scopes would keep the tiles out of registers, and take minutes to compile.
    flags = "-O1", ADDRESS, "-fno-sanitize-address-use-after-scope"
    harness = build(ARM_CC, *flags, sources=with_portable(tmp_path, unused))
    assert run("qemu-aarch64", "-L", libraries, harness, "neon").split() == ["neon"]


def test_the_avx512_variant_passes_on_stand_ins_under_the_address_sanitizer(tmp_path, build):
    # QEMU has no AVX-512. So the variant, less its CPU checks, takes the portable one's place.
    require_sanitizer(tmp_path, ADDRESS)
    text = (CSRC / "avx512.c").read_text()
    text = re.sub(r"^#pragma .*$", "", text, flags=re.MULTILINE)
    text = text.replace("defined(__x86_64__)", "1").replace("avx512_variant", "portable_variant")
    text = text.replace('"avx512"', '"stand-in"').replace("<immintrin.h>", '"avx512_stand_ins.h"')
    harness = build("cc", "-O0", ADDRESS, sources=with_portable(tmp_path, text))
    assert run(harness, "stand-in").split() == ["stand-in"]
