"""Going between token ids and words, with whatever tokenizer the user has."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_fax._util.checks import UsageError

# The scripts from here on put no spaces between words, so each of their tokens counts as a word.
_FIRST_IDEOGRAPH = "\u2e80"
_MARKS = "(-/"


class Vocabulary:
    """Turns token ids into words and back.

    Args:
        tokenizer: An object with ``decode``, a list of words, a dict from word to id, or None, which shows ids as "#7".
        name: The name by which Hugging Face loads the tokenizer, if it was given so.

    Attributes:
        is_known: Whether there is a tokenizer.
        pad_id: The id that pads texts, if the tokenizer tells.
        special_ids: The ids that are no part of a text, such as that of [CLS].
    """

    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        self.name = name
        self.is_known = tokenizer is not None
        self.pad_id: int | None = getattr(tokenizer, "pad_token_id", None)
        self.special_ids = set(getattr(tokenizer, "all_special_ids", ()))
        self.special_ids.discard(getattr(tokenizer, "unk_token_id", None))
        self._tokenizer: Any = None
        self._words: dict[int, str] = {}
        self._edges_of: dict[int, tuple[bool, bool]] = {}
        if isinstance(tokenizer, Mapping):
            self._words = {int(index): str(word) for word, index in tokenizer.items()}
        elif isinstance(tokenizer, Sequence):
            self._words = dict(enumerate(map(str, tokenizer)))
        elif hasattr(tokenizer, "decode"):
            self._tokenizer = tokenizer
        elif tokenizer is not None:
            raise UsageError(
                "`tokenizer` must be a Hugging Face tokenizer or its name, an object with "
                "`decode(ids)`, a list of words in the order of their ids, or a dict from word to "
                f"id, but is a {type(tokenizer).__name__}."
            )

    @classmethod
    def of(cls, tokenizer: Any, *owners: Any) -> "Vocabulary":
        """Return the vocabulary for a user's ``tokenizer`` argument.

        A string names a Hugging Face tokenizer. None stands for the first ``tokenizer`` attribute of ``owners``.
        """
        if tokenizer is None:
            held = (getattr(owner, "tokenizer", None) for owner in owners)
            tokenizer = next((found for found in held if hasattr(found, "decode")), None)
        return _pretrained(tokenizer) if isinstance(tokenizer, str) else cls(tokenizer)

    def text(self, ids: Iterable[int]) -> str:
        """Return the text, without special tokens such as [CLS]."""
        ids = [index for index in ids if index not in self.special_ids]
        if self._tokenizer is None:
            return " ".join(self._words.get(index, f"#{index}") for index in ids)
        return self._tokenizer.decode(ids).strip()

    def words(self, ids: Iterable[int]) -> list[tuple[int, ...]]:
        """Group a text's tokens into words, and leave the special tokens out."""
        words: list[tuple[int, ...]] = []
        is_open = False  # whether the last token ended in a letter
        for index in ids:
            continues, ends_in_letter = self._edges(index)
            if is_open and continues:
                words[-1] += (index,)
            elif index not in self.special_ids:
                words.append((index,))
            is_open = ends_in_letter
        return words

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """Return the ids of ``word`` in each letter case, at the start of a text, after a space and after a mark."""
        forms = {word, word.lower(), word.upper(), word.capitalize()}
        if hasattr(self._tokenizer, "all_special_ids"):
            unknown = self._tokenizer.unk_token_id
            found = [
                self._tokenizer.encode(space + form, add_special_tokens=False)
                for form in forms
                for space in ("", " ")
            ]
            found += [self._after_mark(mark, form) for form in forms for mark in _MARKS]
        elif self._words:
            unknown = None
            ids = {known: index for index, known in self._words.items()}
            found = [
                [ids[form]] if form in ids else [*map(ids.get, form.split())] for form in forms
            ]
        else:
            raise UsageError(
                f"To find {word!r} by its text, pass `tokenizer=`: a Hugging Face tokenizer or "
                "its name, a list of words or a dict from word to id. Otherwise give each word as "
                "the list of its token ids."
            )
        spellings = {tuple(ids) for ids in found if ids and unknown not in ids}
        if not spellings:
            raise UsageError(
                f"The tokenizer does not know {word!r}, so the model cannot rely on it. Leave it "
                "out."
            )
        return spellings

    def _after_mark(self, mark: str, word: str) -> list[int]:
        """Return the ids of a word that follows a mark, or none if the two share a token.

        Some tokenizers, such as T5's, put a space before every text, and split a word in another way without one.
        """
        start = self._tokenizer.encode(mark, add_special_tokens=False)
        ids = self._tokenizer.encode(mark + word, add_special_tokens=False)
        return ids[len(start) :] if ids[: len(start)] == start else []

    @cached_property
    def all_edges(self) -> Tensor | None:
        """Two rows, by id: whether a token can continue a word, and whether it ends in a letter.

        It is None where each token is a whole word.
        """
        if self._tokenizer is None:
            return None
        return torch.tensor([self._edges(index) for index in range(len(self._tokenizer))]).T

    def _edges(self, index: int) -> tuple[bool, bool]:
        """Return whether a token starts with a letter and no space, and whether it ends in a letter.

        Tokenizers mark word pieces in different ways, so this looks at how the token decodes after itself.
        """
        if self._tokenizer is None or index in self.special_ids:
            return False, False
        if index not in self._edges_of:
            alone = self._tokenizer.decode([index])
            piece = self._tokenizer.decode([index, index])[len(alone) :]
            self._edges_of[index] = _is_letter(piece[:1]), _is_letter(piece[-1:])
        return self._edges_of[index]


def _is_letter(character: str) -> bool:
    return character.isalnum() and character < _FIRST_IDEOGRAPH


@cache
def _pretrained(name: str) -> Vocabulary:
    try:
        from transformers import AutoTokenizer

        return Vocabulary(AutoTokenizer.from_pretrained(name), name)
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"The tokenizer {name!r} could not be loaded. Give the name or the folder of a "
            f"Hugging Face tokenizer, and install `transformers`. The cause: {cause}"
        ) from error
