"""Tokenize plain text, once and in chunks, into a cached memory-mapped corpus."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from datasets import (
    CHINESE_RANGE,
    MAX_FIELD_LENGTH,
    Schema,
    detect_format,
    open_text,
    read_examples,
)
from multitask_bert.data.cache import get_cache_directory
from multitask_bert.data.conll import read_conll
from multitask_bert.data.squad import has_questions, read_questions
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.files import write_atomically

log = logging.getLogger(__name__)
WORD_START = 1  # flag of a token that starts a word or phrase
SENTENCE_START_FLAG = 2  # flag of a token that starts a sentence
CACHE_VERSION = 3  # increment when a change to this file or to a reader changes the cached tokens
TOKEN_DTYPE = np.dtype([("id", "<i4"), ("boundary_flags", "u1")])
# A word, a Chinese character or a punctuation mark.
WORD_PATTERN = re.compile(rf"[^\W{CHINESE_RANGE}]+|\S")
TITLE_PATTERN = re.compile(r"= [^=].* =")  # a WikiText article; a section has more `=` signs
SENTENCE_START_PATTERN = re.compile(r"(?<=[.!?])\s+(?=[A-Z\"])|(?<=[。！？])(?![”’」])")
Paragraph = tuple[int, str]  # the document's index and the paragraph's text


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def read_paragraphs(path: Path, schema: Schema, encoding: str | None) -> Iterator[Paragraph]:
    """Yield the paragraphs of a plain text file, or the texts of another task's data file."""
    suffix = path.suffix.lower()
    is_structured = detect_format(path, encoding) != "text"
    if is_structured and not schema.text and has_questions(path, encoding):
        passages = (example.texts[1] for example in read_questions(path, Schema(), False, encoding))
        yield from enumerate(dict.fromkeys(passages))
    elif is_structured or suffix in (".csv", ".tsv", ".json", ".jsonl", ".parquet"):
        examples = read_examples(path, Schema(text=schema.text), None, encoding=encoding)
        for document_index, example in enumerate(examples):
            for text in example.texts:
                yield document_index, text
    elif suffix in (".conll", ".conllu"):
        examples = read_conll(path, schema, encoding)
        yield from enumerate(" ".join(example.texts) for example in examples)
    else:
        with open_text(path, encoding) as file:
            document_index = 0
            follows_blank_line = True
            has_titles = None  # decided by the first non-blank line
            for line in iter(lambda: file.readline(MAX_FIELD_LENGTH), ""):
                if text := line.strip():
                    is_title = follows_blank_line and bool(TITLE_PATTERN.fullmatch(text))
                    if has_titles is None:
                        has_titles = is_title
                    starts_document = is_title if has_titles else follows_blank_line
                    if starts_document:
                        document_index += 1
                    yield document_index, text
                follows_blank_line = not text


def build_word_segmenter(
    segment_chinese: bool, phrase_file: str | None, encoding: str | None
) -> Callable[[str], np.ndarray]:
    """Return a function that flags the non-initial characters of Chinese words and listed phrases."""
    phrases_by_first_word: dict[str, list[str]] = {}
    if phrase_file:
        with open_text(Path(phrase_file), encoding) as lines:
            unique_phrases = {line.strip().lower() for line in lines} - {""}
        for phrase in sorted(unique_phrases, key=len, reverse=True):
            phrases_by_first_word.setdefault(WORD_PATTERN.findall(phrase)[0], []).append(phrase)

    def find_continuation_characters(text: str) -> np.ndarray:
        is_continuation = np.zeros(len(text) + 1, bool)
        if segment_chinese and re.search(f"[{CHINESE_RANGE}]", text):
            for _, start, end in import_segmenter().tokenize(text):
                is_continuation[start + 1 : end] = True
        for word in WORD_PATTERN.finditer(text) if phrases_by_first_word else ():
            for phrase in phrases_by_first_word.get(word[0].lower(), ()):
                end = word.start() + len(phrase)
                ends_at_boundary = not re.fullmatch(
                    rf"[^\W{CHINESE_RANGE}]{{2}}", text[end - 1 : end + 1]
                )
                if ends_at_boundary and text[word.start() : end].lower() == phrase:
                    is_continuation[word.start() + 1 : end] = True
                    break
        return is_continuation

    return find_continuation_characters


def import_segmenter() -> Any:
    try:
        import rjieba
    except ImportError:
        raise UserError(
            "masking Chinese words requires the rjieba segmenter; run `pip install rjieba`"
        ) from None
    return rjieba


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # of TOKEN_DTYPE; each document ends with [SEP]
    ends: np.ndarray  # each document's exclusive end index in `tokens`


def open_corpus(
    files: Sequence[str],
    split_name: str,
    schema: Schema,
    tokenizer: Tokenizer,
    encoding: str | None,
    *,
    segment_chinese: bool,
    phrase_file: str | None,
    excluded_texts: Set[str] = frozenset(),
) -> Corpus:
    """Return the corpus of `files`, which are tokenized unless it is cached.

    `split_name` is `all`, or else `train` or `dev`, where `dev` is every tenth document.
    Paragraphs in `excluded_texts`, which are normalized, are left out.
    """
    suffixes = [Path(filename).suffix.lower() for filename in files]
    key_fields = (CACHE_VERSION, split_name, schema.text, segment_chinese, encoding, suffixes)
    digest = hashlib.sha256(f"{key_fields}{tokenizer.backend.to_str()}".encode())
    digest.update(ascii(sorted(excluded_texts)).encode())
    for filename in filter(None, (phrase_file, *files)):
        digest.update(b"\0")  # a file boundary is also a document boundary
        with open_text(Path(filename), "latin-1") as file:  # Latin-1 preserves every byte
            while block := file.read(1 << 20):
                digest.update(block.encode("latin-1"))
    cache_key = digest.hexdigest()[:32]
    tokens_path = get_cache_directory() / f"{cache_key}.tokens"
    ends_path = get_cache_directory() / f"{cache_key}.ends"
    with suppress(FileNotFoundError):
        os.utime(tokens_path)  # mark as recently used for trim_cache
        os.utime(ends_path)
        return Corpus(np.memmap(tokens_path, TOKEN_DTYPE, "r"), np.fromfile(ends_path, np.int64))
    chunks = tokenize_paragraphs(
        iterate_split_paragraphs(files, split_name, schema, encoding, excluded_texts),
        tokenizer,
        build_word_segmenter(segment_chinese, phrase_file, encoding),
    )
    corpus = None
    try:
        with (
            write_atomically(tokens_path) as temporary_path,
            temporary_path.open("wb+") as tokens_file,
        ):
            ends = write_tokens(chunks, tokens_file, tokenizer.sep_token_id)
            if not len(ends) or ends[-1] == len(ends):  # no token other than [SEP]
                if split_name == "dev":
                    raise UserError(
                        f"{files[0]} is one document, so none is held out; "
                        "separate documents with blank lines, or set `dev`"
                    )
                raise UserError(f"{files[0]} has no text; use a non-empty file")
            corpus = Corpus(np.memmap(tokens_file, TOKEN_DTYPE, "r"), ends)
        with write_atomically(ends_path) as temporary_path:
            ends.tofile(temporary_path)
    except UserError:
        if corpus is None:  # otherwise the cache was deleted, and the mapped file is still readable
            raise
    return corpus


def write_tokens(chunks: Iterator[np.ndarray], file: BinaryIO, sep_token_id: int) -> np.ndarray:
    """Write the chunks to `file`, and return each document's exclusive end index."""
    document_ends = [np.empty(0, np.int64)]
    token_count = 0
    for chunk in chunks:
        document_ends.append(token_count + 1 + np.flatnonzero(chunk["id"] == sep_token_id))
        token_count += file.write(chunk.tobytes()) // TOKEN_DTYPE.itemsize
    file.flush()
    return np.concatenate(document_ends)


def iterate_split_paragraphs(
    files: Sequence[str],
    split_name: str,
    schema: Schema,
    encoding: str | None,
    excluded_texts: Set[str],
) -> Iterator[str | None]:
    """Yield the paragraphs of `split_name`, with None after each document."""
    global_index = -1  # of the document, across all files
    current_document = None
    is_selected = has_text = False
    excluded_count = 0
    for file in files:
        for document_index, text in read_paragraphs(Path(file), schema, encoding):
            if (file, document_index) != current_document:
                if has_text:
                    yield None
                has_text = False
                global_index += 1
                current_document = file, document_index
                is_dev = global_index % 10 == 1
                is_selected = split_name == "all" or is_dev == (split_name == "dev")
            if is_selected and excluded_texts and normalize_text(text) in excluded_texts:
                excluded_count += 1
            elif is_selected:
                has_text = True
                yield text
    if has_text:
        yield None
    if excluded_count:
        log.info(f"{files[0]}: left out {excluded_count:,} text(s) that are in dev or test data")


def find_chinese_boundaries(text: str) -> np.ndarray:
    """Return whether each offset, up to `len(text)`, is next to a Chinese character."""
    is_boundary = np.zeros(len(text) + 1, bool)
    for match in re.finditer(f"[{CHINESE_RANGE}]+", text):
        is_boundary[match.start() : match.end() + 1] = True
    return is_boundary


def tokenize_paragraphs(
    paragraphs: Iterator[str | None],
    tokenizer: Tokenizer,
    find_continuation_characters: Callable[[str], np.ndarray],
) -> Iterator[np.ndarray]:
    """Yield one TOKEN_DTYPE array per chunk of paragraphs. A None paragraph becomes [SEP]."""
    while chunk := list(islice(paragraphs, 256)):
        token_arrays = []
        encodings = tokenizer.encode_with_offsets([text or "" for text in chunk])
        for text, encoding in zip(chunk, encodings, strict=True):
            if text is None:
                token_arrays.append(np.array([(tokenizer.sep_token_id, WORD_START)], TOKEN_DTYPE))
            elif len(encoding):
                # A SentencePiece or byte-level token's offsets may include the space before it.
                token_offsets = np.array(
                    [start + text.startswith(" ", start) for start, _ in encoding.offsets]
                )
                is_word_start = np.diff(np.array(encoding.word_ids), prepend=-1) != 0
                # Those tokenizers, unlike WordPiece, treat consecutive Chinese characters as a word.
                is_new_offset = np.diff(token_offsets, prepend=-1) > 0
                is_word_start |= is_new_offset & find_chinese_boundaries(text)[token_offsets]
                is_word_start &= ~find_continuation_characters(text)[token_offsets]
                sentence_offsets = [match.end() for match in SENTENCE_START_PATTERN.finditer(text)]
                is_sentence_start = is_word_start & np.isin(token_offsets, [0, *sentence_offsets])
                flags = is_word_start * WORD_START + is_sentence_start * SENTENCE_START_FLAG
                tokens = np.zeros(len(encoding), TOKEN_DTYPE)
                tokens["id"] = encoding.ids
                tokens["boundary_flags"] = flags
                token_arrays.append(tokens)
        yield np.concatenate([np.empty(0, TOKEN_DTYPE), *token_arrays])
