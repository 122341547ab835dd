"""Handling of a flag that is given twice, where click would silently keep the last value."""

import itertools
import re
from collections.abc import Iterator

import click

_LIST = re.compile(
    r"lora_(target_modules|modules_to_save|trainable_tokens)|(prompt|response|answer)_key"
)
_INPUT = re.compile(r"(?!save_).*(_path|_fn)")

Given = tuple[click.Option | None, list[str]]  # an option and its words, or any other word


def without_repeats(command: click.Command, args: list[str]) -> list[str]:
    """A further dataset becomes a --mix, and lists are joined. A second file is refused, since no
    command would read both. Otherwise the last value holds, and a line says so."""
    has_mix = any(each.name == "mix" for each in command.params)
    seen: dict[click.Option, list[str]] = {}
    result: list[list[str]] = []
    for option, words in _split(command, args):
        earlier = seen.get(option) if option and not option.multiple else None
        if not (option and earlier) or earlier == words:
            pass
        elif option.name == "dataset_path" and has_mix:
            if (mix := ["--mix", *words[1:]]) not in result:
                click.echo(
                    f"A further {words[0]} is read as --mix, in place of any mix in a recipe.",
                    err=True,
                )
                result.append(mix)
            continue
        elif _LIST.fullmatch(str(option.name)):
            words = [words[0], ",".join([*earlier[1:], *words[1:]])]
        elif _INPUT.fullmatch(str(option.name)):
            raise click.UsageError(f"{words[0]} is given twice, and takes one value. Keep one.")
        elif not all(map(_is_plain, (*words[1:], *earlier[1:]))):
            click.echo(f"{words[0]} is given twice, and the last one holds.", err=True)
        else:
            click.echo(f"{' '.join(words)} replaces {' '.join(earlier)}.", err=True)
        if option:
            seen[option] = words
        result.append(words)
    return [word for words in result for word in words]


def _is_plain(value: str) -> bool:
    """Any text but a number may be a secret, and is not repeated."""
    return bool(re.fullmatch(r"[\d.]{1,7}(e-?\d+)?", value))


def _split(command: click.Command, args: list[str]) -> Iterator[Given]:
    options = {
        name: each
        for each in command.params
        if isinstance(each, click.Option)
        for name in (*each.opts, *each.secondary_opts)
    }
    words = iter(args)
    for word in words:
        name, is_joined, value = word.partition("=")
        if word == "--":
            yield None, [word, *words]
        elif not (option := options.get(name)) or option.is_flag:
            yield option, [word]
        else:
            yield option, [name, value] if is_joined else [name, *itertools.islice(words, 1)]
