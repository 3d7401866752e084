"""The generic family: any of mlx-lm's mixtures of experts, with no code for a single model."""

import functools
from pathlib import Path
from typing import Any

import mlx.core as mx

from deltafin.client.blocks.experts import add_experts
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.families import FAMILIES
from deltafin.client.families.configs import UNSTATED_CONTEXT
from deltafin.client.families.family import Family, Network, RoutedLayer
from deltafin.client.generic.fitting import activation_of, fit, split_for
from deltafin.client.generic.frame import Frame
from deltafin.client.generic.gain import gain_of
from deltafin.client.generic.host_kernels import use_host_kernels
from deltafin.client.generic.layers import GenericLayer
from deltafin.client.generic.measuring import footprint
from deltafin.client.generic.refusals import refusing
from deltafin.client.generic.stock import module_name
from deltafin.client.text.formats.generic import GenericChat
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT, SurveyedLayout, parse_survey
from deltafin.tiers.installed.architecture import context_of
from deltafin.tiers.system.records import contents_of


def generic_family(folder: Path, config: dict[str, Any]) -> Family:
    """A model that has a tuned family keeps that one's catalog and chat format."""
    tuned = FAMILIES.get(config["model_type"])
    survey = None if tuned else parse_survey(contents_of(folder / LAYOUT), str(folder))
    return Family(
        _frame,
        footprint,
        functools.partial(_fit, survey),
        functools.partial(_build, survey),
        tuned.chat if tuned else GenericChat,
        f"generic, on mlx-lm's model {module_name(config)}",
    )


def _frame(config: dict[str, Any]) -> Frame:
    with refusing(config):
        return Frame(config)


def _fit(
    survey: SurveyedLayout | None,
    frame: Frame,
    resident: dict[str, mx.array],
    runtime: Runtime,
    reads: bool = False,
) -> list[RoutedLayer]:
    with refusing(frame.config):
        fit(frame, survey, resident, runtime, reads)
    return [(n.number, n.experts.module, split_for(survey)) for n in frame.layers if n.experts]


def _build(
    survey: SurveyedLayout | None, frame: Frame, resident: dict[str, mx.array], runtime: Runtime
) -> Network:
    for number, experts, split in _fit(survey, frame, resident, runtime, reads=True):
        add_experts(runtime, number, experts, split, activation_of(frame.layers[number]))
    layers = [GenericLayer(frame, layer, runtime) for layer in frame.layers]
    mixtures = {layer.signature: layer for layer in frame.layers if layer.experts}
    gains = {signature: gain_of(frame, layer) for signature, layer in mixtures.items()}
    for layer, own in zip(layers, frame.layers, strict=True):
        layer.gain = gains.get(own.signature, 0.0)
    use_host_kernels(frame, runtime.backend)
    goes_whole = all(gains.values())
    steps = runtime.backend.kv_steps
    return Network(
        embed=frame.embedding.stored,
        enter=lambda ids: [frame.enter(ids)],
        layer=lambda number, stream, spans: layers[number](stream, spans),
        halves=layers if goes_whole else (),
        place=mx.array,
        leave=lambda stream: stream[0],
        head=frame.logits,
        make_cache=lambda: [layer.cache.empty(steps) for layer in frame.layers],
        layers=len(layers),
        vocabulary=frame.vocabulary,
        context=context_of(frame.config) or UNSTATED_CONTEXT,
        limits=() if goes_whole else (_IN_CHUNKS,),
    )


_IN_CHUNKS = (
    "Whole-prompt passes and prompts' checkpoints are off, since this model's layers do more "
    "with their experts' sum than add it. A long prompt reads the model once for each chunk."
)
