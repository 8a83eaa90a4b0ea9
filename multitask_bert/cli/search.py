"""The `search` command."""

import logging
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from multitask_bert.cli.arguments import add_base_model_flag, build_parser, get_explicit_settings
from multitask_bert.cli.embed import add_embedding_flags
from multitask_bert.cli.rows import ROW_SUFFIXES, Row, write_rows
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.inference.search import (
    DEFAULT_TOP_K,
    DUPLICATE_MIN_COSINE,
    SearchIndex,
    check_limits,
)
from multitask_bert.log import configure_logging
from multitask_bert.runs.outputs import check_output_path

log = logging.getLogger(__name__)
QUERY_COLUMNS = {"query_id", "query", "rank", "id", "text", "score"}
PAIR_COLUMNS = {"id1", "id2", "text1", "text2", "score"}


def main(arguments: Sequence[str], model_class: type[CourseModel]) -> None:
    """Find each query's nearest rows in a corpus. Without queries, find its near-duplicate pairs."""
    parser = build_parser(main, "device", "precision", "encoding", "cache_gb")
    parser.add_argument("source", metavar="RUN_OR_MODEL")
    add_base_model_flag(parser)
    parser.add_argument(
        "--corpus",
        type=Path,
        metavar="FILE",
        required=True,
        help="a .txt with one text per line, or a table",
    )
    add_embedding_flags(parser)
    input_group = parser.add_mutually_exclusive_group()
    input_group.add_argument("--text", action="extend", nargs="+", help="one or more queries")
    input_group.add_argument("--input", type=Path, metavar="FILE", help="a file of queries")
    parser.add_argument(
        "--query_column", metavar="NAME", help="the column of --input (default: --text_column)"
    )
    parser.add_argument(
        "--top_k",
        type=int,
        metavar="N",
        default=DEFAULT_TOP_K,
        help=f"neighbours for each query or row (default: {DEFAULT_TOP_K})",
    )
    parser.add_argument(
        "--min_cosine",
        type=float,
        metavar="X",
        help=f"the lowest cosine to list (default: any for a query, {DUPLICATE_MIN_COSINE} for a pair)",
    )
    parser.add_argument("--task", help="rerank with this pair task of the run")
    parser.add_argument(
        "--label", help="the class of --task that means a match (default: 1, true or yes)"
    )
    parser.add_argument(
        "--approximate", action="store_true", help="use a faiss index, which may miss a neighbour"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".csv or .jsonl (default: print JSON Lines)"
    )
    args = parser.parse_strictly(arguments)
    check_output_path(args.output, ROW_SUFFIXES, [args.corpus, args.input])
    if args.query_column and not args.input:
        raise UserError(f"--query_column {args.query_column} requires --input FILE")
    min_cosine = args.min_cosine
    if min_cosine is None:
        min_cosine = -1.0 if args.text or args.input else DUPLICATE_MIN_COSINE
    check_limits(args.top_k, min_cosine)
    settings = Settings(**get_explicit_settings(args))
    with configure_logging(sys.stderr):
        index = SearchIndex(
            args.source,
            args.corpus,
            model_class=model_class,
            text_column=args.column,
            task=args.task,
            label=args.label,
            approximate=args.approximate,
            pooling=args.vector_pooling,
            cache_gb=settings.cache_gb,
            device=settings.device,
            precision=settings.precision,
            encoding=settings.encoding,
            base_model=args.base_model,
        )
        if args.input:
            is_plain_text = args.input.suffix.lower() == ".txt"
            column = args.query_column or (None if is_plain_text else args.column)
            query_ids, queries = index.read_file(args.input, column, "--query_column")
            rows = iterate_query_rows(index, query_ids, queries, args.top_k, min_cosine)
        elif args.text:
            query_ids = [str(query_index) for query_index in range(len(args.text))]
            rows = iterate_query_rows(index, query_ids, args.text, args.top_k, min_cosine)
        else:
            rows = index.iterate_duplicates(args.top_k, min_cosine)
        if first_row := next(rows, None):
            rows = chain([first_row], rows)
        else:
            log.info(f"No pair has a cosine of at least {min_cosine}; lower --min_cosine.")
        write_rows(args.output, rows, is_search_output)


def iterate_query_rows(
    index: SearchIndex, query_ids: list[Any], queries: list[str], top_k: int, min_cosine: float
) -> Iterator[Row]:
    results = index.iterate_matches(queries, top_k, min_cosine)
    for query_id, query, matches in zip(query_ids, queries, results, strict=True):
        for rank, match in enumerate(matches, 1):
            yield {"query_id": query_id, "query": query, "rank": rank} | match


def is_search_output(existing_rows: list[Row], _new_row: Row) -> bool:
    return existing_rows[0].keys() - {"cosine"} in (QUERY_COLUMNS, PAIR_COLUMNS)
