"""The tools that a request offers. A chat template knows only functions, so each becomes one."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from areno_serve.conversation import Function
from areno_serve.errors import ApiError

MAX_TOOLS = 512
CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
_DEFAULT_NAMESPACE = "functions"  # OpenAI's models call these tools by their bare names


def function_name(name: str, namespace: str | None = None) -> str:
    """Returns the name by which the model calls a tool."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}.{name}"


def custom_input(arguments: str) -> str:
    """Returns a custom tool's text, from the JSON arguments of a call. Arguments of another form
    are passed on as they are, so that the tool can tell the model what is wrong."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


@dataclass(frozen=True)
class Tool:
    function: Function  # what the model is shown
    name: str  # the client's own, without the namespace
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


class Toolset:
    """A request lists its tools, and its history may then add and withdraw some."""

    def __init__(self) -> None:
        self.notes: set[str] = set()  # for the log: what was offered and cannot be used
        self._tools: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    @property
    def functions(self) -> list[Function]:
        return [tool.function for name, tool in self._tools.items() if name not in self._withdrawn]

    def add(self, tool: Tool, callers: Collection[str] | None, may_replace: bool) -> None:
        """Offers `tool` to the model, unless its allowed `callers` exclude the model itself."""
        name = tool.function.name
        if name in self._tools and not may_replace:
            raise ApiError("Two tools have the same name.", "tools")
        if callers and "direct" not in callers:
            self.notes.add("Not used: a tool that only the provider's code execution may call")
            return
        self._tools[name] = tool
        self.restore(name)
        if len(self._tools) > MAX_TOOLS:
            raise ApiError(f"A request may have {MAX_TOOLS} tools in all.", "tools")

    def withdraw(self, name: str) -> None:
        self._withdrawn.add(name)

    def restore(self, name: str) -> None:
        self._withdrawn.discard(name)

    def names_in(self, namespace: str) -> list[str]:
        return [name for name, tool in self._tools.items() if tool.namespace == namespace]

    def keep_only(self, names: Collection[str]) -> None:
        self._withdrawn.update(name for name in self._tools if name not in names)
