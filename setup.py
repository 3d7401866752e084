"""Declares the modules in C; all else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles a module's sources side by side. setuptools does so only for whole modules."""

    def build_extensions(self) -> None:
        serially = self.compiler.compile

        def in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as compilers:
                return list(compilers.map(lambda each: serially([each], **options)[0], sources))

        self.compiler.compile = in_parallel
        super().build_extensions()


def extension(folder: str, name: str, *flags: str) -> Extension:
    """For Python's stable ABI, so that one wheel serves 3.11 and every later release."""
    sources = Path(folder, "csrc")
    return Extension(
        f"deltafin.{folder.replace('/', '.')}.{name}",
        sources=sorted(path.as_posix() for path in sources.glob("*.c")),
        depends=sorted(path.as_posix() for path in sources.glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=[
            *("-std=gnu11", "-g0", "-fvisibility=hidden", "-pthread"),
            "-Werror=implicit-function-declaration",
            *flags,
        ],
        extra_link_args=["-pthread"],
        libraries=["m"],
        # Without a compiler the install still works: MLX multiplies, Python's threads read, and
        # nothing is packed. A released wheel must be whole.
        optional="CIBUILDWHEEL" not in os.environ,
    )


setup(
    ext_modules=[
        extension(
            "client/kernels",
            "_native",
            "-O3",
            # A compiler that fused on its own could round one tile unlike another.
            "-ffp-contract=off",
            # GCC would otherwise queue a tile's dependent sums together. Clang ignores it.
            "-fno-tree-ter",
            "-Wno-ignored-optimization-argument",
        ),
        extension("tiers/catalog", "_packing", "-O3"),
        extension("tiers/system", "_readers", "-O2"),
    ],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
