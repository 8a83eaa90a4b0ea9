"""A checkpoint's tokenizer, which returns flat arrays of ids without special tokens."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from base_bert import CheckpointError, has_cased_vocabulary, load_hf_config, load_hf_tokenizer
from multitask_bert.data.cache import get_cache_directory
from multitask_bert.errors import UserError
from multitask_bert.files import write_atomically

CHUNK_SIZE = 4096  # texts per call: a `tokenizers.Encoding` is far larger than its ids
MIN_CACHED_TEXTS = 5000  # below this, tokenizing is as fast as a cache lookup
UNREACHABLE_PIECE_SCORE = -1000.0  # a log probability below that of any sequence of characters
TOKENIZER_FILE = "tokenizer.json"
FORMAT_FILE = "input_format.json"


@dataclass(frozen=True)
class InputFormat:
    """What tokenizer.json lacks to build `[CLS] a [SEP] b [SEP]`."""

    special_tokens: dict[str, str]  # by transformers' attribute name
    separator_count: int  # between the texts of a pair
    byte_level: bool  # a word's first token includes the space before it

    @classmethod
    def get_default(cls, backend: tokenizers.Tokenizer) -> Self:
        """Return RoBERTa's format for a byte-level tokenizer, and BERT's for any other."""
        names = "cls_token", "sep_token", "pad_token", "unk_token", "mask_token"
        if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            tokens = "<s>", "</s>", "<pad>", "<unk>", "<mask>"
            return cls(dict(zip(names, tokens, strict=True)), 2, byte_level=True)
        tokens = "[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"
        return cls(dict(zip(names, tokens, strict=True)), 1, byte_level=False)


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, input_format: InputFormat) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # "[SEP]" in a user's text stays text
        self.backend = backend
        self.input_format = input_format
        self.byte_level = input_format.byte_level
        self.separator_count = input_format.separator_count
        token_ids: dict[str, int] = {}
        for name, token in input_format.special_tokens.items():
            token_id = backend.token_to_id(token)
            if token_id is None:
                raise ValueError(f"its vocabulary lacks the special token {token}")
            token_ids[name] = token_id
        self.special_token_ids = list(token_ids.values())
        self.cls_token_id = token_ids["cls_token"]
        self.sep_token_id = token_ids["sep_token"]
        self.pad_token_id = token_ids["pad_token"]
        self.unk_token_id = token_ids["unk_token"]
        self.mask_token_id = token_ids["mask_token"]
        self.vocab_size = backend.get_vocab_size()
        self.use_cache = False  # whether to cache the ids of large inputs on disk

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load a checkpoint's tokenizer with transformers, or a run's without it."""
        is_checkpoint = (directory / "config.json").exists()
        try:
            return (
                cls.load_from_checkpoint(directory) if is_checkpoint else cls.load_saved(directory)
            )
        except CheckpointError as error:
            raise UserError(str(error)) from error
        except Exception as error:  # `tokenizers` raises plain Exception
            hint = "use another model" if is_checkpoint else f"restore its {TOKENIZER_FILE}"
            raise UserError(f"{directory} has no usable tokenizer ({error}); {hint}") from error

    @classmethod
    def load_saved(cls, directory: Path) -> Self:
        backend = tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        if not (directory / FORMAT_FILE).exists():
            return cls(backend, InputFormat.get_default(backend))
        return cls(backend, InputFormat(**json.loads((directory / FORMAT_FILE).read_bytes())))

    @classmethod
    def load_from_checkpoint(cls, directory: Path) -> Self:
        hf_tokenizer = load_hf_tokenizer(directory)
        input_format = infer_input_format(hf_tokenizer)
        state = json.loads(hf_tokenizer.backend_tokenizer.to_str())
        # An added token without an embedding row is tokenized as ordinary text.
        row_count = load_hf_config(directory).vocab_size
        state["added_tokens"] = [
            token for token in state["added_tokens"] if token["id"] < row_count
        ]
        # Special tokens are not matched in a user's text, but markers such as [E1] must be.
        for token in state["added_tokens"]:
            token["special"] = token["content"] in input_format.special_tokens.values()
        if state["model"]["type"] == "Unigram":  # which has them as its most probable pieces
            for piece in state["model"]["vocab"]:
                if piece[0] in input_format.special_tokens.values():
                    piece[1] = UNREACHABLE_PIECE_SCORE
        return cls(tokenizers.Tokenizer.from_str(json.dumps(state)), input_format)

    def serialize(self) -> dict[str, str]:
        """Return the contents of the files that `load_saved` reads, by file name."""
        files = {TOKENIZER_FILE: self.backend.to_str()}
        if self.input_format != InputFormat.get_default(self.backend):
            files[FORMAT_FILE] = json.dumps(asdict(self.input_format))
        return files

    def lowercase_if_uncased(self) -> None:
        """Lowercase the text if the vocabulary has no uppercase letter, which would become [UNK]."""
        normalizer = self.backend.normalizer
        if not getattr(normalizer, "lowercase", True) and not has_cased_vocabulary(self.backend):
            normalizer.strip_accents = bool(normalizer.strip_accents)  # None follows `lowercase`
            normalizer.lowercase = True

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated ids of `texts`, and each text's [start, end) span in them."""
        if not self.use_cache or len(texts) < MIN_CACHED_TEXTS:
            ids, lengths = self.tokenize(texts)
            return ids, lengths_to_spans(lengths)
        path = get_cache_directory() / f"{self.compute_cache_key(texts)}.npy"
        try:
            cached = np.load(path)
            os.utime(path)  # mark as recently used for trim_cache
        except (OSError, ValueError, EOFError):
            ids, lengths = self.tokenize(texts)
            cached = np.concatenate([lengths, ids], dtype=np.int32)
            # A failed cache write is not an error.
            with suppress(UserError), write_atomically(path) as temporary_path:
                np.save(temporary_path, cached)
        return cached[len(texts) :], lengths_to_spans(cached[: len(texts)])

    def compute_cache_key(self, texts: Sequence[str]) -> str:
        digest = hashlib.sha256(f"{tokenizers.__version__} {self.backend.to_str()}".encode())
        for start in range(0, len(texts), CHUNK_SIZE):
            chunk = texts[start : start + CHUNK_SIZE]
            digest.update(np.fromiter(map(len, chunk), np.int64).data)
            digest.update("".join(chunk).encode(errors="surrogatepass"))
        return digest.hexdigest()[:32]

    def tokenize(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Return the concatenated ids and each text's length. `tokenizers` uses every core."""
        id_arrays = [np.empty(0, np.int32)]
        lengths: list[int] = []
        for start in range(0, len(texts), CHUNK_SIZE):
            chunk = replace_lone_surrogates(texts[start : start + CHUNK_SIZE])
            encodings = self.backend.encode_batch_fast(chunk, add_special_tokens=False)
            id_lists = [encoding.ids for encoding in encodings]
            lengths += map(len, id_lists)
            id_arrays.append(np.fromiter(chain.from_iterable(id_lists), np.int32))
        return np.concatenate(id_arrays), lengths

    def encode_with_offsets(self, texts: Sequence[str]) -> Iterator[tokenizers.Encoding]:
        """Yield each text's full encoding, with character offsets and word indices."""
        for start in range(0, len(texts), CHUNK_SIZE):
            chunk = replace_lone_surrogates(texts[start : start + CHUNK_SIZE])
            yield from self.backend.encode_batch(chunk, add_special_tokens=False)

    def count_special_tokens(self, text_count: int) -> int:
        """Return the number of special tokens in a sequence of `text_count` (1 or 2) texts."""
        return 2 + self.separator_count * (text_count - 1)


def infer_input_format(hf_tokenizer: Any) -> InputFormat:
    """Return the format in which a transformers tokenizer encodes a text and a pair."""
    backend = hf_tokenizer.backend_tokenizer
    special_tokens = {
        name: hf_tokenizer.special_tokens_map.get(name, default_token)
        for name, default_token in InputFormat.get_default(backend).special_tokens.items()
    }
    text = hf_tokenizer.tokenize("a")
    single_tokens = hf_tokenizer.convert_ids_to_tokens(hf_tokenizer("a").input_ids)
    pair_tokens = hf_tokenizer.convert_ids_to_tokens(hf_tokenizer("a", "a").input_ids)
    first, *_, last = pair_tokens
    separator_count = len(pair_tokens) - 2 * len(text) - 2
    expected_pair = [first, *text, *[last] * separator_count, *text, last]
    if separator_count < 1 or pair_tokens != expected_pair or single_tokens != [first, *text, last]:
        raise ValueError(f"it encodes a pair as {' '.join(pair_tokens)}, not [CLS] a [SEP] a [SEP]")
    return InputFormat(
        special_tokens | {"cls_token": first, "sep_token": last},
        separator_count,
        byte_level="ByteLevel" in repr(backend.pre_tokenizer),
    )


def replace_lone_surrogates(texts: Sequence[str]) -> list[str]:
    """Replace each lone surrogate with `?`, which preserves the character offsets.

    JSON can encode lone surrogates, but `tokenizers` rejects them.
    """
    return [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]


def lengths_to_spans(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the [N, 2] starts and ends of consecutive spans with the given `lengths`."""
    span_lengths = np.asarray(lengths, dtype=np.int64)
    ends = span_lengths.cumsum()
    return np.stack([ends - span_lengths, ends], axis=1)
