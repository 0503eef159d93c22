"""The focus for a shortcut in words, which a tokenizer may split into several tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import beside
from lightning_fax.focus._hide import Hide, whole_numbers


class Words(Hide):
    """Hide whole words or phrases wherever they stand, however many tokens each has.

    A word that is given as text is also found capitalised, in lower case and in upper case, but never inside a longer
    word. Inside ``Swapped``, each text loses these words and gets those that another text has.

    Args:
        words: The words or phrases. Each is a string, or the list of its token ids.
        tokenizer: Needed for strings. A Hugging Face tokenizer or its name, a list of words in the order of their ids,
            or a dict from word to id.
        fill: The id to put in place of each hidden token, such as that of the tokenizer's mask token.
        key: The field with the token ids, where the inputs have several. By default, "input_ids".
        pad_id: The id that pads a text. By default, the tokenizer's, or else 0.

    Raises:
        ValueError: If there are no words, if a string comes without a tokenizer, or if the tokenizer does not know it.

    Examples:
        >>> vocabulary = ["<pad>", "<unk>", "new", "york", "shoes"]
        >>> Words(["new york"], tokenizer=vocabulary, fill=1)(torch.tensor([[2, 4, 2, 3]]))
        tensor([[2, 4, 1, 1]])
    """

    def __init__(
        self,
        words: str | Sequence[str | Sequence[int]],
        *,
        tokenizer: Any = None,
        fill: int = 0,
        key: int | str | None = None,
        pad_id: int | None = None,
    ) -> None:
        vocabulary = Vocabulary.of(tokenizer)
        self.words = [words] if isinstance(words, str) else list(words)
        if not self.words:
            raise UsageError("`words` is empty. Give at least one word.")
        spellings: set[tuple[int, ...]] = set()
        self.edges = None
        for word in self.words:
            if isinstance(word, str):
                spellings |= vocabulary.spellings(word)
                self.edges = vocabulary.all_edges
            else:
                spellings.add(whole_numbers("words", word))
        # One table for each number of tokens, with a spelling in each row.
        self.spellings = [
            torch.tensor([ids for ids in sorted(spellings) if len(ids) == length])
            for length in set(map(len, spellings))
        ]
        if pad_id is None:
            pad_id = vocabulary.pad_id or 0
        token_ids = sorted(set().union(*spellings))
        super().__init__(token_ids=token_ids, fill=fill, key=key, pad_id=pad_id)

    def _is_hidden(self, ids: Tensor, is_text: Tensor) -> Tensor:
        is_hidden = torch.zeros_like(is_text)
        is_break = self._word_breaks(ids)
        for spellings in self.spellings:
            length = spellings.shape[1]
            if length > ids.shape[-1]:
                continue
            windows = ids.unfold(-1, length, 1)[..., None, :]
            starts = (windows == beside(ids, spellings)).all(-1).any(-1)
            starts &= is_break[..., :-length] & is_break[..., length:]
            for offset in range(length):
                is_hidden[..., offset : offset + starts.shape[-1]] |= starts
        return is_hidden

    def _word_breaks(self, ids: Tensor) -> Tensor:
        """Return whether a word can begin or end before each token, and after the last."""
        inside_word = torch.zeros_like(ids[..., 1:], dtype=torch.bool)
        if self.edges is not None:
            known_ids = ids.clamp(0, self.edges.shape[1] - 1)
            starts_with_letter, ends_in_letter = beside(ids, self.edges)[:, known_ids]
            inside_word = ends_in_letter[..., :-1] & starts_with_letter[..., 1:]
        return F.pad(~inside_word, (1, 1), value=True)
