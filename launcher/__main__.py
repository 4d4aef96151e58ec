"""`python -m launcher` and `retorta`."""

import gc
import io
import sys

from launcher.locations import forget_working_folder


def main() -> int:
    forget_working_folder()
    _print_any_text()
    gc.set_threshold(50_000)  # collections during imports would take a tenth of a submission
    from launcher import cli  # only now: a file in the working folder could have shadowed its imports

    return cli.main(sys.argv[1:])


def _print_any_text() -> None:
    """Old login nodes have ASCII or Latin-1 locales, where printing a user's text would end in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.encoding == "ascii":
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        elif sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")


if __name__ == "__main__":
    sys.exit(main())
