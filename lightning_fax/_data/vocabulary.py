"""Going between token ids and words, with whatever tokenizer the user has."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_fax._util.checks import UsageError

_FIRST_IDEOGRAPH = (
    "\u2e80"  # scripts from here on put no spaces between words, so each token counts as a word
)


class Vocabulary:
    """Wraps a tokenizer with ``decode``, a list of words, a dict from word to id, or None, which shows ids as "#7"."""

    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        self.name, self.is_known = name, tokenizer is not None
        self._tokenizer, self._words = None, {}
        if isinstance(tokenizer, Mapping):
            self._words = {int(index): str(word) for word, index in tokenizer.items()}
        elif isinstance(tokenizer, Sequence):
            self._words = dict(enumerate(map(str, tokenizer)))
        elif hasattr(tokenizer, "decode"):
            self._tokenizer = tokenizer
        elif tokenizer is not None:
            raise UsageError(
                "`tokenizer` must be a Hugging Face tokenizer or its name, an object with `decode(ids)`, a list of "
                f"words in the order of their ids, or a dict from word to id, but is a {type(tokenizer).__name__}."
            )
        self.pad_id: int | None = getattr(tokenizer, "pad_token_id", None)
        self.special_ids = {*getattr(tokenizer, "all_special_ids", ())} - {
            getattr(tokenizer, "unk_token_id", None)
        }
        self._edges_of: dict[int, tuple[bool, bool]] = {}

    @classmethod
    def of(cls, tokenizer: Any, *owners: Any) -> "Vocabulary":
        """A string names a Hugging Face tokenizer. None stands for the first ``tokenizer`` attribute of ``owners``."""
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
        """Group a text's tokens into words."""
        words: list[tuple[int, ...]] = []
        for index in ids:
            continues = bool(words) and self._edges(words[-1][-1])[1] and self._edges(index)[0]
            words.append((*words.pop(), index) if continues else (index,))
        return [word for word in words if word[0] not in self.special_ids]

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """Return the ids of ``word`` in each letter case, at the start of a text and after a space."""
        forms = {word, word.lower(), word.upper(), word.capitalize()}
        if self._tokenizer is not None and hasattr(self._tokenizer, "all_special_ids"):
            encode, unknown = self._tokenizer.encode, self._tokenizer.unk_token_id
            found = [
                encode(space + form, add_special_tokens=False)
                for form in forms
                for space in ("", " ")
            ]
        elif self._words:
            ids, unknown = {known: index for index, known in self._words.items()}, None
            found = [
                [ids[form]] if form in ids else [ids.get(part) for part in form.split()]
                for form in forms
            ]
        else:
            raise UsageError(
                f"To find {word!r} by its text, pass `tokenizer=`: a Hugging Face tokenizer or its name, a list of "
                "words or a dict from word to id. Otherwise give each word as the list of its token ids."
            )
        if not (known := {tuple(ids) for ids in found if ids and unknown not in ids}):
            raise UsageError(
                f"The tokenizer does not know {word!r}, so the model cannot rely on it. Leave it out."
            )
        return known

    @cached_property
    def all_edges(self) -> Tensor | None:
        """``_edges`` of every id, as two rows. It is None where each token is a whole word."""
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
            piece = self._tokenizer.decode([index, index])[len(self._tokenizer.decode([index])) :]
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
        raise UsageError(
            f"The tokenizer {name!r} could not be loaded. Give the name or the folder of a Hugging Face tokenizer, "
            f"and install `transformers`. The cause: {str(error).partition(chr(10))[0]}"
        ) from error
