"""A full disk or quota, which torch, safetensors and tokenizers each report as an error of their own."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def full_disk_as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        for number in _FULL:
            if getattr(error.__context__, "errno", None) == number or f"(os error {number})" in str(error):
                raise OSError(number, os.strerror(number)) from error
        raise
