"""How much a data file may ask of the machine that reads it."""

from launcher.api import RequestError

MB = 2**20
MAX_ROW_SIZE = 16 * MB
MAX_NESTING = 100
MAX_EXPANSION = 200
FREE_EXPANSION_SIZE = 64 * MB  # a small file with one context on every row may well pack tighter
MAX_WORKBOOK_SIZE = 256 * MB  # unpacked; a workbook's texts cannot be streamed
SAMPLE_ROWS = 1000
HEADER_ROWS = 50
LARGE_LOSS = 0.05  # the share of the tokens from which cutting and dropping is warned of


def describe_share(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{share:.1%}"


def row_too_large(place: str) -> RequestError:
    return RequestError(
        f"{place}: the row is over the limit of {MAX_ROW_SIZE // MB} MB; "
        "split it, or look for a missing quote or line break."
    )


def check_expansion(path: object, packed_size: int, unpacked_size: int) -> None:
    if unpacked_size > max(FREE_EXPANSION_SIZE, MAX_EXPANSION * packed_size):
        raise RequestError(
            f"{path} expands to over {MAX_EXPANSION} times its size, which is the limit: "
            "if it really holds data, save it without compression."
        )
