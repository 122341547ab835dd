"""Sampling settings that only the server takes."""

from areno.plugin import SamplingParams


class ServedParams(SamplingParams):
    """Training has no such settings, because it could not score a token drawn under them."""

    min_p: float = 0.0
    repetition_penalty: float = 1.0


def engine_options(params: SamplingParams) -> dict[str, float]:
    """Returns the settings that the engine takes as options of a request, if there are any."""
    return params.model_dump(include={"min_p", "repetition_penalty"})
