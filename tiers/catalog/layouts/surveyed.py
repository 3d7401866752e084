"""The layout of a model without a tuned family, which a client works out and the home keeps."""

import re
import subprocess
import sys
from collections.abc import Iterable

import msgspec

from deltafin.tiers.catalog.layouts.layout import Layout
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.errors import ModelError
from deltafin.tiers.system.files import NewerFormatError
from deltafin.tiers.system.records import Versioned

VERSION = 1
LAYOUT = "layout.json"
SURVEYOR = "deltafin.client.generic.surveyor"
"""A program of its own, since it imports MLX and a daemon never does."""
PATIENCE_S = 600


class ExpertRows(msgspec.Struct, frozen=True):
    """One of an expert's matrices, as rows of a tensor that is named within the expert."""

    tensor: str
    first: int
    rows: int


class SurveyedLayout(msgspec.Struct, frozen=True):
    """The first fields are those of a `Layout`."""

    version: int
    layers: int
    expert_layers: tuple[int, ...]
    experts: int
    top_k: int
    matrices: tuple[str, ...]
    embedding: str
    head: str
    skipped: tuple[str, ...]
    layer_prefix: str
    """What comes before a layer's number."""
    expert_prefix: str
    """What comes after it, up to an expert's number or, if they are stacked, its tensors' names."""
    is_stacked: bool
    expert_tensors: dict[str, tuple[int, ...]]
    """Each one's shape as floats. Scales are not listed."""
    expert_matrices: tuple[ExpertRows, ...]
    """Gate, up and down, or the two of an expert without a gate."""

    def layout(self) -> Layout:
        modules = sorted({name.removesuffix(".weight") for name in self.expert_tensors})
        number = "" if self.is_stacked else r"(?P<id>\d+)\."
        part = rf"(?P<part>(?:{'|'.join(map(re.escape, modules))})(?:[._].+)?)"
        return Layout(
            layers=self.layers,
            expert_layers=self.expert_layers,
            experts=self.experts,
            top_k=self.top_k,
            layer=re.compile(re.escape(self.layer_prefix) + r"(\d+)\.(.+)"),
            expert=re.compile(re.escape(self.expert_prefix) + number + part),
            matrices=self.matrices,
            embedding=self.embedding,
            head=self.head,
            skipped=self.skipped,
        )


class Question(msgspec.Struct):
    config: bytes
    tensors: list[tuple[str, str, tuple[int, ...]]]


def parse_survey(data: bytes | None, name: str) -> SurveyedLayout:
    data = data or b""
    try:
        if msgspec.json.decode(data, type=Versioned).version > VERSION:
            raise NewerFormatError(f"A newer Deltafin wrote {LAYOUT} of {name}: upgrade this one.")
        return msgspec.json.decode(data, type=SurveyedLayout)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(
            f"{LAYOUT} of {name} is missing or damaged: run `deltafin verify`."
        ) from error


def ask_surveyor(config: bytes, tensors: Iterable[Stored], name: str) -> bytes:
    """The contents of `LAYOUT`, which are the same for the same config and headers."""
    question = Question(config, sorted((each.name, each.dtype, each.shape) for each in tensors))
    # With -P, no module is looked for in the working folder, which may be a checkpoint's.
    command, asked = [sys.executable, "-P", "-m", SURVEYOR], msgspec.msgpack.encode(question)
    try:
        done = subprocess.run(command, input=asked, capture_output=True, timeout=PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelError(
            f"The layout of {name} was not worked out ({error}): try again."
        ) from error
    if not done.returncode:
        return done.stdout
    if done.stdout:
        raise ModelError(f"{name}: {done.stdout.decode(errors='replace')}")
    why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or done.returncode
    raise ModelError(
        f"The layout of {name} needs MLX, which failed ({why}): run `deltafin doctor`."
    )
