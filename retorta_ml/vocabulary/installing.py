"""Putting a growth into a transformers tokenizer."""

import copy
from typing import TYPE_CHECKING, TypeVar

from tokenizers import Tokenizer

from retorta_ml.vocabulary.result import Growth

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_Wrapper = TypeVar("_Wrapper", bound="TokenizersBackend")
# They describe the old vocabulary, and saving would copy them or write them into the config.
_STALE = ("vocab_file", "merges_file", "tokenizer_file", "vocab", "merges", "vocab_size")


def install(tokenizer: _Wrapper, growth: Growth) -> _Wrapper:
    """A grown copy of `tokenizer`, of the same class and with the same settings."""
    backend = Tokenizer.from_str(growth.tokenizer_json)
    old_size = backend.get_vocab_size(with_added_tokens=True) - len(growth.parts)
    if old_size != len(tokenizer):
        raise ValueError(f"the growth extends {old_size:,} tokens, but the tokenizer has {len(tokenizer):,}")
    grown = copy.deepcopy(tokenizer)
    # Growth changes only the model, which is also all that a class's constructor takes from a saved file.
    grown.backend_tokenizer.model = backend.model
    grown.backend_tokenizer.encode_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens
    for name in _STALE:
        grown.init_kwargs.pop(name, None)
    if getattr(grown, "vocab_file", None):
        grown.vocab_file = None
    return grown
