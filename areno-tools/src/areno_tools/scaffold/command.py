"""`areno plugins new`, which writes a plugin's package from the files in `templates/`."""

import keyword
import re
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import click

from areno.internal import installed
from areno.plugin import API_VERSION, ArenoError, staged

# The hook that each `--kind` uses, without the `areno_` prefix.
PLUGIN_KINDS = {
    "algorithm": "algorithms",
    "loss": "losses",
    "model": "model_adapters",
    "tool-parser": "tool_parsers",
    "reward": "rewards",
}


@click.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(list(PLUGIN_KINDS)), required=True, help="What it adds.")
def new(name: str, kind: str) -> None:
    """Write a plugin's package, with its tests, into the new folder NAME."""
    offered = write_plugin(Path(name), kind)
    click.echo(f"Wrote {name}/, which offers the {kind} '{offered}'.")
    click.echo(f"Next: pip install -e '{Path(name).resolve()}[test]' && pytest {name}")


def write_plugin(folder: Path, kind: str) -> str:
    """Writes a plugin's package into `folder`, and returns the name that the plugin offers."""
    import jinja2

    if not re.fullmatch(r"(?!areno[-_]\d)[a-z][a-z0-9]*([-_][a-z0-9]+)*", name := folder.name):
        raise ArenoError(f"'{name}' cannot name a package. Use lower-case words, as in my-idea.")
    package, module, hook = name.replace("-", "_"), kind.replace("-", "_"), PLUGIN_KINDS[kind]
    short = package.removeprefix("areno_")
    title = short.title().replace("_", "")
    offered = f"{title}ForCausalLM" if kind == "model" else short
    if folder.exists():
        raise ArenoError(f"{folder} exists, and is left as it is. Choose another name.")
    is_reserved = keyword.iskeyword(package) or find_spec(package) or any(distributions(name=name))
    if is_reserved or offered in installed().names(hook):
        raise ArenoError(
            f"The name '{name}' is taken by Python, a package or a plugin. Choose another."
        )

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("areno_tools.scaffold"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    facts = {"name": name, "package": package, "module": module, "kind": kind, "hook": hook}
    facts |= {"offered": offered, "title": title, "api_version": str(API_VERSION)}
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{package}/__init__.py": "hooks.py",
        f"src/{package}/{module}.py": f"{module}.py",
        f"tests/test_{package}.py": f"test_{module}.py",
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder) as draft:
        for path, template in files.items():
            text = templates.get_template(f"{template}.jinja").render(facts)
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")
    return offered
