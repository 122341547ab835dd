"""`--reward code` gives the share of a row's tests that the reply's Python passes."""

import math
import time
from dataclasses import asdict
from itertools import starmap
from typing import Any

from pydantic import ValidationError

from areno.plugin import ArenoError, RewardRecord
from areno_sandbox.replies import module_in, script_in
from areno_sandbox.sandbox import Limits, Sandbox, last_line
from areno_sandbox.suites import Calls, Cases, suite_of

_TOLERANCE = 1e-6
# All of a row's cases get this many times the limit of one, which stays within a reward's time-out.
_CASES_FACTOR = 8


class CodeReward:
    areno_plain_argument = True

    def __init__(self, limits: str = "") -> None:
        pairs = (each.partition("=") for each in limits.split(",") if each.strip())
        try:
            given = Limits.model_validate({key.strip(): value.strip() for key, _, value in pairs})
        except ValidationError as error:
            fault = error.errors()[0]
            raise ArenoError(
                f"{fault['loc'][0]}: {fault['msg']}. Write any of its limits as "
                "code=seconds=5,memory_mb=1024,packages=false."
            ) from None
        self._sandbox = Sandbox(given)

    def areno_check(self, record: RewardRecord) -> None:
        suite = suite_of(record.source_record)
        if isinstance(suite, Calls) and suite.packages and not self._sandbox.limits.packages:
            raise ArenoError(
                f"its tests import {min(suite.packages)}. Give --reward code=packages=true."
            )

    def __call__(self, record: RewardRecord) -> dict[str, Any]:
        suite = suite_of(record.source_record)
        if isinstance(suite, Calls):
            count, code = suite.count, module_in(record.reply, suite)
            passed, failure = self._sandbox.check(code, asdict(suite))
        else:
            count = len(suite.pairs)
            passed, failure = self._run_cases(script_in(record.reply), suite)
        details = {"failure": failure} if failure else {}
        return {"score": passed / count, "solved": passed == count, **details}

    def _run_cases(self, code: str, cases: Cases) -> tuple[int, str]:
        seconds = _CASES_FACTOR * self._sandbox.limits.seconds
        deadline, failures = time.monotonic() + seconds, []
        for number, (given, expected) in enumerate(cases.pairs, 1):
            outcome = self._sandbox.run(code, given)
            if outcome.limit or time.monotonic() > deadline:
                return 0, outcome.limit or f"Its tests took more than {seconds} s together."
            if outcome.status:
                failures.append(f"Test {number}: {last_line(outcome.errors) or 'It failed.':.300}")
            elif not _is_same_output(outcome.output, expected):
                failures.append(f"Test {number}: It printed {outcome.output[:100]!r}.")
        return len(cases.pairs) - len(failures), next(iter(failures), "")


def _is_same_output(printed: str, expected: str) -> bool:
    words = printed.split(), expected.split()
    return len(words[0]) == len(words[1]) and all(starmap(_is_same_word, zip(*words, strict=True)))


def _is_same_word(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False
