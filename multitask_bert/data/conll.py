"""Read tagged sentences from CoNLL-U, column CoNLL, or tables of lists."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from datasets import (
    CHINESE_RANGE,
    MISSING_VALUES,
    Example,
    Schema,
    check_row_length,
    detect_format,
    find_column,
    normalize_column_name,
    normalize_label,
    open_text,
    parse_container,
    read_first_lines,
    read_lines,
    read_table,
    to_text,
)
from multitask_bert.errors import UserError, format_suggestion

CONLLU_COLUMNS = {"form": 1, "lemma": 2, "upos": 3, "xpos": 4, "feats": 5, "deprel": 7}
WORD_COLUMN_NAMES = ("tokens", "words", "token", "word", "form", "text", "char")
TAG_COLUMN_NAMES = (
    *("tags", "ner_tags", "labels", "tag", "ner_tag", "label"),
    *("ner", "entity", "bio", "iob", "pos_tags", "pos_tag", "upos", "pos"),
)
ENTITY_TAG_PATTERN = re.compile(r"O|[BIMESLU](-.*)?")
DOCUMENT_MARKERS = ("-DOCSTART-", "# newdoc")
MARK = "\u0300"  # represents every combining mark in MARKED_WORD_PATTERN
MARKED_WORD_PATTERN = re.compile(rf"(?:[^\W{CHINESE_RANGE}]{MARK}*)+|\S{MARK}*")


def split_words(text: str) -> tuple[str, ...]:
    """Return the words, Chinese characters and punctuation marks, with their combining marks."""
    marked_text = "".join(
        MARK
        if unicodedata.category(character)[0] == "M" or character in "\u200c\u200d"
        else character
        for character in text
    )
    return tuple(text[slice(*word.span())] for word in MARKED_WORD_PATTERN.finditer(marked_text))


def read_sentences(
    path: Path, schema: Schema, labeled: bool, encoding: str | None
) -> Iterator[Example]:
    """Yield the sentences of a table of lists, a CoNLL file or, unless `labeled`, plain text."""
    if detect_format(path, encoding) != "text" or is_list_table(path, schema, encoding):
        return read_list_table(path, schema, labeled, encoding)
    if labeled or path.suffix.lower() != ".txt" or is_conll_file(path, schema.labels, encoding):
        return read_conll(path, schema, encoding)
    lines = read_lines(path, encoding)
    return (Example(line.id, split_words(line.texts[0]), line=line.line) for line in lines)


def is_list_table(path: Path, schema: Schema, encoding: str | None) -> bool:
    """Return whether a text file is CSV, or has a header above rows of serialized lists."""
    if path.suffix.lower() == ".csv":
        return True
    lines = [line for _, line in read_first_lines(path, encoding)]
    if len(lines) < 2 or not re.search(r"""\[['"]""", lines[1]):
        return False
    header = list(map(normalize_column_name, re.split("[\t,;|]", lines[0])))
    return find_column(header, schema.text or WORD_COLUMN_NAMES) is not None


def split_cells(line: str) -> list[str]:
    line = line.strip("\r\n \t")
    if not line:
        return []
    separator = r"\t+" if "\t" in line else " +"
    return [cell.strip(" ") for cell in re.split(separator, line)]


def is_conll_file(path: Path, tags: Sequence[str], encoding: str | None) -> bool:
    """Return whether a .txt file has one word per line, as opposed to one sentence per line."""
    with open_text(path, encoding) as file:
        lines = [line for line in islice(file, 500) if not line.startswith(("# ", "-DOCSTART-"))]
    rows = [cells for cells in map(split_cells, lines) if cells]
    blank_line_count = len(re.findall(r"\n\s*\n", "\n".join(map(str.strip, lines)).strip()))
    has_sentences = 0 < blank_line_count < len(rows) - 1  # some block has several lines
    if all(len(row) == 1 for row in rows):  # a Chinese sentence also has no spaces
        return has_sentences and sum(len(split_words(row[0])) for row in rows) < 3 * len(rows)
    tagged_row_count = sum(
        len(row) > 1 and (row[-1] in (*tags, "_") or bool(ENTITY_TAG_PATTERN.fullmatch(row[-1])))
        for row in rows
    )
    has_tab_columns = has_sentences and all("\t" in line for line in lines if line.strip())
    return has_tab_columns or tagged_row_count > 0.7 * len(rows)


def read_conll(path: Path, schema: Schema, encoding: str | None) -> Iterator[Example]:
    """Yield the sentences of a CoNLL-U file, or of one with the word first and the tag last."""
    with open_text(path, encoding) as file:
        lines = (line for line in file if line.strip() and not line.startswith(("#", "-DOCSTART-")))
        first_rows = list(map(split_cells, islice(lines, 200)))
        file.seek(0)
        markers = (line for line in file if line.startswith(DOCUMENT_MARKERS))
        has_documents = len(list(islice(markers, 2))) == 2  # otherwise sentences are the groups
    if not first_rows:
        return
    is_conllu = all(len(row) == 10 and row[0][:1].isdigit() for row in first_rows[:3])
    column_count = Counter(map(len, first_rows)).most_common(1)[0][0]
    word_column = schema.text[0] if schema.text else None
    word_index, tag_index = 0, column_count - 1
    names = list(map(normalize_column_name, first_rows[0]))
    word_names = [word_column] if isinstance(word_column, str) else WORD_COLUMN_NAMES
    tag_names = [schema.label] if isinstance(schema.label, str) else TAG_COLUMN_NAMES
    header_word_index = find_column(names, word_names)
    header_tag_index = find_column(names, tag_names)
    header, columns = None, {}
    if is_conllu:
        columns = CONLLU_COLUMNS
        word_index, tag_index = columns["form"], columns["upos"]
    elif header_word_index is not None and header_tag_index is not None:
        header = first_rows[0]
        columns = {name: index for index, name in enumerate(names)}
        word_index, tag_index = header_word_index, header_tag_index
    word_index = resolve_column(path, word_column, word_index, columns, column_count)
    tag_index = resolve_column(path, schema.label, tag_index, columns, column_count)
    rows: list[list[str]] = []
    sentence_count = 0
    start_line_number = 0
    document_id = ""
    with open_text(path, encoding) as file:
        for line_number, line in enumerate(chain(file, [""]), start=1):
            cells = split_cells(line)
            if cells and line[0] in " \t" and len(cells) == column_count - 1:
                cells.insert(0, " ")  # the word is whitespace
            if not cells or cells == header:
                if rows:
                    words = tuple(row[word_index] for row in rows)
                    tags = tuple(row[tag_index] for row in rows)
                    is_unannotated = set(tags) == {"_"} and tag_index != CONLLU_COLUMNS["feats"]
                    is_unannotated |= has_missing_tag(tags, schema)
                    label = None if tag_index == word_index or is_unannotated else tags
                    group = document_id if has_documents and document_id else " ".join(words)
                    yield Example(str(sentence_count), words, label, start_line_number, group)
                    rows = []
                    sentence_count += 1
            elif cells[0] == "-DOCSTART-" or (is_conllu and line.startswith("# newdoc")):
                document_id = f"{path}:{line_number}"
            elif line[0] == "#" and (
                is_conllu or (not rows and line[1:2] == " " and len(cells) != column_count)
            ):
                continue  # a comment; outside CoNLL-U, `#` and hashtags can also be words
            elif len(cells) != column_count:
                raise UserError(
                    f"{path}, line {line_number}: {len(cells)} column(s) where {column_count} are expected; "
                    "put a word and its tag on each line, and a blank line between sentences"
                )
            elif not is_conllu or cells[0].isdigit():  # skip ranges (3-4) and empty nodes (8.1)
                if not rows:
                    start_line_number = line_number
                rows.append(cells)


def has_missing_tag(tags: Sequence[str], schema: Schema) -> bool:
    """Return whether a tag marks a missing value. A name in `schema.labels` never does."""
    return any(tag not in schema.labels for tag in MISSING_VALUES.intersection(tags))


def resolve_column(
    path: Path,
    column: str | int | None,
    default_index: int,
    columns: dict[str, int],
    column_count: int,
) -> int:
    if isinstance(column, str):
        if (name := normalize_column_name(column)) in columns:
            return columns[name]
        hint = format_suggestion(column, columns) if columns else "use its zero-based index"
        raise UserError(f"{path} has no column {column!r}; {hint}")
    if column is not None and 0 < column_count <= column:
        raise UserError(f"{path} has no column {column}; use an index from 0 to {column_count - 1}")
    return default_index if column is None else column


def read_list_table(
    path: Path, schema: Schema, labeled: bool, encoding: str | None
) -> Iterator[Example]:
    """Yield the examples of a table of lists of words and of tags or, unless `labeled`, of texts."""
    word_names = schema.text or ("tokens", "words", "text")

    def find_words_column(header: list[str]) -> int:
        if (index := find_column(header, word_names)) is None:
            raise LookupError(repr(word_names[0]))
        return index

    header, rows = read_table(path, find_words_column, encoding)
    words_index = find_words_column(header)
    tags_index = find_column(header, [schema.label] if schema.label else TAG_COLUMN_NAMES)
    if not labeled:
        tags_index = None
    id_index = find_column(header, ["id"])
    is_text_column = not labeled and header[words_index] not in ("tokens", "words")
    min_column_count = max(words_index, tags_index or 0, id_index or 0) + 1
    for row_index, (line_number, cells) in enumerate(rows):
        if not cells:
            continue
        try:
            check_row_length(cells, min_column_count)
            words = parse_container(cells[words_index])
            if is_text_column and not isinstance(words, list):
                words = list(split_words(to_text(cells[words_index])))
            if not isinstance(words, list):
                raise ValueError(f"expected a list of words, but got {words!r:.40}")
            tags = None if tags_index is None else parse_tags(cells[tags_index], len(words))
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
        if tags and has_missing_tag(tags, schema):
            tags = None
        example_id = str(row_index if id_index is None else cells[id_index])
        texts = tuple(map(str, words))
        yield Example(example_id, texts, tags, line_number, " ".join(texts))


def parse_tags(cell: object, word_count: int) -> tuple[str, ...] | None:
    tags = parse_container(cell)
    if tags == [] or (not isinstance(tags, list) and not to_text(tags)):
        return None
    is_flat_list = isinstance(tags, list) and all(
        isinstance(tag, str | int | float) for tag in tags
    )
    names = tuple(map(normalize_label, tags)) if is_flat_list else ()
    if len(names) != word_count or not all(names):
        raise ValueError(
            f"expected a list of {word_count} tag(s), one per word, but got {tags!r:.80}"
        )
    return names
