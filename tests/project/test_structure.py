"""The source and the tests keep to the project's rules of structure."""

import re

from areno.base.plugins.registry import hints, installed


def test_cores_code_names_no_model_or_algorithm(root):
    names = [*installed().names("algorithms"), "qwen", "smollm", "llama(?!3)"]
    assert hints()["default_algorithm"] in names
    pattern = re.compile(rf"\b({'|'.join(names)})\b", re.IGNORECASE)
    files = (root / "areno-core/src").rglob("*.py")
    assert [str(path) for path in files if pattern.search(path.read_text())] == []
