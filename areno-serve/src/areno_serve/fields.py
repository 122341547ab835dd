"""The base of every object in a request. An unknown field is refused, as it might matter."""

import json
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from areno.plugin import ArenoError, Chat
from areno_serve.errors import ApiError

MAX_FIELDS = 128  # of one object. Each unknown one costs an error

Json = dict[str, Any]
MAX_NAME = 256
Name = Annotated[str, Field(max_length=MAX_NAME)]
Objects = Annotated[list[Json], Field(fail_fast=True)]


class Fields(BaseModel):
    """An object in a request. A null field counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # These fields are dropped, because they cannot change a result.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # These fields are unsupported. Each is accepted only with the listed values, which do nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_FIELDS:
            raise ValueError(f"It has over {MAX_FIELDS} fields")
        return {
            key: value
            for key, value in values.items()
            if not (value is None or key in cls.ignored or value in cls.neutral.get(key, ()))
        }

    @classmethod
    def read(cls, raw: bytes, dropped: Collection[str] = ()) -> Self:
        try:
            content = json.loads(raw)
            if not isinstance(content, dict):
                raise ApiError("The body must be a JSON object.")
            Chat.check_nesting(content, "The body")
            json.dumps(content, ensure_ascii=False).encode()  # a lone surrogate cannot be tokenised
        except (ArenoError, RecursionError) as error:
            raise ApiError("The body is nested too deep.") from error
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}") from error
        return cls.at({key: value for key, value in content.items() if key not in dropped}, "")

    @classmethod
    def at(cls, value: Any, place: str) -> Self:
        """Validates `value`. An error names its `place` in the body, such as `tools.0`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error, place) from error


def _explain(error: ValidationError, place: str) -> ApiError:
    # Among a union's errors, the deepest one is about the form that the client meant.
    fault = max(error.errors(), key=lambda each: (len(each["loc"]), each["loc"][-1:] == ("type",)))
    names = [str(part) for part in fault["loc"] if str(part).replace("_", "").isalnum()]
    names = [name for name in names if name not in ("str", "int") and not name[0].isupper()]
    param = ".".join([place, *names] if place else names)
    if fault["type"] == "extra_forbidden":
        return ApiError(
            f"'{param}' is not supported. Leave it out.", param, "unsupported_parameter"
        )
    if fault["type"] == "missing":
        return ApiError(f"'{param}' is required.", param, "missing_required_parameter")
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid '{param or 'body'}': {message}.", param or None, "invalid_value")
