"""The fields and limits that all request bodies share."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from areno_serve.fields import Fields, Name, Objects
from areno_serve.toolset import MAX_TOOLS

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_BIASES = 4096

Penalty = Annotated[float, Field(ge=-2, le=2)]
TemplateOptions = Annotated[dict[str, Any], Field(max_length=64)]
Tools = Annotated[Objects, Field(max_length=MAX_TOOLS)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class StreamOptions(Fields):
    ignored = frozenset(
        {"include_obfuscation", "continuous_usage_stats", "reasoning_summary_delivery"}
    )
    include_usage: bool = False


def _few_biases(biases: Any) -> Any:
    """pydantic would check a table's length only after each of its entries."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"It has over {MAX_BIASES} entries")
    return biases


class Body(Fields):
    ignored = frozenset(
        {"user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id"}
        | {"cache_control", "speed"}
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
