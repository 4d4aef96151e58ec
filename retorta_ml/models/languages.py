"""The language codes by which NLLB, mBART and M2M100 are told what they read and what they must write. No torch."""

import re
from typing import Any

from launcher.api import Data, RequestError, suggest
from retorta_ml.models.locate import ModelFiles

_KEYS = {"src_lang": "source_lang", "tgt_lang": "target_lang"}
_EXAMPLES = {"nllb": ("eng_Latn", "por_Latn"), "mbart": ("en_XX", "pt_XX"), "m2m100": ("en", "pt")}
_CODE = re.compile(r'"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})"|"__([a-z]{2,3})__"')
_LISTS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json")


def languages_for(files: ModelFiles, data: Data) -> dict[str, str]:
    """As its tokenizer takes them."""
    given = {own: code for own, key in _KEYS.items() if (code := getattr(data, key))}
    return given if _examples(files) else {}


def check_languages(files: ModelFiles, data: Data, label: str, *, may_lack: bool = False) -> None:
    """A model that an earlier run has tuned knows its two languages."""
    given = {key: code for key in _KEYS.values() if (code := getattr(data, key))}
    if not (examples := _examples(files)):
        if given and not may_lack:
            raise RequestError(f"{label} has no language codes, as NLLB and mBART have: drop data.{min(given)}.")
        return
    stored = files.tokenizer_config if files.tokenizer_config.get("tgt_lang") else {}
    if not all(key in given or stored.get(own) for own, key in _KEYS.items()):
        raise RequestError(
            f"{label} must be told the languages of prompts and responses: add them, as in "
            f"data.source_lang={examples[0]} data.target_lang={examples[1]}."
        )
    known = _codes(files) if given else set()
    for key, code in given.items():
        if len(known) > 2 and code not in known:
            nearest = [each for each in sorted(known) if each.lower().startswith(code.lower()[:3])]
            hint = f"did you mean {nearest[0]}?" if len(nearest) == 1 else suggest(code, known)
            raise RequestError(f"data.{key}={code} is no language code of {label}: {hint}")


def answer_in_target_language(model: Any, tokenizer: Any) -> None:
    """In the generation config, which is saved, so that transformers' own `generate` does too."""
    if not (code := getattr(tokenizer, "tgt_lang", None)):
        return
    ids = tokenizer(text_target="")["input_ids"]
    if tokenizer.unk_token_id in ids + tokenizer("")["input_ids"]:
        raise RequestError(f"The model lacks the language {tokenizer.src_lang} or {code}: check the two data. keys.")
    if ids[0] == tokenizer.eos_token_id:  # the first mBART's code ends an answer, and is what its decoder starts from
        model.generation_config.decoder_start_token_id = ids[-1]
    else:
        model.generation_config.forced_bos_token_id = ids[0]


def _examples(files: ModelFiles) -> tuple[str, str] | None:
    names = files.tokenizer_config.get("tokenizer_class"), files.config.get("tokenizer_class")
    kind = str(next(filter(None, names), files.config.get("model_type"))).lower().replace("_", "")
    found = next((codes for name, codes in _EXAMPLES.items() if kind.startswith(name)), None)
    return found if files.family == "seq2seq" else None


def _codes(files: ModelFiles) -> set[str]:
    for file in (files.tokenizer_folder / name for name in _LISTS):
        codes = set(map("".join, _CODE.findall(file.read_text(encoding="utf-8")))) if file.is_file() else set()
        if len(codes) > 2:
            return codes
    return set()
