"""This helper finds the Triton kernels in the source of areno-kernels."""

import ast
from pathlib import Path

from areno_kernels import gpu


def every_kernel():
    """What the source launches, by the name that it is given to `launch` or a wrapper under."""
    found = set()
    for path in Path(gpu.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        functions = [n for n in nodes if isinstance(n, ast.FunctionDef)]
        jitted = {
            f.name for f in functions if "triton.jit" in "".join(map(ast.unparse, f.decorator_list))
        }
        passed = {ast.unparse(n.args[0]) for n in nodes if isinstance(n, ast.Call) and n.args}
        found |= {f"{gpu.__name__}.{path.stem}.{name}" for name in jitted & passed}
    return found
