"""Runs a program as `python program.py` would."""

import _ast
import sys


def run(code: str, shows_value: bool, files: list[int]) -> None:
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        tree = compile(code, "<program>", "exec", _ast.PyCF_ONLY_AST)
        assert isinstance(tree, _ast.Module)
        ends_in_value = shows_value and tree.body and isinstance(tree.body[-1], _ast.Expr)
        last = _ast.Interactive([tree.body.pop()] if ends_in_value else [])
        exec(compile(tree, "<program>", "exec"), vars(module))
        exec(compile(last, "<program>", "single"), vars(module))
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)
