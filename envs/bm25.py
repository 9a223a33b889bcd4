"""BM25 as Lucene computes it with Anserini's English analyzer and defaults, over arrays that can be memory-mapped."""

import functools
import hashlib
import itertools
import math
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

K1, B = 0.9, 0.4
STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these they "  # noqa: SIM905
    "this to was will with".split()
)
BLOCK = 20_000  # documents whose postings are in memory at once while indexing

# Unicode's word boundaries (UAX 29). Lucene's older tables also count stars, suits and chess pieces as pictographs.
_MARKS = r"[\p{WB=Extend}\p{WB=Format}\u200d]*"
_LETTER, _DIGIT = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"\p{WB=Numeric}"
_JOINER = rf"(?:\p{{WB=ExtendNumLet}}{_MARKS})"
_RUN = (
    rf"(?:(?:{_LETTER}+{_MARKS}(?:[\p{{WB=MidLetter}}\p{{WB=MidNumLet}}']{_MARKS}(?={_LETTER}))?"
    rf"|{_DIGIT}+{_MARKS}(?:[\p{{WB=MidNum}}\p{{WB=MidNumLet}}']{_MARKS}(?={_DIGIT}))?)+"
    rf"|(?:\p{{WB=Katakana}}{_MARKS})+)"
)
_PICTOGRAPH = (
    r"[\p{Extended_Pictographic}\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2765-\u2767]"
)
_TOKEN = regex.compile(
    rf"[#*0-9]\ufe0f?\u20e3|{_JOINER}*{_RUN}(?:{_JOINER}+{_RUN})*{_JOINER}*"
    rf"|[\p{{Han}}\p{{Hiragana}}]{_MARKS}|(?:\p{{LB=SA}}{_MARKS})+|\p{{Regional_Indicator}}{{2}}"
    rf"|{_PICTOGRAPH}(?:(?!\ufe0e){_MARKS}(?<=\u200d){_PICTOGRAPH})*(?:(?!\ufe0e){_MARKS})?"
)


def analyze(text: str) -> list[str]:
    """The terms of a text: its lower-cased words, stemmed, without stop words."""
    return list(itertools.chain.from_iterable(map(_terms, text.lower().split())))


@functools.lru_cache(maxsize=1 << 19)
def _terms(chunk: str) -> tuple[str, ...]:
    words = (word[:-2] if word.endswith(("'s", "\u2019s", "\uff07s")) else word for word in _TOKEN.findall(chunk))
    return tuple(stem(word) for word in words if word not in STOP_WORDS)


def _key(term: str) -> int:
    """Terms are kept as 64-bit hashes, so that opening an index builds no dictionary."""
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest())


def _stored_length(length: int) -> int:
    """Lucene keeps a document's length in one byte: exact to 24, and four significant bits of the rest."""
    dropped = max(0, (length - 24).bit_length() - 4)
    return length if length < 24 else 24 + ((length - 24) >> dropped << dropped)


class BM25(NamedTuple):
    """An inverted index. Documents are numbered from 0 in the order given."""

    keys: NDArray[np.uint64]  # [terms], sorted
    spans: NDArray[np.int64]  # [terms, 2]: where each term's postings start and end
    documents: NDArray[np.int32]  # [postings]
    saturation: NDArray[np.float32]  # [postings]: 1 + tf / (k1 * (1 - b + b * length / mean length))
    sizes: NDArray[np.int64]  # documents in all, and those with any term

    @staticmethod
    def of(texts: Iterable[str]) -> "BM25":
        """An index in memory, for a small set."""
        return _index(texts, None, lambda name, shape, dtype: np.empty(shape, dtype))

    @staticmethod
    def build(texts: Iterable[str], folder: Path) -> None:
        """Write an index, reading `texts` once. Memory grows with the vocabulary, not with the postings."""
        folder.mkdir(parents=True, exist_ok=True)
        open_memmap: Any = np.lib.format.open_memmap
        _index(texts, folder, lambda name, shape, dtype: open_memmap(folder / f"{name}.npy", "w+", dtype, shape))

    @staticmethod
    def open(folder: Path) -> "BM25":
        """Map an index read-only. Processes that open the same folder share its pages."""
        return BM25(*(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in BM25._fields))

    def search(self, query: str, k: int) -> list[tuple[int, float]]:
        """At most `k` (document, score) pairs with a positive score: best first, ties by ascending number."""
        total, with_terms = self.sizes.tolist()
        if k <= 0 or not with_terms:
            return []
        counts = Counter(analyze(query))
        keys = np.array([_key(term) for term in counts], np.uint64)
        places = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        sums = np.zeros(total)
        for count, known, (start, end) in zip(counts.values(), self.keys[places] == keys, self.spans[places].tolist()):
            if known:
                # Lucene's own order of float32 operations, summed in float64: rounding decides near ties.
                weight = np.float32(math.log(1 + (with_terms - (end - start) + 0.5) / (end - start + 0.5))) * count
                np.add.at(sums, self.documents[start:end], (weight - weight / self.saturation[start:end]).astype(float))
        scores = sums.astype(np.float32)
        sample = np.sort(scores[:: 1 + total // 20_000])  # its k-th best is a cheap lower bound on the true one
        found = np.flatnonzero(scores >= max(sample[-k] if k <= len(sample) else 0, np.finfo(np.float32).tiny))
        best = found[np.argsort(-scores[found], kind="stable")[:k]]
        return list(zip(best.tolist(), scores[best].tolist()))


def _index(texts: Iterable[str], scratch: Path | None, allocate: Callable[[str, tuple[int, ...], Any], Any]) -> BM25:
    """Count terms block by block into a scratch file, then deal each block's postings out to their terms."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    lengths, frequency, blocks = array("q"), np.zeros(0, np.int64), 0
    with tempfile.TemporaryFile(dir=scratch) as spill:
        for block in itertools.batched(texts, BLOCK):
            occurrences, first = array("q"), len(lengths)
            for terms in map(analyze, block):
                occurrences.extend(map(numbers.__getitem__, terms))
                lengths.append(len(terms))
            owners = np.repeat(np.arange(first, len(lengths)), lengths[first:])
            pairs, tf = np.unique(np.asarray(occurrences) << 32 | owners, return_counts=True)  # by term, then document
            np.save(spill, np.array([pairs >> 32, pairs & 0xFFFFFFFF, tf], np.int32))
            frequency = np.pad(frequency, (0, len(numbers) - len(frequency)))
            frequency += np.bincount(pairs >> 32, minlength=len(numbers))
            blocks += 1

        vocabulary, postings, with_terms = len(numbers), int(frequency.sum()), len(lengths) - lengths.count(0)
        shapes = ((vocabulary,), (vocabulary, 2), (postings,), (postings,), (2,))
        index = BM25(*map(allocate, BM25._fields, shapes, (np.uint64, np.int64, np.int32, np.float32, np.int64)))
        keys = np.fromiter(map(_key, numbers), np.uint64)
        order, free = keys.argsort(), frequency.cumsum() - frequency  # `free`: each term's next unwritten posting
        index.keys[:], index.spans[:] = keys[order], np.column_stack([free, free + frequency])[order]
        index.sizes[:] = len(lengths), with_terms

        stored, mean = np.fromiter(map(_stored_length, lengths), np.float32), sum(lengths) / (with_terms or 1) or 1
        inverse = 1 / (K1 * (1 - np.float32(B) + B * stored / np.float32(mean)))
        spill.seek(0)
        for _ in range(blocks):
            term, document, tf = np.load(spill)
            present, starts, counts = np.unique(term, return_index=True, return_counts=True)
            places = np.repeat(free[present] - starts, counts) + np.arange(len(term))
            index.documents[places], index.saturation[places] = document, 1 + tf.astype(np.float32) * inverse[document]
            free[present] += counts
    return index


def _rules(text: str) -> dict[str, str]:
    """Suffix -> replacement, longest suffix first."""
    pairs = (rule.partition(">")[::2] for rule in text.split())
    return dict(sorted(pairs, key=lambda pair: -len(pair[0])))


_PLURALS = _rules("sses>ss ies>i ss>ss s")
_STEP_2 = _rules(
    "ational>ate tional>tion enci>ence anci>ance izer>ize bli>ble alli>al entli>ent eli>e ousli>ous ization>ize "
    "ation>ate ator>ate alism>al iveness>ive fulness>ful ousness>ous aliti>al iviti>ive biliti>ble logi>log"
)
_STEP_3 = _rules("icate>ic ative alize>al iciti>ic ical>ic ful ness")
_STEP_4 = _rules("al ance ence er ic able ible ant ement ment ent ion ou ism ate iti ous ive ize")


def _shape(word: str) -> str:
    """`v` for each vowel and `c` for each consonant. A `y` is a vowel after a consonant."""
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape.endswith("c")) else "c"
    return shape


def _measure(word: str) -> int:
    return _shape(word).count("vc")


def _is_short(word: str) -> bool:
    return _measure(word) == 1 and _shape(word).endswith("cvc") and word[-1] not in "wxy"


def _replace(word: str, rules: dict[str, str], least_measure: int) -> str:
    for suffix, replacement in rules.items():
        if word.endswith(suffix):
            base = word.removesuffix(suffix)
            return base + replacement if _measure(base) >= least_measure else word
    return word


def stem(word: str) -> str:
    """Porter's stemmer as in his reference code, which Lucene follows. Snowball's `porter` differs from it."""
    if len(word) <= 2:
        return word
    word = _replace(word, _PLURALS, 0)
    if word.endswith("eed"):
        word = _replace(word, {"eed": "ee"}, 1)
    elif (base := regex.sub("(ed|ing)$", "", word)) != word and "v" in _shape(base):
        if base[-2:] == base[-1] * 2 and _shape(base)[-1] == "c":
            word = base if base[-1] in "lsz" else base[:-1]
        else:
            word = base + "e" if base.endswith(("at", "bl", "iz")) or _is_short(base) else base
    if word.endswith("y") and "v" in _shape(word[:-1]):
        word = word[:-1] + "i"
    word = _replace(_replace(word, _STEP_2, 1), _STEP_3, 1)
    if not word.endswith("ion") or word.endswith(("sion", "tion")):
        word = _replace(word, _STEP_4, 2)
    if word.endswith("e") and not _is_short(word[:-1]):
        word = _replace(word, {"e": ""}, 1)
    return word[:-1] if word.endswith("ll") and _measure(word) > 1 else word
