"""A Python tool for agents."""

from areno_sandbox.sandbox import Sandbox

_LONGEST_RESULT = 4000
_SANDBOX = Sandbox()  # so an agent that imports the tool does not start where there is none


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls."""
    outcome = _SANDBOX.run(str(code), shows_value=True)
    text = "\n".join(filter(None, map(str.strip, (outcome.output, outcome.errors, outcome.limit))))
    if len(text) > _LONGEST_RESULT:
        return f"{text[: _LONGEST_RESULT // 2]}\n[...]\n{text[-_LONGEST_RESULT // 2 :]}"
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
