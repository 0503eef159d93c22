"""The audit of texts, which the model gets as token ids or as strings."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._util import draws
from lightning_fax._util.text import plain
from lightning_fax.focus._tokens import MASK, is_not_padding

_SLICE_WORDS, _RAREST = 2000, 5
_SCREENED, _MEASURED, _SCREENING_PAIRS = 160, 8, 28
_USUAL_PULL = {"word": 0.4, "set": 0.35, "ends": 0.4}
_COMMON = 0.25  # a word is no shortcut for a class unless this share of the class's texts have it
_TEMPLATE = 0.9  # a set of words is taken for a template if this share of the texts have exactly one of them
_ENDS = 2  # tokens
_BUCKETS = 8191
_LONGEST = 400


class Texts(Inputs):
    """Texts as strings. A focus cannot change those, so they get every check except the search for parts."""

    why_no_parts = "The model gets strings, so no words were tried as parts. That needs token ids in the batches."
    copy_distance = 0.4

    def fingerprints(self, batch: Any) -> Tensor:
        """Return the sum of a fixed random vector for each word, so that texts with the same words lie together."""
        texts = [
            [zlib.crc32(word.encode(errors="replace")) for word in words]
            for words in self.descriptions(batch)
        ]
        return torch.stack(
            [_random_vectors()[[code % _BUCKETS for code in codes]].sum(0) for codes in texts]
        )

    def descriptions(self, batch: Any) -> list[Any]:
        return [re.findall(r"\w+", text.lower()) for text in self.values(batch)]

    def attributes(self, descriptions: list[Any]) -> Iterator[Attribute]:
        lengths = torch.tensor([float(len(words)) for words in descriptions])
        for level in lengths.quantile(
            torch.tensor([0.1, 0.25, 0.5, 0.75, 0.9]), interpolation="lower"
        ).unique():
            yield Attribute(f"texts of at most {level:.0f} words", lengths <= level)
            yield Attribute(f"texts of more than {level:.0f} words", lengths > level)
        for word, members in _rows_by_word(descriptions, _SLICE_WORDS).items():
            if text := self._text(word):
                yield Attribute(f'texts with "{text}"', members, (text,))

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        return Example(
            caption, text=plain(self.texts(batch)[0], _LONGEST), marked=part.marked if part else ()
        )

    def texts(self, batch: Any) -> list[str]:
        return list(self.values(batch))

    def _text(self, word: Any) -> str:
        return word


class _Word(NamedTuple):
    """A word and the predicted class that it is most tied to. ``coverage`` is the share of that class that has it."""

    ids: tuple[int, ...]
    label: int
    correlation: float
    coverage: float
    members: Tensor  # the texts that have it
    donors: Tensor  # those of them that are of the class


class Tokens(Texts):
    tried = "the words most tied to each class, alone and together, and the first and last tokens"

    def __init__(
        self, layout: Layout, key: Key | None, vocabulary: Vocabulary, batch: Any
    ) -> None:
        super().__init__(layout, key)
        self.vocabulary = vocabulary
        found = padding_id(self.values(batch), layout.inputs(batch), batch)
        self.pad_id = (found or 0) if vocabulary.pad_id is None else vocabulary.pad_id

    def texts(self, batch: Any) -> list[str]:
        return [self.vocabulary.text(ids) for ids in self._ids(batch)]

    def fingerprints(self, batch: Any) -> Tensor:
        ids, is_text = self.values(batch).cpu().long(), self._is_text(batch).cpu().float()
        return F.embedding_bag(
            ids % _BUCKETS, _random_vectors(), mode="sum", per_sample_weights=is_text
        )

    def descriptions(self, batch: Any) -> list[Any]:
        return [self.vocabulary.words(ids) for ids in self._ids(batch)]

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        if not self.vocabulary.is_known:
            notes.append(
                "Words are shown by their token ids, such as #17, since no tokenizer was given. Give one as "
                "`tokenizer` (`--tokenizer` in the command)."
            )
        texts = self._ids(swaps.pool)
        for name, end in (("first", 0), ("last", -1)):
            marks_end = len({tuple(ids[end:][:1]) for ids in texts}) == 1  # as [CLS] and [SEP] do
            positions = [k if end == 0 else -1 - k for k in range(marks_end, marks_end + _ENDS)]
            config = focus_config("Hide", positions=positions, key=self.key, pad_id=self.pad_id)
            yield Candidate(
                f"the {name} {_ENDS} tokens", config, _USUAL_PULL["ends"], preference=0.9
            )
        words = _tied_words(self.descriptions(swaps.pool), swaps.predicted)
        pulls = {
            word.ids: swaps.pull(
                self._of_words([word]).focus, swaps.pairs(_SCREENING_PAIRS, "search", word.donors)
            ).value
            for word in words
        }
        common = [word for word in words if word.coverage >= _COMMON]
        common.sort(key=lambda word: -word.correlation * pulls[word.ids])
        alternatives, share = _one_for_each_class(common)
        if (
            share < _TEMPLATE
        ):  # the words of a template all belong to it, even those that the model does not use yet
            pulling = [
                word for word in common if word.coverage >= 2 * _COMMON and pulls[word.ids] > 0
            ]
            alternatives, _ = _one_for_each_class(pulling)
        if len(alternatives) > 1:
            yield self._of_words(alternatives)
        words.sort(key=lambda word: -pulls[word.ids] * word.coverage**0.25)
        yield from (self._of_words([word]) for word in words[:_MEASURED])

    def _of_words(self, words: Sequence[_Word]) -> Candidate:
        texts, name = tuple(self._text(word.ids) for word in words), self.vocabulary.name
        by_text = name is not None and all(
            map(str.isalnum, texts)
        )  # the name lets a config load the tokenizer
        listed = (
            {"words": [*texts], "tokenizer": name}
            if by_text
            else {"words": [[*word.ids] for word in words]}
        )
        config = focus_config("Words", **listed, key=self.key, pad_id=self.pad_id)
        quoted = ", ".join(f'"{text}"' for text in texts[:4]) + f" and {len(texts) - 4} more" * (
            len(texts) > 4
        )
        if len(words) > 1:
            return Candidate(f"the words {quoted}", config, _USUAL_PULL["set"], 1.2, marked=texts)
        usual = _USUAL_PULL["word"] if words[0].coverage >= _COMMON else 1.0
        return Candidate(
            f"the word {quoted}", config, usual, words[0].coverage, words[0].donors, texts
        )

    def _text(self, word: Any) -> str:
        return self.vocabulary.text(word)

    def _is_text(self, batch: Any) -> Tensor:
        return is_not_padding(self.values(batch), self.pad_id, self.layout.inputs(batch), batch)

    def _ids(self, batch: Any) -> list[list[int]]:
        rows = zip(self.values(batch).cpu(), self._is_text(batch).cpu(), strict=True)
        return [ids[is_text].tolist() for ids, is_text in rows]


def padding_id(ids: Tensor, *holders: Any) -> int | None:
    """Return the id that pads these rows: the one under an attention mask's zeros, or one that only ends rows."""
    if any(fields.has(holder, MASK) for holder in holders):
        padding = ids[~is_not_padding(ids, 0, *holders)]
        return int(padding[0]) if len(padding) else None
    last = int(ids[:, -1].mode().values)
    is_last, is_trailing = ids == last, ~is_not_padding(ids, last)
    return (
        last if is_trailing.sum(1).max() > 1 and is_trailing.sum() >= 0.9 * is_last.sum() else None
    )


def _rows_by_word(texts: Sequence[Sequence[Hashable]], most: int) -> dict[Any, Tensor]:
    """Return which texts have each of the commonest words."""
    rows = defaultdict(list)
    for row, words in enumerate(texts):
        for word in dict.fromkeys(words):
            rows[word].append(row)
    return {
        word: torch.zeros(len(texts), dtype=torch.bool).index_fill_(
            0, torch.tensor(rows[word]), True
        )
        for word, count in Counter({word: len(found) for word, found in rows.items()}).most_common(
            most
        )
        if count >= _RAREST
    }


def _tied_words(texts: Sequence[Sequence[Hashable]], predicted: Tensor) -> list[_Word]:
    """Return the words that correlate most with a predicted class, taken from each class in turn."""
    sizes, words = predicted.bincount().double(), []
    for ids, members in _rows_by_word(texts, 2 * _SLICE_WORDS).items():
        counts, total = predicted[members].bincount(minlength=len(sizes)), int(members.sum())
        spread = (total * (len(texts) - total) * sizes * (len(texts) - sizes)).sqrt().clamp_min(1)
        correlation, label = ((counts * len(texts) - total * sizes) / spread).max(0)
        if correlation > 0:
            coverage = float(counts[label] / sizes[label])
            words.append(
                _Word(
                    ids,
                    int(label),
                    float(correlation),
                    coverage,
                    members,
                    members & (predicted == label),
                )
            )
    turns, taken = [], Counter[int]()
    for word in sorted(words, key=lambda word: -word.correlation):
        taken[word.label] += 1
        turns.append((taken[word.label], word))
    return [word for _, word in sorted(turns, key=lambda turn: turn[0])[:_SCREENED]]


def _one_for_each_class(words: Sequence[_Word]) -> tuple[list[_Word], float]:
    """Pick a word for each class, starting from its first, so that as many texts as possible have exactly one of them.

    A template or a code gives each class a word of its own, and a focus must swap all of them. Such words stand in for
    each other, as one-hot columns do, which tells them from words that merely suit the class. The second result is
    the share of the texts that have exactly one.
    """
    chosen: dict[int, _Word] = {}
    for word in words:
        chosen.setdefault(word.label, word)
    held = sum((word.members.long() for word in chosen.values()), torch.tensor(0))
    for word in [*words, *words]:
        instead = held + word.members.long() - chosen[word.label].members.long()
        if (instead == 1).sum() > (held == 1).sum():
            chosen[word.label], held = word, instead
    return list(chosen.values()), float((held == 1).float().mean())


@cache
def _random_vectors() -> Tensor:
    return torch.randn(_BUCKETS, 128, generator=draws.generator("words"))
