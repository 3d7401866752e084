"""The program that a daemon asks for a layout. It reads a `Question`, and writes JSON."""

import contextlib
import sys

import msgspec

from deltafin.client.mlx_lm_import import import_only_its_models
from deltafin.tiers.catalog.layouts.surveyed import Question
from deltafin.tiers.catalog.units import Tensor
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.registry import CONFIG, parse_config


def answer(question: Question) -> bytes:
    import mlx.core as mx

    from deltafin.client.generic.refusals import refusing
    from deltafin.client.generic.survey import survey

    config = parse_config(question.config, CONFIG)
    with mx.stream(mx.cpu), refusing(config):
        return msgspec.json.encode(survey(config, map(Tensor._make, question.tensors)))


def main() -> int:
    import_only_its_models()
    question = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Question)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            data, status = answer(question), 0
    except ModelError as error:
        data, status = str(error).encode(), 1
    sys.stdout.buffer.write(data)
    return status


if __name__ == "__main__":
    sys.exit(main())
