"""Real Hugging Face tokenizers that split every word into letters, and need no download."""

from string import ascii_letters, ascii_lowercase


def word_pieces():
    from transformers import BertTokenizer

    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *ascii_lowercase,
        *(f"##{c}" for c in ascii_lowercase),
    ]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def byte_pairs():
    from transformers import RobertaTokenizer

    tokens = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        "<mask>",
        "Ġ",
        *ascii_letters,
        *(f"Ġ{c}" for c in ascii_letters),
    ]
    merges = [("Ġ", letter) for letter in ascii_letters]
    return RobertaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=merges
    )
