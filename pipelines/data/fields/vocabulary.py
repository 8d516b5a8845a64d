"""A tokenizer of word pieces for some texts, and how much of a text a tokenizer knows."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .tokenizer import Tokenizer

_ROLES = ("pad", "unk", "cls", "sep", "mask")
_MOST_WORDS, _MOST_LETTERS = 30_000, 5000
_SAMPLED_TEXTS, _SAMPLED_LETTERS = 500, 1000  # the second is for each text


class Shares(NamedTuple):
    """The mean fractions of a text's letters that a tokenizer does not read as words."""

    unknown: float  # it has no token for them
    spelt: float  # it has tokens only for single letters or bytes


def word_pieces(tokens: Sequence[str], *, lower_case: bool = True) -> Tokenizer:
    """Returns BERT's tokenizer for a vocabulary, as a vocab.txt lists it."""
    ids = {token: number for number, token in enumerate(tokens)}
    special = {f"{role}_token": x for role in _ROLES if (x := f"[{role.upper()}]") in ids}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    markers = {role: [x := special[f"{role}_token"], ids[x]] for role in ("cls", "sep")}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[x], "content": x, "special": True, **flags} for x in special.values()
        ],
        "normalizer": {"type": "BertNormalizer", "lowercase": lower_case, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **markers},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return Tokenizer(json.dumps(definition), special)


def learnt_from(texts: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer of the words that recur in some texts, which spells all others.

    The library's own trainer breaks ties at random, so a run could not be repeated with it.
    """
    words = Counter(word for text in texts for word in words_in(text))
    letters = Counter(letter for word in words for letter in word)
    alphabet = sorted(sorted(letters, key=lambda x: (-letters[x], x))[:_MOST_LETTERS])
    recurring = sorted((x for x in words if words[x] > 1), key=lambda x: (-words[x], x))
    tokens = [f"[{role.upper()}]" for role in _ROLES] + alphabet + [f"##{x}" for x in alphabet]
    return word_pieces([*dict.fromkeys(tokens + recurring[:_MOST_WORDS])])


def words_in(text: str) -> list[str]:
    """Cuts a text as BERT's tokenizer does: in lower case, without accents, and at punctuation."""
    plain = unicodedata.normalize("NFD", text).lower()
    return plain.translate({ord(x): _in_a_word(x) for x in {*plain}}).split()


def _in_a_word(letter: str) -> str:
    kind = unicodedata.category(letter)
    is_mark = kind[0] == "P" or (kind[0] == "S" and letter.isascii())
    is_a_word = is_mark or unicodedata.name(letter, "").startswith("CJK")
    return "" if kind == "Mn" else f" {letter} " if is_a_word else letter


def sample_of(texts: Iterable[str]) -> list[str]:
    """Returns the beginnings of a few evenly spaced texts that are not empty."""
    filled = list(filter(None, texts))
    return [x[:_SAMPLED_LETTERS] for x in filled[:: len(filled) // _SAMPLED_TEXTS + 1]]


def shares(tokenizer: Tokenizer, texts: Iterable[str]) -> Shares:
    """Measures how little a tokenizer knows the words of some texts. Numbers do not count."""
    words = defaultdict[str, float](float)  # how much of a text each word is, summed over them
    for text in sample_of(texts):
        own = list(filter(None, ("".join(filter(_is_a_letter, x)) for x in text.split())))
        letters = sum(map(len, own))
        for word in own:
            words[word] += len(word) / letters
    unknown_ids, unknown, spelt = {*tokenizer.special_ids("unk_token")}, 0.0, 0.0
    for word, ids in zip(words, tokenizer.encode_all([f" {x}" for x in words]), strict=True):
        # A wide character is a syllable or a word, for which one token is no spelling.
        most_tokens = len(word) * (1.5 if unicodedata.east_asian_width(word[0]) == "W" else 0.75)
        if lost := sum(x in unknown_ids for x in ids):
            unknown += words[word] * lost / len(ids)
        elif len(ids) > max(2, most_tokens):
            spelt += words[word]
    total = sum(words.values()) or 1
    return Shares(unknown / total, spelt / total)


def _is_a_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"
