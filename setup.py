"""Declares the modules in C; all else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("client/kernels/csrc")

setup(
    ext_modules=[
        Extension(
            "deltafin.client.kernels._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                # A compiler that fused on its own could round one tile unlike another.
                "-ffp-contract=off",
                # GCC would otherwise queue a tile's dependent sums together. Clang ignores it.
                "-fno-tree-ter",
                "-Wno-ignored-optimization-argument",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
            # Without a compiler the install still works, on MLX alone.
            optional=True,
        ),
        Extension(
            "deltafin.tiers.catalog._packing",
            sources=["tiers/catalog/csrc/packing.c"],
            depends=["tiers/catalog/csrc/packing.h"],
            extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fvisibility=hidden"],
            # Without it nothing is packed, and NumPy unpacks.
            optional=True,
        ),
        Extension(
            "deltafin.tiers.system._readers",
            sources=["tiers/system/csrc/readers.c"],
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            # Without it, Python's threads read.
            optional=True,
        ),
    ]
)
