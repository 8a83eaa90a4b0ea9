"""The `embed` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from multitask_bert.cli.arguments import add_base_model_flag, build_parser, get_explicit_settings
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.files import (
    escape_control_characters,
    format_json_line,
    write_atomically,
    write_text,
)
from multitask_bert.inference.embedder import Embedder
from multitask_bert.inference.text_input import read_texts
from multitask_bert.runs.outputs import check_output_path
from multitask_bert.tasks.sentence_pooling import POOLING_MODES


def add_embedding_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `search` shares. Their `dest` differs from the training settings' names."""
    parser.add_argument(
        "--text_column",
        dest="column",
        metavar="NAME",
        help="the table's column to embed (default: the run's, or a usual name such as text)",
    )
    parser.add_argument(
        "--pooling",
        dest="vector_pooling",
        choices=POOLING_MODES,
        help="replaces the model's own pooling, normalization and length limit",
    )


def write_token_list(
    path: Path, embedder: Embedder, texts: Sequence[str], token_vectors: list[np.ndarray]
) -> None:
    """Write one JSON line per text, with the tokens that have a vector and their offsets."""
    encodings = embedder.task.tokenizer.encode_with_offsets(texts)
    lines = []
    for encoding, vectors in zip(encodings, token_vectors, strict=True):
        token_count = len(vectors)  # less than the encoding's length if the text was truncated
        record = {
            "tokens": encoding.tokens[:token_count],
            "offsets": encoding.offsets[:token_count],
        }
        lines.append(format_json_line(record))
    write_text(path, "".join(lines))


def main(arguments: Sequence[str], _model_class: type[CourseModel]) -> None:
    """Embed texts as vectors. With several --text values, print their cosine similarities."""
    parser = build_parser(main, "device", "precision", "encoding")
    parser.add_argument("source", metavar="RUN_OR_MODEL")
    add_base_model_flag(parser)
    add_embedding_flags(parser)
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--input", type=Path, metavar="FILE", help="a .txt with one text per line, or a table"
    )
    input_group.add_argument("--text", action="extend", nargs="+", help="one or more texts")
    parser.add_argument("--output", type=Path, metavar="FILE.npy", help="a row for each text")
    level_group = parser.add_mutually_exclusive_group()
    level_group.add_argument("--word", help="embed this word in each text, not the whole text")
    level_group.add_argument(
        "--tokens", action="store_true", help="a row for each token, listed in FILE.tokens.jsonl"
    )
    args = parser.parse_strictly(arguments)
    check_output_path(args.output, [".npy"], [args.input])
    if args.tokens and args.output:
        check_output_path(args.output.with_suffix(".tokens.jsonl"), input_paths=[args.input])
    if (args.input or args.tokens) and not args.output:
        flag = "--input" if args.input else "--tokens"
        raise UserError(f"{flag} requires --output FILE.npy")
    if args.column and not args.input:
        raise UserError(f"--text_column {args.column} requires --input FILE")
    settings = Settings(**get_explicit_settings(args))
    embedder = Embedder(
        args.source,
        settings.device,
        settings.precision,
        settings.encoding,
        args.base_model,
        args.vector_pooling,
    )
    examples = []
    if args.input:
        examples = read_texts(args.input, args.column, embedder.specs, settings.encoding)
    texts = args.text or [example.texts[0] for example in examples]
    if examples and examples[-1].line - examples[0].line >= len(examples):
        print(f"{args.input} has lines that start no text, such as empty ones; they get no vector")
    if not texts:
        raise UserError(f"{args.input} is empty; --input requires at least one text")
    if args.tokens:
        token_vectors = embedder.tokens(texts)
        write_token_list(args.output.with_suffix(".tokens.jsonl"), embedder, texts, token_vectors)
        vectors = np.concatenate(token_vectors)
    elif args.word:
        vectors = embedder.words(texts, args.word)
    else:
        vectors = embedder.sentences(texts)
    if args.output:
        with write_atomically(args.output) as temporary_path:
            np.save(temporary_path, vectors)
        print(f"Wrote {len(vectors):,} vectors of size {vectors.shape[1]} to {args.output}")
    elif len(texts) == 1:
        print(vectors[0].tolist())
    if args.text and len(texts) > 1 and not args.tokens:
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for cosines, text in zip(unit_vectors @ unit_vectors.T, texts, strict=True):
            print(*(f"{cosine:5.2f}" for cosine in cosines), "", escape_control_characters(text))
