"""Fuzzes one of our parsers with atheris: `fuzz.py TARGET [SECONDS]`.

An input that breaks the parser is written to build/fuzz/.
"""

import sys
from pathlib import Path

import atheris


def main():
    from helpers.parser_targets import TARGETS

    name, seconds = sys.argv[1], (sys.argv[2:] or ["180"])[0]
    target, folder = TARGETS[name], Path("build/fuzz", name)
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(target.examples):
        (corpus / str(number)).write_text(example)
        target.check(example)  # so that every module is loaded
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    options = {"max_total_time": seconds, "dict": folder / "words", "artifact_prefix": f"{folder}/"}
    flags = [
        f"-{key}={value}" for key, value in (options | {"timeout": 10, "max_len": 2000}).items()
    ]
    atheris.Setup(
        [sys.argv[0], str(corpus), *flags], lambda data: target.check(data.decode(errors="replace"))
    )
    atheris.Fuzz()


if __name__ == "__main__":
    packages = [
        "areno",
        "areno_serve",
        *(f"areno_models_{n}" for n in ("llama", "qwen", "gemma", "bailing")),
    ]
    with atheris.instrument_imports(include=packages, enable_loader_override=False):
        main()
