"""The stock rewards that read text.

A reward that is a class is built with the text after the `=` of `--reward NAME=ARGUMENT`.
"""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from areno.plugin import ArenoError, RewardRecord

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def accepted_answers(record: RewardRecord) -> list[str]:
    """Returns each accepted answer. A worked solution in GSM8K's style has it after `####`."""
    answers = record.answer if isinstance(record.answer, list) else [record.answer]
    if nested := next((a for a in answers if isinstance(a, dict) and a), None):
        raise ArenoError(
            f"the row's answer is an object with {', '.join(map(repr, nested))}. Name the answer "
            "within it, as --answer-key COLUMN.KEY."
        )
    answers = [f"{Decimal(repr(a)):f}" if isinstance(a, float) else a for a in answers]
    texts = [str(a).rpartition("####")[2].strip() for a in answers if a is not None]
    if not any(texts):
        raise ArenoError("the row has no 'answer'. Name its column with --answer-key.")
    return [*filter(None, texts)]


class ExactMatch:
    areno_check = staticmethod(accepted_answers)

    def __call__(self, record: RewardRecord) -> float:
        accepted = accepted_answers(record)
        if isinstance(text := record.answer, str):
            accepted += [text.strip(), *_listed_texts(text)]
        return float(record.reply in accepted)


def _listed_texts(cell: str) -> list[str]:
    """Returns the accepted answers that a table's cell lists as JSON, or none."""
    try:
        listed = json.loads(cell)
    except (ValueError, RecursionError):
        return []
    return listed if isinstance(listed, list) and all(isinstance(e, str) for e in listed) else []


EXACT_MATCH = ExactMatch()


class Regex:
    areno_plain_argument = True

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern, re.DOTALL)

    def __call__(self, record: RewardRecord) -> float:
        return float(bool(self._pattern.search(record.final_answer or "")))


class JsonSchema:
    """Gives 1 if the reply, bare or in one code fence, is JSON that fits the schema.

    `schema` is JSON text, or the path of a file.
    """

    areno_plain_argument = True

    def __init__(self, schema: str = "{}") -> None:
        from jsonschema.validators import validator_for
        from referencing import Registry

        content = json.loads(
            schema if schema.lstrip().startswith("{") else Path(schema).read_bytes()
        )
        kind = validator_for(content)
        kind.check_schema(content)
        self._validator = kind(content, registry=Registry())  # so that no $ref is fetched

    def __call__(self, record: RewardRecord) -> float:
        try:
            return float(self._validator.is_valid(json_in(record.reply)))
        except (ValueError, RecursionError):
            return 0.0


def json_in(reply: str) -> Any:
    """Parses a reply that is JSON, bare or in one code fence."""
    fenced = _FENCED.fullmatch(reply.strip())
    return json.loads(fenced[1] if fenced else reply, parse_constant=_refuse)


def _refuse(constant: str) -> Any:
    raise ValueError(f"{constant} is not JSON")


class Length:
    """Gives 1 for a response of up to `tokens` tokens, and falls to 0 at twice as many."""

    areno_plain_argument = True

    def __init__(self, tokens: str) -> None:
        self._tokens = int(tokens)
        if self._tokens < 1:
            raise ValueError("give a number of tokens above 0")

    def __call__(self, record: RewardRecord) -> float:
        return min(1.0, max(0.0, 2 - len(record.response_tokens) / self._tokens))
