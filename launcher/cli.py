"""The command line: parse, and hand over to the verb's module."""

import os
import sys

from launcher.commands.parser import make_parser, split_verb
from launcher.credentials import hide_secrets
from launcher.errors import RequestError
from launcher.text import printable


def main(argv: list[str]) -> int:
    try:
        return _dispatch(argv or ["--help"])
    except RequestError as error:
        print(f"retorta: {printable(hide_secrets(str(error)), keep_lines=True)}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # as after an upgrade
        fix = "run `./retorta env +cluster=NAME` again, or install it with pip"
        print(f"retorta: {sys.prefix} lacks the package {error.name}: {fix}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `retorta logs NAME | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"retorta: {error}: check that path, its permissions and its disk.", file=sys.stderr)
        return 2
    except Exception as error:
        if _follows_interrupt(error):
            return 130
        raise


def _follows_interrupt(error: BaseException | None) -> bool:
    """OmegaConf, for one, fails in its own clean-up when Ctrl-C comes at the wrong moment."""
    return isinstance(error, KeyboardInterrupt) or (error is not None and _follows_interrupt(error.__context__))


def _dispatch(argv: list[str]) -> int:
    """What follows `--` is the user's own command, and is never parsed."""
    end = argv.index("--") if "--" in argv else len(argv)
    verb, words = split_verb([word for word in argv[:end] if word != "--remote"])
    own_command = argv[end + 1 :]
    if "--remote" in argv[:end]:
        from launcher.commands import remote  # slow to import

        return remote.main(verb, words, own_command)
    args = make_parser(verb).parse_intermixed_args(words)
    if hasattr(args, "own_command"):
        args.own_command = own_command
    elif own_command:
        raise RequestError(f"{verb} takes no command after --: drop it.")
    return int(args.main(args))
