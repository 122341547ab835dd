"""These helpers write the source of a plugin module."""

HEAD = "from areno.plugin import hookimpl, lazy\n@hookimpl\n"


def offering(hook, name, target="math:sqrt"):
    return f"{HEAD}def {hook}():\n    return {{'{name}': lazy('{target}')}}\n"
