"""Exact and approximate neighbours, the corpus cache, reranking and the `search` command."""

import csv
import json
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    SAMPLE,
    get_error_message,
    make_checkpoint,
    read_jsonl,
    run_cli,
    run_training,
    write_file,
)

from datasets import load_sentiment_data
from multitask_bert import Embedder, Predictor, SearchIndex
from multitask_bert.errors import UserError
from multitask_bert.inference import corpus_cache, neighbors, search
from multitask_bert.inference.approximate import ApproximateIndex
from multitask_bert.inference.neighbors import ExactIndex

CORPUS = [example.texts[0] for example in load_sentiment_data(SAMPLE / "ids-sst-train.csv")][:30]
QUERIES = ["a fine film", CORPUS[3]]
CPU = torch.device("cpu")


def open_index(model, corpus=CORPUS, **options):
    options = {"device": "cpu", "precision": "fp32"} | options
    return SearchIndex(model, corpus, **options)


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_unit_vectors(row_count, seed=0):
    return normalize_rows(np.random.default_rng(seed).normal(size=(row_count, 16)))


def assert_top_neighbors(actual, cosines, top_k, min_cosine):
    order = np.argsort(-cosines, axis=1)[:, :top_k]
    expected = [
        (query_index, row)
        for query_index, rows in enumerate(order)
        for row in rows
        if cosines[query_index, row] >= min_cosine
    ]
    query_indices, rows, actual_cosines = actual.list_matches()
    assert list(zip(query_indices, rows, strict=True)) == expected
    np.testing.assert_allclose(actual_cosines, cosines[query_indices, rows], atol=1e-6)


@pytest.fixture
def embedded_texts(monkeypatch):
    """The texts that `Embedder.sentences` has received."""
    received = []
    embed_sentences = Embedder.sentences

    def record_texts(self, texts):
        received.extend(texts)
        return embed_sentences(self, texts)

    monkeypatch.setattr(Embedder, "sentences", record_texts)
    return received


@pytest.fixture(scope="module")
def pair_run(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search") / "run"
    flags = "--option", "finetune", "--max_train_examples", 32, "--max_dev_examples", 16
    return run_training(tiny_checkpoint, *flags, directory=directory)


@pytest.mark.parametrize("block_rows", [7, 49, 1000])
@pytest.mark.parametrize(("top_k", "min_cosine"), [(1, -1), (10, -1), (60, -1), (3, 0.5)])
def test_blockwise_search_equals_the_full_matrix(monkeypatch, block_rows, top_k, min_cosine):
    monkeypatch.setitem(neighbors.BLOCK_ROWS, "cpu", block_rows)
    vectors, queries = make_unit_vectors(50), make_unit_vectors(20, seed=1)
    index = ExactIndex(vectors, CPU)
    actual = index.search(queries, top_k, min_cosine)
    assert_top_neighbors(actual, queries @ vectors.T, top_k, min_cosine)
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -np.inf)
    assert_top_neighbors(index.search_corpus(top_k, min_cosine), cosines, top_k, min_cosine)


def test_approximate_index_finds_near_copies_with_exact_cosines():
    originals = make_unit_vectors(1000)
    vectors = np.concatenate(
        [originals, normalize_rows(originals + 0.1 * make_unit_vectors(1000, seed=1))]
    )
    index = ApproximateIndex(vectors, Path("index.faiss"))
    rows, other_rows, cosines = index.search_corpus(1, 0.98).list_matches()
    assert len(rows) > 0.98 * len(vectors)
    assert set(abs(rows - other_rows)) == {1000}
    np.testing.assert_allclose(cosines, (vectors[rows] * vectors[other_rows]).sum(1), atol=1e-6)
    expected = index.search(originals[:5], 600, -1).indices  # more than the probed lists hold
    assert all(len(set(row[row >= 0].tolist())) == (row >= 0).sum() for row in expected)
    for _ in range(2):  # read the file, then rebuild the corrupt file
        reopened = ApproximateIndex(vectors, Path("index.faiss"))
        assert torch.equal(reopened.search(originals[:5], 600, -1).indices, expected)
        write_file("index.faiss", "corrupt")


def test_approximate_flag_builds_and_caches_an_index(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(search, "MIN_ROWS", 100)
    corpus = [f"{first} {second}" for first, second in combinations(CORPUS, 2)]
    (matches,) = open_index(tiny_checkpoint, corpus, approximate=True).search(corpus[7:8], 1)
    assert matches == [{"id": 7, "text": corpus[7], "score": pytest.approx(1)}]
    assert sorted(path.suffix for path in Path("cache").iterdir()) == [".faiss", ".npy"]
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UserError, match="pip install faiss-cpu"):
        open_index(tiny_checkpoint, approximate=True)


def test_search_returns_the_nearest_rows_in_any_chunks(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(search, "MAX_CHUNK_MATCHES", 4)
    embedder = Embedder(tiny_checkpoint, "cpu", "fp32")
    queries, corpus = (normalize_rows(embedder.sentences(texts)) for texts in (QUERIES, CORPUS))
    results = open_index(tiny_checkpoint, [" ", *CORPUS]).search(QUERIES, top_k=4)
    for matches, cosines in zip(results, queries @ corpus.T, strict=True):
        assert matches == [
            {"id": row + 1, "text": CORPUS[row], "score": pytest.approx(cosines[row], abs=1e-5)}
            for row in np.argsort(-cosines)[:4]
        ]


def test_duplicates_are_listed_once_and_a_reached_limit_is_reported(tiny_checkpoint, caplog):
    index = open_index(tiny_checkpoint, [*CORPUS, CORPUS[2], CORPUS[2].upper()])
    pairs = index.find_duplicates(min_cosine=1)
    assert {(pair["id1"], pair["id2"]) for pair in pairs} == {(2, 30), (2, 31), (30, 31)}
    assert len(pairs) == 3
    assert not caplog.text
    scores = [pair["score"] for pair in index.find_duplicates(top_k=1, min_cosine=0)]
    assert scores == sorted(scores, reverse=True)
    assert "reached --top_k 1" in caplog.text
    assert open_index(tiny_checkpoint, ["a film"]).find_duplicates() == []


def test_cache_is_reused_only_for_the_same_texts_and_model(tiny_checkpoint, embedded_texts):
    def count_embedded_texts(model=tiny_checkpoint, corpus=CORPUS, **options):
        embedded_texts.clear()
        open_index(model, corpus, **options).find_duplicates()
        return len(embedded_texts)

    assert count_embedded_texts(cache_gb=0) == 30
    assert not Path("cache").exists()
    assert [count_embedded_texts(), count_embedded_texts()] == [30, 0]
    assert count_embedded_texts(corpus=CORPUS[::-1]) == 30
    assert count_embedded_texts(pooling="cls") == 30
    assert count_embedded_texts(precision="bf16") == 30
    assert count_embedded_texts(make_checkpoint("model")) == 0
    assert count_embedded_texts(make_checkpoint("model", initializer_range=0.2)) == 30


def test_interrupted_embedding_continues(tiny_checkpoint, monkeypatch, embedded_texts):
    monkeypatch.setattr(corpus_cache, "CHUNK_SIZE", 8)
    expected = open_index(tiny_checkpoint).search(QUERIES)
    (path,) = Path("cache").iterdir()
    path.write_bytes(path.read_bytes()[: -10 * 32 * 4 - 1])  # 19 complete rows remain
    embedded_texts.clear()
    assert open_index(tiny_checkpoint).search(QUERIES) == expected
    assert embedded_texts == QUERIES + CORPUS[16:]


@pytest.mark.parametrize(("task", "label"), [("sts", None), ("para", None), ("para", "0")])
def test_pair_head_reranks_the_candidates(pair_run, task, label):
    predictor = Predictor(pair_run, device="cpu", precision="fp32")

    def predict_scores(pairs):
        return [
            row["score"] if task == "sts" else row["probabilities"][label or "1"]
            for row in predictor.predict(pairs, task)
        ]

    index = open_index(pair_run, task=task, label=label)
    (matches,) = index.search(QUERIES[:1], top_k=3)
    expected = sorted(predict_scores([(QUERIES[0], text) for text in CORPUS]), reverse=True)[:3]
    assert [match["score"] for match in matches] == pytest.approx(expected, abs=1e-5)
    assert predict_scores([(QUERIES[0], matches[0]["text"])]) == pytest.approx(expected[:1])
    assert matches[0].keys() == {"id", "text", "score", "cosine"}
    pairs = index.find_duplicates(top_k=1, min_cosine=-1)
    expected = predict_scores([(pair["text1"], pair["text2"]) for pair in pairs])
    assert [pair["score"] for pair in pairs] == pytest.approx(sorted(expected)[::-1], abs=1e-5)
    assert index.search(QUERIES[:1], min_cosine=1) == [[]]


def test_command_writes_json_lines_and_csv(tiny_checkpoint, capsys):
    write_file("corpus.csv", "id,body\na,=the film\nb,it rains\nc,\nd,=the film\ne,\n")
    write_file("queries.csv", "id,question\nq7,it rains\n")
    command = "search", tiny_checkpoint, "--corpus", "corpus.csv", "--text_column", "body"
    run_cli(*command, "--text", "it rains", "the film", "--top_k", 2)
    output = capsys.readouterr()
    rows = list(map(json.loads, output.out.splitlines()))
    assert [row["query_id"] + str(row["rank"]) for row in rows] == ["01", "02", "11", "12"]
    assert rows[0]["id"] == "b"
    assert "left out 2 row(s)" in output.err
    run_cli(*command, "--input", "queries.csv", "--query_column", "question", "--output", "o.jsonl")
    assert [(row["query_id"], row["id"]) for row in read_jsonl("o.jsonl")] == [
        ("q7", corpus_id) for corpus_id in "bad"
    ]
    run_cli(*command, "--text", "a film", "--output", "o.csv")
    run_cli(*command, "--min_cosine", 0.9999, "--output", "o.csv")
    assert list(csv.reader(Path("o.csv").read_text().splitlines())) == [
        ["id1", "id2", "text1", "text2", "score"],
        ["a", "d", "'=the film", "'=the film", "1.0"],
    ]
    run_cli(*command, "--text", "a dog", "--min_cosine", 1, "--output", "o.csv")
    assert "No pair has a cosine" in capsys.readouterr().err
    assert not Path("o.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--corpus empty.txt", "empty.txt is empty"),
        ("--corpus header.csv", "header.csv is empty"),
        ("--corpus missing.csv", "No such file"),
        ("--corpus other.csv", "name one with --text_column"),
        ("--input other.csv", "name one with --query_column"),
        ("--input empty.txt", "empty.txt is empty"),
        ("--corpus header.csv --output header.csv", "a data file"),
        ("--output other.csv", "would replace other.csv"),
        ("--top_k 0", "positive integer, got 0"),
        ("--min_cosine 90", "from -1 to 1, got 90"),
        ("--task sst", "does not score pairs"),
        ("--task par", "did you mean 'para'"),
        ("--task para --label yes", "no class 'yes'"),
        ("--label 1", "requires --task"),
    ],
)
def test_bad_input_gets_a_clear_error(pair_run, flags, expected):
    write_file("corpus.txt", "a film\na film\n")
    write_file("empty.txt", "\n")
    write_file("header.csv", "id,text\n")
    write_file("other.csv", "title,year\na film,1999\n")
    arguments = "search", pair_run, "--corpus", "corpus.txt", *flags.split()
    assert expected in get_error_message(run_cli, *arguments)


@pytest.mark.parametrize(
    ("table", "column", "expected_ids"),
    [
        ("user_id,ticket_id,text\nu,t1,a film\n\nu,t2,a dog\n", None, ["t1", "t2"]),
        ("ticket_id,id,text\nt1,7,a film\nt2,8,a dog\n", None, ["7", "8"]),
        ("user_id,title,body\nu,,a film\nu,a dog,\n", "title+body", ["0", "1"]),
        ("5,a film\n6,a dog\n", "1", ["0", "1"]),
    ],
)
def test_corpus_ids_and_columns(tiny_checkpoint, table, column, expected_ids):
    index = open_index(tiny_checkpoint, write_file("corpus.csv", table), text_column=column)
    assert (index.ids, index.texts) == (expected_ids, ["a film", "a dog"])


def test_corpus_may_be_a_data_frame(tiny_checkpoint):
    table = pd.DataFrame({"id": ["a", "b"], "body": ["a café", "a dog"]})
    (matches,) = open_index(tiny_checkpoint, table, text_column="body").search(["a café"], 1)
    assert matches == [{"id": "a", "text": "a café", "score": pytest.approx(1)}]


def test_python_callers_get_user_errors(tiny_checkpoint):
    with pytest.raises(UserError, match="corpus is empty"):
        open_index(tiny_checkpoint, [])
    index = open_index(tiny_checkpoint)
    assert index.search([]) == []
    with pytest.raises(UserError, match="did you mean 'top_k'"):
        index.search(QUERIES, topk=3)
    with pytest.raises(UserError, match="queries must be a list"):
        index.search("a film")
    with pytest.raises(UserError, match="query 1 is empty"):
        index.search(["a film", ""])
    classifier = make_checkpoint("nli", "BertForSequenceClassification", num_labels=3)
    with pytest.raises(UserError, match="name the one that means a match"):
        open_index(classifier, task="classification")
