"""Checks the JSON objects of a request, and names the field that is at fault."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from deltafin.tiers.errors import InputError

Name = Annotated[str, Field(min_length=1, max_length=256)]


class ParameterError(InputError):
    """A fault in one field of a request, which an HTTP reply can point to."""

    def __init__(self, param: str, why: str, code: str = "invalid_value") -> None:
        super().__init__(f"{param}: {why}")
        self.param, self.code = param, code


def unsupported(param: str, why: str) -> ParameterError:
    return ParameterError(param, why, "unsupported_parameter")


class BodyObject(BaseModel):
    """Any object in a request. Null means absent, and a field that is not known does no harm."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            is_missing = fault["type"] == "missing"
            code = "missing_required_parameter" if is_missing else "invalid_value"
            place = _place(given, fault["loc"], is_missing)
            raise ParameterError(place, f"{fault['msg']}.", code) from None

    def unknown(self, place: str) -> Iterator[str]:
        return (f"{place}.{name}" for name in self.model_extra or {})

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


def _place(value: Any, steps: tuple[int | str, ...], is_missing: bool) -> str:
    """As `messages[0].content`, without the names of a union's branches that pydantic adds."""
    place = ""
    for number, step in enumerate(steps, start=1):
        if isinstance(value, list) and isinstance(step, int):
            place, value = f"{place}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and number == len(steps))):
            place, value = f"{place}.{step!s:.100}", value.get(step)
    return place.removeprefix(".")
