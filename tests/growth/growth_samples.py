"""Tiny tokenizers of each kind, trained on English, and made-up Portuguese to grow them on."""

import functools
import json
import math
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

ENGLISH = """The old ferry leaves the harbour at seven, and the keeper of the lighthouse watches it go.
Nobody in the village remembers a quieter winter. A dozen boxes of jam, five bags of flour and 3 quick
letters came over on Monday; the rest will follow when the weather turns. Is that so? Every answer raises
another question, and the children write them all down in a notebook: 0 1 2 4 5 6 7 8 9."""
PORTUGUESE = """não informações coração então também você está são manhã irmã público país saúde órgão ações
a o de que para com uma os as muito quando depois cidade trabalho janela menina palavra caminho pergunta
resposta canção lições atenção estação pão mãe avô café português amanhã número música história família"""
BPE_KINDS = ["byte_level", "ignore_merges", "byte_fallback", "unsplit_legacy", "bpe_with_unknown"]
KINDS = [*BPE_KINDS, "unigram", "unigram_fallback", "wordpiece"]
MENDABLE_KINDS = ["bpe_with_unknown", "unigram", "wordpiece"]
LATE_SPECIALS = ["<|start|>", "<|end|>"]


def portuguese(count, seed=0):
    rng, words = random.Random(seed), PORTUGUESE.split()
    return [" ".join(rng.choices(words, k=rng.randint(3, 12))) + rng.choice(".?,") for _ in range(count)]


def noise(count, seed):
    """Words, fragments, odd spacing, digits, special tokens and characters that no corpus here has."""
    rng = random.Random(seed)
    bits = [
        *PORTUGUESE.split(),
        *ENGLISH.split(),
        *LATE_SPECIALS,
        *"aaãçõ#.,12\n\t語🙂",
        "##",
        "  ",
        *" " * 60,
    ]
    return ["".join(rng.choices(bits, k=rng.randint(1, 20))) for _ in range(count)]


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def grown(growth):
    return Tokenizer.from_str(growth.tokenizer_json)


def expand(new_ids, old, growth):
    size = old.get_vocab_size()
    return [part for index in new_ids for part in ([index] if index < size else growth.parts[index - size])]


def edited(tokenizer, **model_settings):
    spec = json.loads(tokenizer.to_str())
    spec["model"].update(model_settings)
    return Tokenizer.from_str(json.dumps(spec))


def tiny(kind):
    return Tokenizer.from_str(_trained(kind))


@functools.cache
def _trained(kind):
    if kind in ("byte_level", "ignore_merges"):
        tokenizer = _byte_level(ignore_merges=kind == "ignore_merges")
    elif kind == "wordpiece":
        tokenizer = _wordpiece()
    elif kind.startswith("unigram"):
        tokenizer = _unigram(byte_fallback=kind == "unigram_fallback")
    else:
        tokenizer = _sentencepiece_bpe(kind)
    tokenizer.add_special_tokens(LATE_SPECIALS)
    return tokenizer.to_str()


def _train(tokenizer, **settings):
    tokenizer.train_from_iterator(ENGLISH.splitlines(), trainers.BpeTrainer(show_progress=False, **settings))


def _byte_level(ignore_merges):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>"]
    _train(tokenizer, vocab_size=330, initial_alphabet=alphabet, special_tokens=specials)
    return tokenizer


def _english_pieces():
    """From BPE, as the trainers for Unigram and WordPiece give another vocabulary on each run."""
    vocabulary = _sentencepiece_bpe("bpe_with_unknown").get_vocab()
    return sorted(vocabulary, key=vocabulary.get)[3:]


def _wordpiece():
    pieces = [piece for piece in _english_pieces() if piece != "▁"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [piece.removeprefix("▁") for piece in pieces if piece[0] == "▁" or len(piece) == 1]
    tokens += [f"##{piece}" for piece in pieces if piece[0] != "▁"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(tokens[:5])
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _unigram(byte_fallback):
    specials, text = ["<pad>", "</s>", "<unk>"], "▁" + "▁".join(ENGLISH.split())
    scored = [(piece, math.log((1 + text.count(piece)) / len(text))) for piece in _english_pieces()]
    tokenizer = Tokenizer(models.Unigram([(token, 0.0) for token in specials] + scored, unk_id=2))
    tokenizer.add_special_tokens(specials)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    if not byte_fallback:
        return tokenizer
    pieces = json.loads(tokenizer.to_str())["model"]["vocab"] + [[f"<0x{b:02X}>", 0.0] for b in range(256)]
    tokenizer.decoder = _fallback_decoder()
    return edited(tokenizer, vocab=pieces, byte_fallback=True)


def _sentencepiece_bpe(kind):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    _train(tokenizer, vocab_size=110, special_tokens=["<unk>", "<s>", "</s>"])
    if kind == "bpe_with_unknown":
        return tokenizer
    vocabulary = tokenizer.get_vocab()
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    tokenizer = edited(tokenizer, vocab=vocabulary, byte_fallback=True)
    tokenizer.decoder = _fallback_decoder()
    if kind == "byte_fallback":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def _fallback_decoder():
    return decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
