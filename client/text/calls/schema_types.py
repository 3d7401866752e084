"""Gives a call's arguments the types that its tool's JSON Schema asks for."""

import ast
import contextlib
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from deltafin.client.text import json_text
from deltafin.tiers.errors import InputError

_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_IMPLIED = {"properties": "object", "items": "array"}
_CHOICES = "anyOf", "oneOf"
_LONGEST_LITERAL = 100_000
_DEEPEST = 64


class ValueSchema:
    """All that may apply to one value. Alternatives count alike, so a value that fits any stays."""

    def __init__(self, root: Any, schemas: Iterable[Any]) -> None:
        self._root, schemas = root, list(schemas)
        self._parts = _gathered(root, schemas, ("allOf", *_CHOICES))
        self._types = {name for part in self._parts for name in _types_of(part)}
        if any(map(_allows_any, self._parts)):
            self._types = set()
        self.keys = {key for part in self._parts for key in _mapping(part.get("properties"))}
        self._schemas = schemas

    @property
    def required(self) -> set[str]:
        """The keys that it needs, whichever alternative holds."""
        parts = _gathered(self._root, self._schemas, ("allOf",))
        return {key for it in parts for key in _listed(it.get("required")) if isinstance(key, str)}

    def at(self, key: str | int) -> "ValueSchema":
        if isinstance(key, int):
            return ValueSchema(self._root, (_item(part, key) for part in self._parts))
        if key in self.keys:
            found = [_mapping(part.get("properties")).get(key) for part in self._parts]
        else:
            # A client's patterns are not run, so a key that one may match keeps its value.
            plain = (part for part in self._parts if "patternProperties" not in part)
            found = [part.get("additionalProperties") for part in plain]
        return ValueSchema(self._root, found)

    def read(self, text: str) -> Any:
        """For a value without quotes, where only the schema tells "7" from the number."""
        with contextlib.suppress(ValueError):
            value = _literal(text)
            is_text = isinstance(value, str)
            if "string" not in self._types or (not is_text and self._fits(value)):
                return value
        return text

    def fitted(self, value: Any, depth: int = 0) -> Any:
        """A value changes only if its type is wrong, and it spells one that is right."""
        if not self._parts or depth > _DEEPEST:
            return value
        if self._types and not self._fits(value):
            value = next(filter(self._fits, _readings(value)), value)
        if isinstance(value, dict):
            return {key: self.at(key).fitted(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list):
            return [self.at(place).fitted(each, depth + 1) for place, each in enumerate(value)]
        return value

    def _fits(self, value: Any) -> bool:
        name = _type_of(value)
        return name in self._types or (name == "integer" and "number" in self._types)


def _gathered(root: Any, schemas: list[Any], through: Iterable[str]) -> list[dict[str, Any]]:
    found, left = dict[int, dict[str, Any]](), list(schemas)
    for schema in left:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            left.append(_target(root, schema.get("$ref")))
            left += [each for name in through for each in _listed(schema.get(name))]
    return list(found.values())


def _allows_any(schema: dict[str, Any]) -> bool:
    """As pydantic writes `Any | None`."""
    choices = (each for name in _CHOICES for each in _listed(schema.get(name)))
    return not _types_of(schema) and any(each is True or each == {} for each in choices)


def _readings(value: Any) -> Iterable[Any]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            yield (value := _literal(value))
    elif value is not None and not isinstance(value, float):  # 1.10 would become "1.1".
        yield json_text.spaced(value)
    if isinstance(value, float) and value.is_integer():
        yield int(value)


def _literal(text: str) -> Any:
    """JSON, or the same as Python prints it, which some templates teach their models."""
    with contextlib.suppress(ValueError):
        return json_text.parse(text)
    text = text.strip()
    is_holder = text.startswith(("[", "{")) and len(text) <= _LONGEST_LITERAL
    if is_holder or text in ("True", "False", "None"):
        with contextlib.suppress(SyntaxError, TypeError, MemoryError, RecursionError, InputError):
            return json_text.parse(json_text.spaced(json_text.checked_copy(ast.literal_eval(text))))
    raise ValueError("not a literal")


def _type_of(value: Any) -> str:
    return _NAMES.get(type(value)) or ("integer" if isinstance(value, int) else "number")


def _types_of(schema: dict[str, Any]) -> list[str]:
    given = schema.get("type")
    names = [name for name in (given, *_listed(given)) if isinstance(name, str)]
    names = names or [name for key, name in _IMPLIED.items() if key in schema]
    values = _listed(schema.get("enum")) + [schema.get("const")] * ("const" in schema)
    return [*names, *map(_type_of, values), *["null"] * (schema.get("nullable") is True)]


def _item(schema: dict[str, Any], place: int) -> Any:
    firsts = _listed(schema.get("prefixItems")) or _listed(schema.get("items"))
    return firsts[place] if place < len(firsts) else schema.get("items")


def _target(root: Any, reference: Any) -> Any:
    """Only a place in the same schema is followed."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    for step in unquote(reference).split("/")[1:]:
        holder = {str(n): each for n, each in enumerate(root)} if isinstance(root, list) else root
        root = _mapping(holder).get(step.replace("~1", "/").replace("~0", "~"))
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
