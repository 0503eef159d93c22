"""The audit of texts, which the model gets as token ids or as strings."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs, cut_points
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._util import draws
from lightning_fax._util.text import plain
from lightning_fax.focus._tokens import MASK, is_not_padding

_SLICE_WORDS = 2000
_RAREST = 5  # a word in fewer texts is never tried
_SCREENED = 160  # words whose pull is estimated from a few pairs
_SCREENING_PAIRS = 28
_MEASURED = 8  # the strongest of those, whose pull is then measured
_COMMON = 0.25  # a word is no shortcut for a class unless this share of the class's texts have it
_TEMPLATE = 0.9  # words are a template's if this share of the texts have exactly one of them
_COUNTED = 2_000_000  # about so many characters or tokens show which words are the commonest
_BUCKETS = 8191
_LONGEST = 400  # characters in an example


class Texts(Inputs):
    """Texts as strings. A focus cannot change those, so they get every check except the search for parts."""

    why_no_parts = (
        "The model gets strings, so no words were tried as parts. That needs token ids in the "
        "batches."
    )
    copy_distance = 0.4
    copies_sought = "nearly the same words in any order, but not a paraphrase"
    can_show = True

    def texts(self, batch: Any) -> list[str]:
        return list(self.values(batch))

    def fingerprints(self, batch: Any) -> Tensor:
        """Return the sum of a fixed random vector for each word, so that texts with the same words lie together."""
        return _bags([self._word_numbers(text) for text in self.describe(batch)])

    def describe(self, batch: Any) -> list[Any]:
        """Return the texts as they are. Lists of their words would take ten times the memory."""
        return self.texts(batch)

    def attributes(self, descriptions: list[Any], files: Sequence[str]) -> Iterator[Attribute]:
        texts = [text for batch in descriptions for text in batch]
        commonest, lengths = _commonest_words(texts, self._words, _SLICE_WORDS)
        for level in cut_points(lengths):
            yield Attribute(f"texts of at most {level:.0f} words", lengths <= level)
            yield Attribute(f"texts of more than {level:.0f} words", lengths > level)
        for word, members in commonest.items():
            if spelling := self._spelling(word):
                yield Attribute(f'texts with "{spelling}"', members, marked=(spelling,))

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        text = plain(self.texts(batch)[0], _LONGEST)
        return Example(caption, text=text, marked=part.marked if part else ())

    def _words(self, text: Any) -> list[Any]:
        return re.findall(r"\w+", text.lower())

    def _word_numbers(self, text: Any) -> Any:
        return [zlib.crc32(word.encode(errors="replace")) for word in self._words(text)]

    def _spelling(self, word: Any) -> str:
        return word


@dataclass(frozen=True, eq=False)
class _Word:
    """A word, and the predicted class that it is most tied to.

    Attributes:
        ids: The word's tokens.
        label: The class.
        correlation: The correlation between having the word and being of the class.
        coverage: The share of the class's texts that have the word.
        members: A mask of the texts that have the word.
        donors: A mask of those among them that are of the class.
    """

    ids: tuple[int, ...]
    label: int
    correlation: float
    coverage: float
    members: Tensor
    donors: Tensor


class Tokens(Texts):
    """Texts as rows of token ids. A word is a tuple of ids."""

    tried = "the words most tied to each class, alone and together, and the first and last tokens"
    why_no_parts = ""

    def __init__(
        self, layout: Layout, key: Key | None, vocabulary: Vocabulary, first_batch: Any
    ) -> None:
        super().__init__(layout, key)
        self.vocabulary = vocabulary
        found = padding_id(self.values(first_batch), layout.inputs(first_batch), first_batch) or 0
        self.pad_id = found if vocabulary.pad_id is None else vocabulary.pad_id

    def texts(self, batch: Any) -> list[str]:
        return [self.vocabulary.text(ids.tolist()) for ids in self.describe(batch)]

    def describe(self, batch: Any) -> list[Any]:
        """Return each text's ids without its padding."""
        values = self.values(batch)
        is_text = is_not_padding(values, self.pad_id, self.layout.inputs(batch), batch)
        rows = zip(values.cpu().numpy(), is_text.cpu().numpy(), strict=True)
        return [ids[kept] for ids, kept in rows]

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        if not self.vocabulary.is_known:
            notes.append(
                "Words are shown by their token ids, such as #17, since no tokenizer was given. "
                "Give one as `tokenizer` (`--tokenizer` in the command)."
            )
        texts = self.describe(swaps.pool)
        for name, (outer, middle, inner) in (("first", (0, 1, 2)), ("last", (-1, -2, -3))):
            # A token that starts or ends every text, as [CLS] and [SEP] do, is passed over.
            is_marked = len({tuple(ids[outer:][:1]) for ids in texts}) == 1
            positions = [middle, inner] if is_marked else [outer, middle]
            config = focus_config("Hide", positions=positions, key=self.key, pad_id=self.pad_id)
            yield Candidate(f"the {name} 2 tokens", config, usual_pull=0.4, preference=0.9)

        pulls = {}
        commonest, _ = _commonest_words(texts, self._words, 2 * _SLICE_WORDS)
        for word in _tied_words(commonest, swaps.predicted):
            pairs = swaps.pairs(_SCREENING_PAIRS, "search", word.donors)
            pulls[word] = swaps.pull(self._part([word]).focus, pairs).value
        alternatives = _alternatives(pulls)
        if len(alternatives) > 1:
            yield self._part(alternatives)
        strongest = sorted(pulls, key=lambda word: -pulls[word] * word.coverage**0.25)
        for word in strongest[:_MEASURED]:
            yield self._part([word])

    def _part(self, words: Sequence[_Word]) -> Candidate:
        spellings = tuple(self._spelling(word.ids) for word in words)
        # With the tokenizer's name, a config can load it, and so list words in place of ids.
        tokenizer = self.vocabulary.name if all(map(str.isalnum, spellings)) else None
        listed = list(spellings) if tokenizer else [list(word.ids) for word in words]
        config = focus_config(
            "Words", words=listed, tokenizer=tokenizer, key=self.key, pad_id=self.pad_id
        )
        quoted = ", ".join(f'"{spelling}"' for spelling in spellings[:4])
        if len(words) > 4:
            quoted += f" and {len(words) - 4} more"
        if len(words) > 1:
            return Candidate(f"the words {quoted}", config, 0.35, preference=1.2, marked=spellings)
        (word,) = words
        usual_pull = 0.4 if word.coverage >= _COMMON else 1.0
        return Candidate(
            f"the word {quoted}", config, usual_pull, word.coverage, word.donors, spellings
        )

    def _spelling(self, word: Any) -> str:
        return self.vocabulary.text(word)

    def _words(self, text: Any) -> list[Any]:
        return self.vocabulary.words(text.tolist())

    def _word_numbers(self, text: Any) -> Any:
        return text


def padding_id(ids: Tensor, *holders: Any) -> int | None:
    """Return the id that pads these rows, or None if there seems to be no padding.

    That is the id under the zeros of an attention mask in ``holders``, or else one that hardly occurs but at the end.
    """
    if any(fields.has(holder, MASK) for holder in holders):
        padding = ids[~is_not_padding(ids, 0, *holders)]
        return int(padding[0]) if len(padding) else None
    last = int(ids[:, -1].mode().values)
    trailing = (~is_not_padding(ids, last)).sum(1)
    if trailing.max() > 1 and trailing.sum() >= 0.9 * (ids == last).sum():
        return last
    return None


def _commonest_words(
    texts: Sequence[Any], words_of: Callable[[Any], list[Hashable]], most: int
) -> tuple[dict[Any, Tensor], Tensor]:
    """Return the words that most texts have, each with a mask of those texts, and each text's number of words."""
    step = 1 + sum(map(len, texts)) // _COUNTED
    counts = Counter(word for text in texts[::step] for word in dict.fromkeys(words_of(text)))
    places = {word: place for place, (word, _) in enumerate(counts.most_common(most))}
    members = np.zeros((len(places), len(texts)), dtype=bool)
    lengths = []
    for row, words in enumerate(map(words_of, texts)):
        members[[places[word] for word in places.keys() & words], row] = True
        lengths.append(float(len(words)))
    masks = zip(places, torch.from_numpy(members), strict=True)
    return {word: mask for word, mask in masks if mask.sum() >= _RAREST}, torch.tensor(lengths)


def _tied_words(commonest: dict[Any, Tensor], predicted: Tensor) -> list[_Word]:
    """Return the words that correlate most with a predicted class, taken from each class in turn."""
    total = len(predicted)
    class_sizes = predicted.bincount().double()
    words = []
    for ids, members in commonest.items():
        by_class = predicted[members].bincount(minlength=len(class_sizes))
        count = int(members.sum())
        covariances = by_class * total - count * class_sizes
        spreads = (count * (total - count) * class_sizes * (total - class_sizes)).sqrt()
        correlation, label = (covariances / spreads.clamp_min(1)).max(0)
        if correlation > 0:
            coverage = float(by_class[label] / class_sizes[label])
            donors = members & (predicted == label)
            words.append(_Word(ids, int(label), float(correlation), coverage, members, donors))

    taken = Counter[int]()
    turns = {}
    for word in sorted(words, key=lambda word: -word.correlation):
        taken[word.label] += 1
        turns[word] = taken[word.label]
    return sorted(turns, key=turns.__getitem__)[:_SCREENED]


def _alternatives(pulls: dict[_Word, float]) -> list[_Word]:
    """Return words that stand in for each other, one for each class, given the pull of each word alone.

    A template or a code gives each class a word of its own, and a focus must swap all of them.
    """
    common = [word for word in pulls if word.coverage >= _COMMON]
    common.sort(key=lambda word: -word.correlation * pulls[word])
    words, share = _one_for_each_class(common)
    # The words of a template all belong to it, even those that the model does not use yet.
    if share < _TEMPLATE:
        pulling = [word for word in common if word.coverage >= 2 * _COMMON and pulls[word] > 0]
        words, _ = _one_for_each_class(pulling)
    return words


def _one_for_each_class(words: Sequence[_Word]) -> tuple[list[_Word], float]:
    """Pick a word for each class, so that as many texts as possible have exactly one. Return that share too.

    The words of a template exclude each other, as one-hot columns do. That tells them from words that merely suit
    their class. The search starts from each class's first word, and tries every word twice.
    """
    chosen: dict[int, _Word] = {}
    for word in words:
        chosen.setdefault(word.label, word)
    held = sum((word.members.long() for word in chosen.values()), torch.tensor(0))
    for word in [*words, *words]:
        instead = held + word.members.long() - chosen[word.label].members.long()
        if (instead == 1).sum() > (held == 1).sum():
            chosen[word.label] = word
            held = instead
    return list(chosen.values()), float((held == 1).float().mean())


def _bags(texts: Sequence[Any]) -> Tensor:
    """Return, for each list of words' numbers, the sum of two random vectors a word. Hardly any words share both."""
    numbers = torch.from_numpy(np.concatenate([np.asarray(text, np.int64) for text in texts]))
    starts = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
    first, second = _random_vectors()
    sums = F.embedding_bag(numbers % _BUCKETS, first, starts, mode="sum")
    return sums + F.embedding_bag(numbers % (_BUCKETS - 1), second, starts, mode="sum")


@cache
def _random_vectors() -> Tensor:
    return torch.randn(2, _BUCKETS, 128, generator=draws.generator("words"))
