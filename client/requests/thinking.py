"""Reads every common way to turn thinking on or off, or to limit it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deltafin.client.text.chat import LEVELS

EFFORTS = {"none": "off", "minimal": "low", "xhigh": "max"}
"""What stands in for each of OpenAI's levels that Deltafin lacks."""

EFFORT_FIELDS = "reasoning_effort", "thinking_effort"
_SWITCHES = "enable_thinking", "thinking", "think", "reasoning", *EFFORT_FIELDS
_BUDGETS = (
    *("think_budget", "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
    *("reasoning_budget", "reasoning_budget_tokens", "max_thinking_tokens"),
)
_WORDS = dict.fromkeys(("enabled", "adaptive", "between_tools", "on"), True) | {"disabled": False}


@dataclass
class Thinking:
    """Turning it off wins over any level, and the lowest budget over the others."""

    is_on: bool | None = None
    level: str | None = None
    budget: int | None = None
    read: set[str] = field(default_factory=set)
    """The fields that were understood. Any other shape is left to count as unknown."""

    @property
    def effort(self) -> str | None:
        return "off" if self.is_on is False else self.level

    def take(self, fields: Mapping[str, Any]) -> "Thinking":
        for name, value in fields.items():
            is_read = name in _BUDGETS and self._limit(value)
            if is_read or (name in _SWITCHES and self._switch(value)):
                self.read.add(name)
        return self

    def _switch(self, value: Any) -> bool:
        if isinstance(value, dict):
            found = [self._switch(value.get(key)) for key in ("type", "enabled", "effort")]
            return any(found + [self._limit(value.get(k)) for k in ("budget_tokens", "max_tokens")])
        if isinstance(value, str):
            value = EFFORTS.get(value, value)
            if value in LEVELS:
                self.level = self.level or value
                return True
            value = False if value == "off" else _WORDS.get(value)
        if isinstance(value, bool):
            self.is_on = value and self.is_on is not False
        return isinstance(value, bool)

    def _limit(self, value: Any) -> bool:
        """A negative one is no limit."""
        if type(value) is int and value >= 0:
            self.budget = value if self.budget is None else min(value, self.budget)
        return type(value) is int
