"""Language modelling on tokens: text through a Hugging Face tokeniser, or files of token ids."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sg.data.base import Data, fingerprint
from sg.data.checks import MAX_CLASSES, require_integer
from sg.data.corpus import corpus_files, cut_missing_parts, read_text, require_windows
from sg.data.files import Location, Patterns, existing_path, reading
from sg.data.token_split import TokenSplit
from sg.errors import UsageError, unknown

ID_SUFFIXES = (".bin", ".npy")
RECORD_SUFFIXES = (".json", ".jsonl", ".parquet", ".arrow")
DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "int64")
PIECE_CHARACTERS = 2**18
BETWEEN_WORDS = re.compile(r"(?<=\w)(?= \w)")


def tokens(
    path: Location,
    tokenizer: Any = None,
    context: int = 128,
    vocab_size: int | None = None,
    dtype: str | None = None,
    val_fraction: float = 0.05,
    test_fraction: float = 0.05,
    max_held_out: int = 1_000_000,
    ignore: Patterns = None,
) -> Data:
    """UTF-8 text, or ids in a .bin or .npy file, or a folder of train, valid and test files of either kind.

    `tokenizer` is a name on the Hugging Face Hub, a folder, or a tokeniser. Files of ids are memory-mapped.
    """
    require_integer("data.context", context, 1)
    require_integer("data.max_held_out", max_held_out, context + 1)
    source = existing_path(path)
    files = corpus_files(source, ignore)
    if isinstance(tokenizer, str | Path):
        tokenizer = _load_tokenizer(tokenizer)
    ids = {
        part: _mapped(file, dtype) if file.suffix.lower() in ID_SUFFIXES else _encoded(file, tokenizer)
        for part, file in files.items()
    }
    if vocab_size is None and tokenizer is None:
        raise UsageError(f"Set data.tokenizer to the one that made {source}, or set data.vocab_size.")
    vocab_size = len(tokenizer) if vocab_size is None else vocab_size
    require_integer("data.vocab_size", vocab_size, 1 if tokenizer is None else len(tokenizer), MAX_CLASSES)
    cut_missing_parts(ids, val_fraction, test_fraction, max_held_out)
    require_windows(ids, files, context, "tokens")
    splits = {
        part: TokenSplit(ids[part], context, vocab_size, files.get(part, files["train"])) for part in ids
    }
    contents = {part: splits[part].fingerprint() for part in sorted(splits)}
    return Data(
        name=source.resolve().stem,
        task="language",
        input_shape=(context,),
        num_outputs=vocab_size,
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        fingerprint=fingerprint(context, vocab_size, contents),
        unit="token",
        tokenizer=tokenizer,
    )


def _load_tokenizer(name: str | Path) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UsageError("data.tokenizer needs transformers: pip install 'transformers>=5'.") from error
    folder = Path(name).expanduser()
    try:
        return AutoTokenizer.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"data.tokenizer={name} must be a name on the Hugging Face Hub, or a folder that "
            f"save_pretrained wrote: {error}"
        ) from error


def _encoded(path: Path, tokenizer: Any) -> np.ndarray:
    if path.suffix.lower() in RECORD_SUFFIXES:
        raise UsageError(f"{path} holds records, not plain text. Write their text to a .txt file.")
    if tokenizer is None:
        raise UsageError(
            f"Set data.tokenizer to read the text in {path}, such as data.tokenizer=openai-community/gpt2. "
            "A file of token ids must end in .bin or .npy."
        )
    pieces = _pieces(read_text(path))
    encoded = (tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in pieces)
    return np.concatenate([np.array(ids, dtype=np.int32) for ids in encoded])


def _pieces(text: str) -> Iterator[str]:
    """A tokeniser needs many times its input's memory, so it gets the text in pieces of whole words."""
    start = 0
    while boundary := BETWEEN_WORDS.search(text, start + PIECE_CHARACTERS):
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]


def _mapped(path: Path, dtype: str | None) -> np.ndarray:
    with reading(path, ValueError):
        ids = np.lib.format.open_memmap(path, "r") if path.suffix.lower() == ".npy" else _raw(path, dtype)
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise UsageError(f"{path} must hold one row of whole numbers, not {ids.dtype} of shape {ids.shape}.")
    return ids


def _raw(path: Path, dtype: str | None) -> np.ndarray:
    if dtype is None:
        raise UsageError(f"{path} does not say how wide its ids are. Set data.dtype: uint16 or uint32, say.")
    if dtype not in DTYPES:
        raise unknown("data.dtype", str(dtype), DTYPES)
    ids = np.memmap(path, np.dtype(dtype).newbyteorder("<"), mode="r")
    # Wide ids that are read as narrow ones are all in the vocabulary, so no other check sees them.
    start = ids[:4096]
    if len(start) > 64 and start.any() and not start[1::2].any():
        raise UsageError(f"Every second id in {path} is 0, so its ids are wider than data.dtype={dtype}.")
    return ids
