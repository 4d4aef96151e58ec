"""`python -m launcher` and `retorta`."""

import gc
import sys

from launcher.locations import forget_working_folder


def main() -> int:
    forget_working_folder()
    gc.set_threshold(50_000)  # collections during imports would take a tenth of a submission
    from launcher import cli  # only now: a file in the working folder could have shadowed its imports

    return cli.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
