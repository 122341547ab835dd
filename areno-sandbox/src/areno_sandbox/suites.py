"""A row's tests, read from the layouts of MBPP, HumanEval, APPS and CodeContests."""

import ast
import builtins
import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from areno.plugin import ArenoError, Row

_CASE_COLUMNS = ["input_output", "tests", "test_cases"]
_CASE_COLUMNS += ["public_tests", "private_tests", "generated_tests"]
# Tests use these without importing them, and must not get them from the program.
_USUAL_IMPORTS = {
    name: f"from {module} import {name}"
    for module, names in {
        "collections": "Counter OrderedDict defaultdict deque",
        "datetime": "date datetime",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "math": "inf isclose nan",
    }.items()
    for name in names.split()
} | {"np": "import numpy as np", "numpy": "import numpy"}
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?""")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PREPARATIONS = (*_DEFINITIONS, ast.Assign)
_IMPORT = re.compile(r"^(?:import|from(?= \S+ import)) (\w+)", re.MULTILINE)
_CALLER = """
import json
def _returns(case):
    arguments, expected = json.loads(case)
    function = Solution().{0} if Solution else {0}
    result = json.loads(json.dumps(function(*arguments)))
    return result == expected or [result] == expected
"""


@dataclass(frozen=True)
class Calls:
    """Tests that call the program's functions."""

    steps: list[tuple[str, bool]]  # statements, each with whether it is a test
    names: list[str]  # what they take from the program
    preamble: str = ""  # the start of the program, as the prompt gave it

    @property
    def count(self) -> int:
        return sum(is_test for _, is_test in self.steps)

    @property
    def packages(self) -> set[str]:
        """Returns what they import from outside the standard library."""
        sources = [self.preamble, *(source for source, _ in self.steps)]
        imported = {name for source in sources for name in _IMPORT.findall(source)}
        return imported - sys.stdlib_module_names


@dataclass(frozen=True)
class Cases:
    """Tests that run the program on an input, and compare what it prints."""

    pairs: list[tuple[str, str]]


def suite_of(row: Row) -> Calls | Cases:
    found: Calls | Cases
    if row.get("test_list"):
        setup = [*listed(row, "test_imports"), row.get("test_setup_code") or ""]
        found = _assertions(setup, listed(row, "test_list"))
    elif row.get("test") and row.get("entry_point"):
        found = _checked_candidate(row)
    else:
        found = _cases(row)
    if not (found.count if isinstance(found, Calls) else found.pairs):
        raise ArenoError(
            "the row has no tests. Give 'test_list', a list of assert statements; or 'test' and "
            """'entry_point'; or 'tests', a list like [{"input": "1 2", "output": "3"}]."""
        )
    return found


def listed(row: Row, key: str) -> list[Any]:
    value = _structured(row.get(key) or [])
    return value if isinstance(value, list) else [value]


def _structured(value: Any) -> Any:
    """Reads a table's cell that holds JSON, or a Python literal."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:  # `datasets` writes a list as NumPy prints it, without commas
            literal = _STRING.sub(lambda text: text[1] + "," * bool(text[2]), value.strip())
        try:
            return ast.literal_eval(literal)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ArenoError("a cell of its tests is neither JSON nor a Python list.") from None
    return value


def parsed(source: Any, what: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return ast.parse(source)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ArenoError(f"{what} is not Python: {error}.") from None


def _assertions(setup: list[Any], tests: list[Any]) -> Calls:
    trees = [parsed(each, "a test") for each in (*setup, *tests)]
    if not all(any(isinstance(n, ast.Assert) for n in ast.walk(t)) for t in trees[len(setup) :]):
        raise ArenoError("each entry of 'test_list' must have an assert statement.")
    tests = [*map(_with_calls, tests, trees[len(setup) :])]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - {*_bound(nodes)}
    owners = (node.value for node in nodes if isinstance(node, ast.Attribute))
    modules = {each.id for each in owners if isinstance(each, ast.Name)} & sys.stdlib_module_names
    imports = _USUAL_IMPORTS | {name: f"import {name}" for name in modules}
    # A program replaces no built-in of the tests, unless that is the function that they test.
    names = free - imports.keys() - vars(builtins).keys() or free & _first_called(trees[-1])
    if not names:
        raise ArenoError("its tests use nothing that a program could define.")
    setup = [*(imports[name] for name in sorted(free & imports.keys() - names)), *setup]
    return Calls(
        [(each, False) for each in setup] + [(each, True) for each in tests], sorted(names)
    )


def _with_calls(test: str, tree: ast.Module) -> str:
    """Calls each function that a test only defines, as pytest would."""
    defined = (each.name for each in tree.body if isinstance(each, ast.FunctionDef))
    return "\n".join([test, *(f"{name}()" for name in defined if not _mentions(tree, {name}))])


def _first_called(tree: ast.AST) -> set[str]:
    """Returns the name of the function that is called first: the leftmost of the innermost."""
    if inner := next(filter(None, map(_first_called, ast.iter_child_nodes(tree))), None):
        return inner
    return (
        {tree.func.id} if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) else set()
    )


def _bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, (*_DEFINITIONS, ast.alias)):
            yield (getattr(node, "asname", None) or node.name).partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg


def _checked_candidate(row: Row) -> Calls:
    """HumanEval's `test` defines `check(candidate)`, whose statements are the tests."""
    name, body = str(row["entry_point"]), parsed(row["test"], "'test'").body
    checks = [each for each in body if isinstance(each, ast.FunctionDef) and each.name == "check"]
    if not (checks and checks[-1].args.args and name.isidentifier()):
        raise ArenoError("'test' must define check(candidate), and 'entry_point' name a function.")
    candidate = checks[-1].args.args[0].arg
    others = [each for each in body if each not in checks and not _mentions(each, {"check"})]
    steps = [(ast.unparse(each), False) for each in others] + [(f"{candidate} = {name}", False)]
    helpers = (each for each in (*others, *checks[-1].body) if isinstance(each, ast.FunctionDef))
    testers = {candidate} | {each.name for each in helpers if _may_fail(each, {candidate})}
    steps += [
        (ast.unparse(each), _may_fail(each, testers) and not isinstance(each, _PREPARATIONS))
        for each in checks[-1].body
    ]
    try:
        parsed(preamble := row.get("prompt"), "")
    except ArenoError:  # it is an instruction, and no code
        preamble = ""
    return Calls(steps, [name], str(preamble))


def _may_fail(statement: ast.stmt, testers: set[str]) -> bool:
    asserts = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
    can_fail = any(not isinstance(each.test, ast.Constant) for each in asserts)
    return can_fail or _mentions(statement, testers)


def _mentions(tree: ast.AST, names: set[str]) -> bool:
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(tree))


def _cases(row: Row) -> Calls | Cases:
    tables = [table for key in _CASE_COLUMNS for table in _tables(_structured(row.get(key) or []))]
    tables += [{key: listed(row, key) for key in ("inputs", "outputs")}] if "outputs" in row else []
    if not all(isinstance(table, dict) for table in tables):
        raise ArenoError(
            "each test must have an 'input' and an 'output'. Asserts go in 'test_list'."
        )
    pairs = [pair for table in tables for pair in _pairs(table)]
    if name := next((str(table["fn_name"]) for table in tables if table.get("fn_name")), None):
        parsed(caller := _CALLER.format(name), "'fn_name'")
        tests = [(f"assert _returns({json.dumps(pair)!r})", True) for pair in pairs]
        return Calls([(caller, False), *tests], [name, "Solution"], "from typing import *")
    return Cases([(_as_text(given), _as_text(expected)) for given, expected in pairs])


def _tables(column: Any) -> list[Any]:
    """A column is one table of all the inputs and outputs, or lists each test by itself."""
    if not isinstance(column, list):
        return [column]
    return [
        {"inputs": [each["input"]], "outputs": [each["output"]]}
        if isinstance(each, dict) and {"input", "output"} <= each.keys()
        else each
        for each in column
    ]


def _pairs(table: dict[str, Any]) -> Iterable[tuple[Any, Any]]:
    inputs, outputs = (table.get(f"{key}s", table.get(key)) for key in ("input", "output"))
    if inputs is None or outputs is None:
        raise ArenoError("each test must have an 'input' and an 'output'.")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        return [(inputs, outputs)]
    if len(inputs) != len(outputs):
        raise ArenoError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs.")
    return zip(inputs, outputs, strict=True)


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
