"""The layouts of MBPP and HumanEval, whose rows get a prompt and a response."""

from collections.abc import Iterator
from contextlib import suppress

from areno.plugin import ArenoError, DataFile, Layout, Row, Rows
from areno_sandbox.suites import listed


class Mbpp(Layout):
    """A task's text does not name its function, so the prompt shows the first test. The others stay
    hidden, or a table of the expected results would pass."""

    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return {"task_id", "code", "test_list"} <= first.keys()

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        for row in rows:
            row["prompt"] = task = row.get("prompt") or row.get("text")
            with suppress(ArenoError):  # the reward will name this row as faulty
                tests = listed(row, "test_list")
                if isinstance(task, str) and tests and str(tests[0]) not in task:
                    row["prompt"] = f"{task}\nYour code should pass this test:\n{tests[0]}"
            yield _with_solution(row, row.get("code"))


class HumanEval(Layout):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return {"canonical_solution", "entry_point"} <= first.keys()

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        for row in rows:
            stub, body = row.get("prompt"), row.get("canonical_solution")
            yield _with_solution(row, body and isinstance(stub, str) and stub + body)


def _with_solution(row: Row, code: object) -> Row:
    if not (code and isinstance(code, str)):
        return row
    return {"response": "\n".join(["```python", *code.strip().splitlines(), "```"]), **row}
