"""The flags that the commands which run a model have in common."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

from deltafin.cli.shell.arguments import Memory, ModelName, option, switch

Command = TypeVar("Command", bound=Callable[..., None])


def _value(kind: type, metavar: str, summary: str, **limits: Any) -> Any:
    return Annotated[kind | None, option(metavar, summary, **limits)]


SETTINGS: dict[str, Any] = {
    "model": ModelName,
    "store": _value(str, "tcp://HOST:PORT|local", "Read the model from another host's daemon."),
    "effort": _value(str, "low|medium|high|max|off", "How much the model thinks."),
    "memory": Memory,
    "backend": _value(str, "auto|mlx|native", "What computes."),
    "spine": _value(str, "auto|int8|original", "The lossy int8 spine, or the unchanged weights."),
    "draft": _value(
        str,
        "auto|off|ngram|MODEL",
        "What drafts tokens, such as a small model (alias, repo or folder).",
    ),
    "trace": Annotated[bool, switch("--trace", "Write the routers' choices to a file.")],
    "trace_path": _value(str, "FILE", "Where that trace goes."),
    "profile": Annotated[bool, switch("--profile", "Show where the time and bytes went.")],
}
"""Named as the fields of `Settings`."""

OPTIONS: dict[str, Any] = {
    "max_new": _value(int, "N", "The most tokens to make.", min=1),
    "think_budget": _value(int, "N", "End the thinking after N tokens.", min=0),
    "temperature": _value(float, "T", "Above 0, sample. By default decoding is greedy.", min=0),
    "top_p": _value(float, "P", "Sample among the likeliest tokens that have P.", min=0, max=1),
    "top_k": _value(int, "K", "Sample among the K likeliest tokens.", min=0),
    "min_p": _value(float, "P", "Leave out tokens below P times the likeliest.", min=0, max=1),
    "repetition_penalty": _value(float, "R", "Above 1, tokens are less likely to recur."),
    "seed": _value(int, "N", "The same seed gives the same sample."),
    "stop": _value(list[str], "TEXT", "End before this text. It may be repeated."),
    "logprobs": _value(int, "N", "Add log-probabilities to the JSON, with N alternatives.", min=0),
}
"""Named as the keywords of `Model.chat`."""

NO_BUDGET = -1
CHAT_OPTIONS = OPTIONS | {
    "think_budget": _value(int, "N", "End the thinking after N tokens; -1 never.", min=NO_BUDGET)
}
"""A conversation keeps its budget, so there it can also be removed."""

_SWITCHES = "trace", "profile"


def with_flags(
    flags: Mapping[str, Any], without: Collection[str] = (), **defaults: object
) -> Callable[[Command], Command]:
    """Gives a command these flags after its own. It gets their values as `**flags`."""
    defaults = dict.fromkeys(_SWITCHES, False) | defaults
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=annotation
        )
        for name, annotation in flags.items()
        if name not in without
    ]

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        command.__dict__["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return add


def given(flags: Mapping[str, Any], group: Collection[str]) -> dict[str, Any]:
    """Those of a group's flags that were given."""
    values = {name: flags.get(name) for name in group}
    return {name: v for name, v in values.items() if v is not None and v is not False and v != []}
