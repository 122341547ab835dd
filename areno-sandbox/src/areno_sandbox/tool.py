"""A Python tool for agents."""

from areno_sandbox.sandbox import Sandbox

_LONGEST_RESULT, _GAP = 4000, "\n[...]\n"
_SANDBOX = Sandbox()  # so an agent that imports the tool does not start where there is none


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls."""
    outcome = _SANDBOX.run(str(code), shows_value=True)
    ending = (
        outcome.limit
        or outcome.errors
        or f"It ended with status {outcome.status}." * bool(outcome.status)
    )
    text = "\n".join(filter(None, map(str.strip, (outcome.output, ending))))
    if len(text) > _LONGEST_RESULT:
        kept = (_LONGEST_RESULT - len(_GAP)) // 2
        return text[:kept] + _GAP + text[-kept:]
    return text or "It printed nothing."


PYTHON_TOOL = {
    "type": "function",
    "function": {
        "name": "python",
        "description": python.__doc__,
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string"}},
            "required": ["code"],
        },
    },
}
