"""The `areno` command starts here. It imports the rest only once Ctrl-C can be caught."""

import os
import sys

# `python -m` puts the working folder first on the path. Python has loaded the two above already.
if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]

import traceback
from typing import Any


def main() -> None:
    try:
        # A file that took the number of a closed stdout would get everything that is printed.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
        sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
        sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
        from areno.cli.main import main

        sys.excepthook = _print_without_secrets
        main(prog_name="areno")
    except KeyboardInterrupt:
        sys.exit("\nAborted!")


def _print_without_secrets(*error: Any) -> None:
    from areno.base.secrets import quoted_error

    print(quoted_error("".join(traceback.format_exception(*error))), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
