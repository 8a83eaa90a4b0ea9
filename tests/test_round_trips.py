"""Files that `csv.writer` and pandas write are read exactly, for seeded random cells."""

import csv
import random
from pathlib import Path

import pandas as pd
import pytest

from datasets import DataFormatError, Schema, parse_label_values, read_examples

FRAGMENTS = [*"ab \"',;|\t\n\\[{#é’字😀", "\r\n", '""', "\n\n", "text", "NA"]
FILE_COUNT = 40


def generate_texts(generator, count):
    texts = []
    while len(texts) < count:
        if text := "".join(generator.choices(FRAGMENTS, k=generator.randint(1, 8))).strip():
            texts.append(text)
    return texts


def generate_frames():
    for seed in range(FILE_COUNT):
        generator = random.Random(seed)
        row_count = generator.randint(1, 6)
        names = generator.choice([["text"], ["text", "label"], ["text1", "text2", "label"]])
        columns = {name: generate_texts(generator, row_count) for name in names}
        if "label" in columns:
            columns["label"] = generator.choices(["yes", "no, never", '5" disk'], k=row_count)
        yield pd.DataFrame(columns)


def assert_file_matches_frame(path, frame, schema=None):
    try:
        examples = list(read_examples(path, schema or Schema(), str, ["label"]))
    except DataFormatError as error:
        assert "a quote may be text" in str(error)
        assert len({line.count(b"\t") for line in path.read_bytes().splitlines()}) == 1
        return  # this is also a complete unquoted TSV file
    actual = [(*example.texts, *filter(None, [example.label])) for example in examples]
    assert actual == list(frame.itertuples(index=False, name=None))
    assert [example.id for example in examples] == list(map(str, frame.index))


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_csv_writer_round_trips(separator, quoting, encoding):
    for index, frame in enumerate(generate_frames()):
        path = Path(f"{index}.csv").resolve()
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=separator, quoting=quoting)
            writer.writerows([frame.columns, *frame.to_numpy()])
        assert_file_matches_frame(path, frame)


@pytest.mark.parametrize("separator", "\t,;")
def test_csv_writer_round_trips_without_header(separator):
    for index, frame in enumerate(generate_frames()):
        if "text2" in frame:
            path = Path(f"{index}.csv").resolve()
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, delimiter=separator).writerows(frame.to_numpy())
            assert_file_matches_frame(path, frame, Schema(text=(0, 1), label=2))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("to_csv", {}),
        ("to_csv", {"index": False}),
        ("to_csv", {"sep": "\t"}),
        ("to_csv", {"sep": ";", "quoting": csv.QUOTE_NONNUMERIC}),
        ("to_json", {}),
        ("to_json", {"orient": "records", "lines": True, "force_ascii": False}),
        ("to_json", {"orient": "records", "indent": 2}),
        ("to_json", {"orient": "split"}),
        ("to_json", {"orient": "index"}),
        ("to_json", {"orient": "table"}),
        ("to_parquet", {}),
    ],
    ids=str,
)
def test_pandas_round_trips_under_any_suffix(method, options):
    for index, frame in enumerate(generate_frames()):
        path = Path(f"{index}.data").resolve()
        getattr(frame, method)(path, **options)
        assert_file_matches_frame(path, frame)


@pytest.mark.parametrize("container_type", [list, tuple, lambda names: pd.Series(names).to_numpy()])
def test_pandas_round_trips_label_lists(container_type):
    generator = random.Random(0)
    expected = [generate_texts(generator, generator.randint(1, 20)) for _ in range(100)]
    frame = pd.DataFrame({"text": "a", "label": list(map(container_type, expected))})
    frame.to_csv("lists.csv")
    examples = read_examples(Path("lists.csv"), Schema(), parse_label_values, ["label"], None, ())
    assert [example.label for example in examples] == [
        None if names == ["NA"] else names for names in expected
    ]
