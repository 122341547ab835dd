"""Request bodies share these fields. An unknown field is refused, since it might matter."""

import json
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from areno.internal import check_size
from areno.plugin import ArenoError
from areno_serve.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_BIASES = 4096
MAX_FIELDS = 128  # of one object. Each unknown one costs an error

Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(max_length=256)]
TemplateOptions = Annotated[dict[str, Any], Field(max_length=64)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class Fields(BaseModel):
    """`Fields` is the base of every object in a request. A null field counts as absent."""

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
            check_size(content)
            json.dumps(content, ensure_ascii=False).encode()  # a lone surrogate cannot be tokenised
        except (ArenoError, RecursionError) as error:
            raise ApiError("The body is nested too deep.") from error
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}") from error
        try:
            return cls.model_validate({k: v for k, v in content.items() if k not in dropped})
        except ValidationError as error:
            raise _explain(error) from error


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation", "continuous_usage_stats"})
    include_usage: bool = False


def _few_biases(biases: Any) -> Any:
    """pydantic would check a table's length only after each of its entries."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"It has over {MAX_BIASES} entries")
    return biases


class Body(Fields):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id"}
    )
    neutral: ClassVar = {
        **dict.fromkeys(("use_beam_search", "early_stopping"), (False,)),
        **dict.fromkeys(("best_of", "length_penalty"), (1,)),
        "spaces_between_special_tokens": (True, False),
        "bad_words": ([],),
        "priority": (0,),
    }

    model: Name | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(-1, ge=-1, lt=1 << 31)
    seed: int | None = None
    stop: Annotated[
        list[Stop],
        Field(max_length=16),
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    ] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}
    ignore_eos: bool = False
    # These are vLLM's.
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: list[int] = Field([], max_length=256)
    skip_special_tokens: bool | None = None  # None skips only `Vocabulary.unshown`
    include_stop_str_in_output: bool = False


def _explain(error: ValidationError) -> ApiError:
    # Among a union's errors, the deepest one is about the form that the client meant.
    fault = max(error.errors(), key=lambda each: (len(each["loc"]), each["loc"][-1:] == ("type",)))
    names = [str(part) for part in fault["loc"] if str(part).replace("_", "").isalnum()]
    param = ".".join(name for name in names if name not in ("str", "int") and not name[0].isupper())
    if fault["type"] == "extra_forbidden":
        return ApiError(
            f"'{param}' is not supported. Leave it out.", param, "unsupported_parameter"
        )
    if fault["type"] == "missing":
        return ApiError(f"'{param}' is required.", param, "missing_required_parameter")
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid '{param or 'body'}': {message}.", param or None, "invalid_value")
