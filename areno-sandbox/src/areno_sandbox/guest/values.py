"""Values as JSON, for the pipes between a program and its tests.

Only plain data is copied, and a subclass arrives as its base. So no method of the program's, such
as an `__eq__` that is always true, runs beside the tests. Any other object becomes a reference.
"""

import sys
from collections import deque
from collections.abc import Callable

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_BINARY = {kind.__name__: kind for kind in (bytes, bytearray)}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, dict, list, tuple, set)}
# Each of these is rebuilt from its text: by its module, its class and any method that parses.
_FROM_TEXT = {
    "complex": ("builtins", ""),
    "Decimal": ("decimal", ""),
    "Fraction": ("fractions", ""),
    "datetime": ("datetime", "fromisoformat"),
    "date": ("datetime", "fromisoformat"),
    "time": ("datetime", "fromisoformat"),
}


def encoded(value: object, reference_to: Callable[[object], int]) -> object:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [[encoded(each, reference_to) for each in pair] for pair in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encoded(each, reference_to) for each in value]]
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
    if isinstance(value, type) and any(value is kind for kind in _TYPES.values()):
        return ["type", value.__name__]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    for name, (module, _) in _FROM_TEXT.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return [name, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encoded(value.tolist(), reference_to)
    return ["reference", reference_to(value)]


def decoded(data: object, referred_to: Callable[[int], object]) -> object:
    match data:
        case None | int() | float() | str():
            return data
        case ["dict", list(pairs)]:
            return {decoded(key, referred_to): decoded(each, referred_to) for key, each in pairs}
        case [str(name), list(items)] if name in _COLLECTIONS:
            return _COLLECTIONS[name](decoded(each, referred_to) for each in items)
        case [str(name), str(digits)] if name in _BINARY:
            return _BINARY[name].fromhex(digits)
        case ["type", str(name)]:
            return _TYPES[name]
        case ["range", list(bounds)]:
            return range(*bounds)
        case [str(name), str(text)] if name in _FROM_TEXT:
            module, parser = _FROM_TEXT[name]
            kind = getattr(__import__(module), name)
            return getattr(kind, parser, kind)(text)
        case ["reference", int(number)]:
            return referred_to(number)
    raise ValueError("This is no value.")
