import csv
import io
import json
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_file

from datasets import (
    MAX_FIELD_LENGTH,
    QUORA,
    SST,
    STS,
    DataFormatError,
    Schema,
    parse_class,
    parse_score,
    read_examples,
)

HEADER = ["id", "sentence1", "sentence2", "similarity"]
ROWS = [
    ["a", "The café’s open, isn’t it?", 'He said "no"; twice', "4.6"],
    ["b", "null", "NA", "0.0"],
]
EXPECTED_ROWS = [("a", tuple(ROWS[0][1:3]), 4.6), ("b", ("null", "NA"), 0.0)]


def read_rows(path, schema=STS, encoding=None):
    if schema.labels:
        parse_label = partial(parse_class, classes=schema.labels)
    else:
        parse_label = partial(parse_score, bounds=schema.range)
    examples = read_examples(Path(path), schema, parse_label, ["label", "score"], encoding)
    return [(example.id, example.texts, example.label) for example in examples]


def format_table(rows, separator="\t", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_terminator", ["\n", "\r\n"])
def test_read_examples_handles_separators_encodings_and_line_terminators(
    separator, encoding, line_terminator
):
    text = format_table([HEADER, *ROWS], separator, lineterminator=line_terminator)
    assert read_rows(write_file("t.csv", text, encoding)) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [[" ID ", "Sentence 1", "SENTENCE_2", "Similarity"], *ROWS],
        [["Scores for March"], [], HEADER, ROWS[0], [], ["", "", "", ""], ROWS[1], []],
        [
            ["note", *row[::-1], "label"] if row is HEADER else ["x", *row[::-1], "y"]
            for row in [HEADER, *ROWS]
        ],
        [HEADER, *([*row[:3], row[3].replace(".", ",")] for row in ROWS)],
    ],
    ids=["header case", "title and empty rows", "reordered and extra columns", "decimal commas"],
)
@pytest.mark.parametrize("separator", "\t,;")
def test_read_examples_normalizes_irregular_tables(rows, separator):
    assert read_rows(write_file("t.tsv", format_table(rows, separator))) == EXPECTED_ROWS


def test_read_examples_reads_jsonl_and_parquet():
    records = [dict(zip(HEADER, [*row[:3], float(row[3])], strict=True)) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(records), "t.parquet")
    write_file("t.jsonl", "\n\n".join(map(json.dumps, records)))
    assert read_rows("t.jsonl") == EXPECTED_ROWS
    assert read_rows("t.parquet") == EXPECTED_ROWS


def test_read_examples_reads_json_array():
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    assert read_rows(write_file("t.json", json.dumps(records, indent=1))) == EXPECTED_ROWS


def test_read_examples_detects_gbk_and_accepts_explicit_encoding():
    text = "text,label\n这家店的服务很好，菜也新鲜。,1\n等了一个小时才上菜，再也不来了。,0\n"
    expected = read_rows(write_file("b.csv", text), SST)
    assert read_rows(write_file("a.csv", text, "gbk"), SST) == expected
    path = write_file("c.csv", "text,label\nПривет,1\n", "cp1251")
    assert read_rows(path, SST, "cp1251")[0][1] == ("Привет",)


@given(
    st.lists(
        st.sampled_from(['"open', 'close"', "plain", 'a "b" c', '"a" b']), min_size=1, max_size=6
    )
)
def test_read_examples_preserves_rows_and_quotes_in_unquoted_tsv(tmp_path_factory, texts):
    texts = [*texts, 'a 5" disk']  # `csv.writer` would enclose this field
    text = "sentence1\tsentence2\tsimilarity\n" + "".join(f"{text}\tx\t1\n" for text in texts)
    path = write_file(tmp_path_factory.getbasetemp() / "raw.tsv", text)
    assert [pair[0] for _, pair, _ in read_rows(path)] == texts


def test_tsv_field_with_newline_and_tab_is_one_field_or_an_error():
    rows = [["label", "text"], ["0", "line one\n1\ttwo"], ["1", "d"]]
    path = write_file("a.tsv", format_table(rows, lineterminator="\r\n"))
    assert read_rows(path, SST) == [("0", ("line one\n1\ttwo",), "0"), ("1", ("d",), "1")]
    with pytest.raises(DataFormatError, match="line 2: a quote may be text"):
        read_rows(write_file("b.tsv", format_table(rows)), SST)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a; b,1\nc; d,2\n", [("a; b", 1), ("c; d", 2)]),
        ("a;1,5\nb;2,5\n", [("a", 1.5), ("b", 2.5)]),
        ("a, b\t1\nc, d\t2\n", [("a, b", 1), ("c, d", 2)]),
    ],
)
def test_csv_suffix_prefers_comma_to_semicolon_without_header(text, expected):
    rows = read_rows(write_file("t.csv", text), Schema(text=(0,), label=1))
    assert [(texts[0], label) for _, texts, label in rows] == expected


@pytest.mark.parametrize("index", [0, 2])
def test_header_cell_may_contain_newline(index):
    rows = [["text", "label"], ["a", "1"]]
    rows[0].insert(index, "Notes\n\n(optional)")
    rows[1].insert(index, "x")
    assert read_rows(write_file("t.csv", format_table(rows, ",")), SST) == [("0", ("a",), "1")]


def test_json_lines_key_may_first_appear_in_last_record():
    path = write_file("t.jsonl", '{"text": "a"}\n' * 1001 + '{"text": "b", "label": 1}\n')
    assert read_rows(path, SST)[-1] == ("1001", ("b",), "1")


def test_read_examples_handles_literal_quotes_bom_and_sparse_gbk():
    path = write_file("a.csv", 'text;label\n"Jaws" is great;1\n')
    assert read_rows(path, SST)[0][1] == ('"Jaws" is great',)
    path = write_file("b.csv", "id,text,label\nx,a,1\n", "utf-8-sig")
    assert read_rows(path, SST, "utf-8")[0][0] == "x"
    text = "text,label\n" + "The film was a very good one.,1\n" * 200 + "这部电影很好看,1\n"
    assert read_rows(write_file("c.csv", text, "gbk"), SST)[-1][1] == ("这部电影很好看",)


def test_read_examples_accepts_float_and_missing_labels():
    path = write_file("t.csv", "question1,question2,is_duplicate\na,b,1.0\nc,d,\ne,f,-\ng,h,0\n")
    assert [label for *_, label in read_rows(path, QUORA)] == ["1", None, None, "0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "line 1: no column 'sentence1' and 'sentence2'"),
        (
            "sentence1,sentence2,similarity\na,b,1\n\na,b,7\n",
            "line 4: score 7 is out of range; use 0 to 5",
        ),
        ("sentence1,sentence2,similarity\na,b,inf\n", "line 2: score 'inf' is not a number"),
        ("sentence1,sentence2,similarity\na,b, and c,1\n", "line 2: 4 fields where 3"),
        ("sentence1,sentence2,similarity\na,b\n", "line 2: 2 columns where 3"),
        ('sentence1,sentence2,similarity\n"a, z,b,1\nc,d,2\n', "line 2: .*quotes"),
        ("sentence1,sentence2,label,score\na,b,1,2\n", "label and score could each be the label"),
        ('{"sentence1": "a", "sentence2": "b"}\n{"sentence1": \n', "line 2: invalid JSON"),
        pytest.param('{"sentence1": ' + "[" * 200_000, "nested too deeply", id="nesting"),
        pytest.param(
            f"sentence1,sentence2,score\n{'a' * (MAX_FIELD_LENGTH + 1)},b,1\n",
            "line 2: .*field",
            id="size",
        ),
    ],
)
def test_read_examples_error_names_file_and_line(text, message):
    with pytest.raises(DataFormatError, match=f"t.csv.*{message}"):
        read_rows(write_file("t.csv", text))


def test_read_examples_rejects_ambiguous_thousands_separator():
    with pytest.raises(DataFormatError, match="decimals or thousands"):
        read_rows(write_file("t.tsv", "text\tscore\na\t1,234\n"), Schema())


@pytest.mark.parametrize(
    ("file", "schema", "row_count", "labeled_count"),
    [
        ("course/ids-sst-train.csv", SST, 8544, 8544),
        ("course/ids-sst-test-student.csv", SST, 2210, 0),
        ("course/quora-dev.csv", QUORA, 20214, 20212),
        ("course/sts-train.csv", STS, 6040, 6040),
        ("course/sts-test-student.csv", STS, 1725, 0),
        ("course/ids-cfimdb-dev.csv", SST, 245, 245),
        ("layouts/glue_stsb.head.tsv", STS, 39, 39),
    ],
)
def test_read_examples_keeps_every_row_of_public_files(
    public_data_directory, file, schema, row_count, labeled_count
):
    examples = read_rows(public_data_directory / file, schema)
    assert (len(examples), sum(label is not None for *_, label in examples)) == (
        row_count,
        labeled_count,
    )


@pytest.mark.parametrize(
    ("file", "schema", "header_line_count"),
    [
        ("glue_train.head.tsv", QUORA, 1),
        ("kaggle_r_export.head.csv", QUORA, 1),
        ("bimpm_dev.head.tsv", Schema(text=(1, 2), label=0, labels=("0", "1")), 0),
        (
            "snli_native.head.jsonl",
            Schema(label="gold_label", labels=("neutral", "entailment", "contradiction")),
            0,
        ),
    ],
)
def test_read_examples_reads_other_public_layouts(
    public_data_directory, file, schema, header_line_count
):
    path = public_data_directory / "layouts" / file
    examples = read_rows(path, schema)
    assert len(examples) == len(path.read_bytes().splitlines()) - header_line_count
    assert all(len(texts) == 2 and " " in texts[0] for _, texts, _ in examples)
