"""kind = "embedding": its losses, layouts, metrics and commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as reference_losses
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    build_model_and_data,
    get_error_message,
    get_loss,
    make_batch_indices,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    run_until_signal,
    write_file,
)

from datasets import Example
from multitask_bert import Embedder, Predictor, SearchIndex
from multitask_bert.errors import UserError
from multitask_bert.tasks import retrieval
from multitask_bert.tasks.embedding import find_negatives
from multitask_bert.tasks.embedding_data import assign_text_ids, list_triplet_rows
from multitask_bert.tasks.examples import read_task_examples
from multitask_bert.tasks.losses import LOSSES, EmbeddingTargets
from multitask_bert.training.sampler import MultitaskSampler
from multitask_bert.training.step import TrainStep

TRIPLETS = EXAMPLES / "data" / "paraphrases.csv"
SCORED_PAIRS = SAMPLE / "sts-train.csv"
LABELED_PAIRS = SAMPLE / "quora-train.csv"
SENTENCES = EXAMPLES / "data" / "corpus.en.txt"
# Each case's loss, its number of texts, and the equivalent class of sentence-transformers.
REFERENCE_CASES = [
    ("cosent", 2, "CoSENTLoss"),
    ("cosine_squared_error", 2, "CosineSimilarityLoss"),
    ("multiple_negatives_ranking", 2, "MultipleNegativesRankingLoss"),
    ("multiple_negatives_ranking", 3, "MultipleNegativesRankingLoss"),
    ("simcse", 2, "MultipleNegativesRankingLoss"),
]


def write_task_file(train, *extra_lines):
    lines = ["[tasks.t]", "kind = 'embedding'", f"train = '{train}'", *extra_lines]
    return str(write_file("t.toml", "\n".join(lines)))


def load_task_data(checkpoint, train, *extra_lines):
    return build_model_and_data(checkpoint, tasks=write_task_file(train, *extra_lines))[1]["t"]


def make_unique_text_ids(row_count, text_count):
    return 1 + torch.arange(row_count * text_count).view(row_count, text_count)


@pytest.mark.parametrize(("loss_name", "text_count", "class_name"), REFERENCE_CASES)
def test_loss_and_gradient_match_sentence_transformers(loss_name, text_count, class_name):
    torch.manual_seed(0)
    vectors = torch.randn(12, text_count, 8, requires_grad=True)
    scores = torch.randint(5, (12,)) / 4  # with ties
    mask = torch.ones(12, dtype=torch.bool)
    is_negative = find_negatives(make_unique_text_ids(12, text_count), mask)
    targets = EmbeddingTargets(scores, is_negative, mask)
    actual = LOSSES["embedding"][loss_name](vectors, targets, None).mean()
    reference = getattr(reference_losses, class_name)(None)
    expected = reference.compute_loss_from_embeddings(list(vectors.unbind(1)), scores)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, vectors) for loss in (actual, expected)))


def test_reference_cases_cover_every_loss():
    assert {name for name, _, _ in REFERENCE_CASES} == LOSSES["embedding"].keys()


def test_duplicate_texts_are_not_negatives():
    rows = [("a", "b", "x"), ("B", "c", "y"), ("d", "e", " A"), ("f", "g")]
    is_negative = find_negatives(torch.tensor(assign_text_ids(rows)), torch.ones(4, dtype=bool))
    candidates = np.array(["b", "c", "e", "g", "x", "y", "a", ""])
    assert ["".join(candidates[row]) for row in is_negative.numpy()] == [
        "egxy",
        "egxy",
        "bcgxya",
        "bcexya",
    ]
    assert not is_negative[:, -1].any()


def test_pairs_labeled_zero_become_hard_negatives():
    pairs = [("a", "b", 1.0), ("a", "x", 0.0), ("y", "b", 0.0), ("p", "q", 0.0)]
    examples = [Example("", (first, second), label) for first, second, label in pairs]
    expected = [("a", "b"), ("a", "b", "x"), ("b", "a", "y"), ("p", "p", "q")]
    assert list_triplet_rows(examples) == expected


@pytest.mark.parametrize(
    ("train", "extra_lines", "loss_name", "score", "text_count"),
    [
        (SCORED_PAIRS, [], "cosent", "spearman", 2),
        (LABELED_PAIRS, [], "multiple_negatives_ranking", "mrr", 3),
        (TRIPLETS, [], "multiple_negatives_ranking", "mrr", 3),
        (TRIPLETS, ["text = ['anchor', 'positive']"], "multiple_negatives_ranking", "mrr", 2),
        (TRIPLETS, ["text = 'anchor'", f"dev = '{SCORED_PAIRS}'"], "simcse", "spearman", 2),
        (EXAMPLES / "data" / "nli.jsonl", [], "multiple_negatives_ranking", "mrr", 3),
        (SENTENCES, [], "simcse", "mrr", 2),
    ],
    ids=["scores", "0/1", "triplets", "positives", "column", "nli", "lines"],
)
def test_data_selects_loss_and_score(
    dropout_checkpoint, train, extra_lines, loss_name, score, text_count
):
    model, data = build_model_and_data(
        dropout_checkpoint, tasks=write_task_file(train, *extra_lines)
    )
    task = data["t"].task
    assert (task.spec.learned["loss"], task.score) == (loss_name, score)
    assert data["t"].train.items.spans.shape[1] == text_count
    train_step = TrainStep(model, 10)
    batches = [make_batch_indices(data["t"], 6)]
    losses = [get_loss(train_step.run_step(0, batches))[0] for _ in range(3)]
    assert losses[-1] < losses[0]


def test_user_loss_gets_pairs_and_scores_from_zero_to_one(tiny_checkpoint, monkeypatch):
    received = []

    def compute_loss(vectors, targets, _weights):
        received.append((vectors.shape, targets.scores))
        return vectors.sum((1, 2))

    monkeypatch.setitem(LOSSES["embedding"], "mine", compute_loss)
    tasks = write_task_file(SCORED_PAIRS, "loss = 'mine'", "range = [0, 10]")
    model, data = build_model_and_data(tiny_checkpoint, tasks=tasks)
    TrainStep(model, 1).run_step(0, [make_batch_indices(data["t"], 4)])
    ((shape, scores),) = received
    assert shape == (4, 2, 32)
    assert scores.tolist() == pytest.approx(
        [row.label / 10 for row in data["t"].train.examples[:4]]
    )


def test_sentences_of_dev_pairs_are_not_trained_on(dropout_checkpoint):
    write_file("train.txt", "a fine film\nA long day\nthe last train\n")
    write_file("dev.csv", "text1,text2,score\na long day,a day,3\na cat,a dog,1\n")
    data = load_task_data(dropout_checkpoint, "train.txt", "dev = 'dev.csv'")
    assert [row.texts for row in data.train.examples] == [("a fine film",), ("the last train",)]


def test_hard_negatives_of_dev_triplets_are_not_trained_on(dropout_checkpoint):
    write_file("train.txt", "a fine film\nA long day\nthe last train\n")
    write_file("dev.csv", "anchor,positive,negative\na cat,a kitten,a long day\n")
    data = load_task_data(dropout_checkpoint, "train.txt", "dev = 'dev.csv'")
    assert [row.texts for row in data.train.examples] == [("a fine film",), ("the last train",)]


def test_fitted_task_reads_training_positives_beside_labeled_pairs(tiny_checkpoint):
    """--resume and `evaluate` read the training files after `fit`."""
    write_file("labeled.csv", "text1,text2,label\na cat,a dog,0\na film,,1\n")
    write_file("positives.csv", "text1,text2\na film,a movie\n")
    text = "[tasks.t]\nkind = 'embedding'\ntrain = ['labeled.csv', 'positives.csv']\n"
    tasks = write_file("t.toml", f"{text}dev = '{TRIPLETS}'")
    data = build_model_and_data(tiny_checkpoint, tasks=str(tasks))[1]["t"]
    assert [example.label for example in data.train.examples] == [0, True]
    assert read_task_examples(data.task, data.task.spec.train) == data.train.examples


@pytest.mark.parametrize(("column", "expects_warning"), [("gold", True), ("id", False)])
def test_unused_column_beside_positives_gets_a_warning(
    tiny_checkpoint, caplog, column, expects_warning
):
    write_file("train.csv", f"text1,text2,{column}\na film,a movie,1\na cat,a dog,0\n")
    load_task_data(tiny_checkpoint, "train.csv", f"dev = '{TRIPLETS}'")
    assert ("every pair is a positive" in caplog.text) == expects_warning


def test_default_pooling_does_not_follow_an_earlier_task(tiny_checkpoint):
    second_task = "[tasks.u]", "kind = 'embedding'", f"train = '{TRIPLETS}'"
    tasks = write_task_file(TRIPLETS, "pooling = 'cls'", *second_task)
    model, _ = build_model_and_data(tiny_checkpoint, tasks=tasks)
    assert [model.get_head(name).pooling_mode for name in "tu"] == ["cls", "mean"]
    assert model.bert.config.embedding_pooling == "mean"


def test_dev_file_without_positives_is_rejected(tiny_checkpoint):
    write_file("dev.csv", "text1,text2,label\na cat,a dog,0\na film,a day,0\n")
    with pytest.raises(UserError, match="no positive dev pairs: all 2 pairs"):
        load_task_data(tiny_checkpoint, TRIPLETS, "dev = 'dev.csv'")


def test_unlabeled_test_pairs_are_not_taken_as_positives(tiny_checkpoint):
    data = load_task_data(
        tiny_checkpoint, SCORED_PAIRS, f"test = '{SAMPLE / 'sts-test-student.csv'}'"
    )
    assert {example.label for example in data.test.examples} == {None}


@pytest.mark.parametrize("max_block_elements", [1, 1 << 20])
def test_ranks_match_brute_force(monkeypatch, max_block_elements):
    monkeypatch.setattr(retrieval, "MAX_BLOCK_ELEMENTS", max_block_elements)
    rng = np.random.default_rng(0)
    table = rng.normal(size=(30, 4))
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    text_ids = rng.integers(1, 30, (40, 3))
    text_ids[::3, 2] = 0
    is_positive = rng.random(40) < 0.7
    pairs = text_ids[is_positive, :2].tolist()
    expected = []
    for query, positive in pairs:
        others = set(text_ids[:, 1:].flat) - {0, query}
        others = [key for key in others if [query, key] not in pairs and [key, query] not in pairs]
        expected.append(1 + (table[others] @ table[query] > table[positive] @ table[query]).sum())
    assert retrieval.compute_ranks(table[text_ids], text_ids, is_positive).tolist() == expected


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_degenerate_vectors_rank_last(value):
    text_ids = make_unique_text_ids(5, 2).numpy()
    ranks = retrieval.compute_ranks(np.full((5, 2, 1), value), text_ids, np.ones(5, bool))
    assert ranks.tolist() == [5] * 5


def test_retrieval_scores_follow_definitions():
    scores = retrieval.compute_retrieval_scores(np.array([1, 2, 10, 20]))
    assert scores == pytest.approx({"mrr": 1.65 / 4, "recall@1": 0.25, "recall@10": 0.75})


def test_mixed_batches_give_in_batch_loss_enough_rows(tiny_checkpoint):
    tasks = f"sst,para,sts,{write_task_file(TRIPLETS)}"
    model, data = build_model_and_data(tiny_checkpoint, tasks=tasks, sampling="proportional")
    sampler = MultitaskSampler(list(data.values()), model.settings)
    counts = sampler.item_counts[:, -1]
    assert np.median(counts[counts > 0]) >= 16
    expected_total = model.settings.epochs * len(data["t"].train.items)
    assert counts.sum() == pytest.approx(expected_total, abs=17)


def test_resumed_run_with_split_batches_matches_uninterrupted_run(dropout_checkpoint, monkeypatch):
    flags = "--option", "finetune", "--tasks", write_task_file(TRIPLETS, "pooling = 'cls'")
    flags += "--batch_size", 16, "--grad_accum", 2
    expected = run_training(dropout_checkpoint, *flags)
    resumed = run_until_signal(monkeypatch, 2, dropout_checkpoint, *flags)
    run_cli("--resume", resumed)
    assert read_jsonl(resumed / "dev" / "t.jsonl") == read_jsonl(expected / "dev" / "t.jsonl")


@pytest.fixture(scope="module")
def runs(dropout_checkpoint, tmp_path_factory):
    """Two runs of a classifier, a cross-encoder and two embedding tasks, with different poolings."""
    directory = tmp_path_factory.mktemp("embedding")
    paths = []
    for pooling in ("cls", "max"):
        text = f"""
            [tasks.cosine]
            kind = "embedding"
            train = '{SCORED_PAIRS}'
            [tasks.t]
            kind = "embedding"
            train = '{LABELED_PAIRS}'
            pooling = "{pooling}"
            max_length = 16
        """
        tasks = f"sst,para,{write_file(directory / f'{pooling}.toml', text)}"
        flags = "--option", "finetune", "--tasks", tasks, "--max_train_examples", 40
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            patch.setenv("MULTITASK_BERT_CACHE", str(directory / "cache"))
            paths.append(run_training(dropout_checkpoint, *flags, directory=directory / pooling))
    return paths


def test_evaluate_reproduces_dev_scores(runs):
    predictor = Predictor(runs[0], device="cpu", precision="fp32")
    metrics = read_metrics(runs[0])
    assert metrics["scored_by"]["t"] == "mrr"
    assert metrics["dev"]["t"].keys() == {"mrr", "recall@1", "recall@10", "spearman", "examples"}
    for name in ("t", "cosine"):
        assert_close(predictor.evaluate(task=name), metrics["dev"][name], 1e-4)


def test_evaluate_command_accepts_another_layout(runs, capsys):
    run_cli("evaluate", runs[0], "--task", "cosine", "--input", TRIPLETS)
    assert "recall@10" in "".join(capsys.readouterr())


def test_embedder_gives_last_embedding_tasks_vectors(runs):
    texts = ["a fine film", "the end of a very long day " * 5]
    vectors = Embedder(runs[0], device="cpu", precision="fp32").sentences(texts)
    predictor = Predictor(runs[0], device="cpu", precision="fp32")
    assert_close([row["embedding"] for row in predictor.predict(texts, "t")], vectors.tolist())
    cosine = torch.cosine_similarity(*torch.from_numpy(vectors), dim=0).item()
    assert_close(predictor.predict([texts], "t"), [{"score": cosine}])


def test_search_and_export_use_the_runs_pooling_and_length_limit(runs):
    texts = ["a fine film", "the end of a very long day " * 5]
    run_cli("export", runs[0], "--format", "sentence-transformers", "--output", "exported")
    vectors = SentenceTransformer("exported", device="cpu").encode(texts)
    options = {"device": "cpu", "precision": "fp32"}
    predictor = Predictor(runs[0], **options)
    assert_close([row["embedding"] for row in predictor.predict(texts, "t")], vectors.tolist())
    (pair,) = SearchIndex(runs[0], texts, **options).find_duplicates(min_cosine=-1)
    assert_close(pair["score"], predictor.predict([texts], "t")[0]["score"])


def test_ensemble_ranks_by_mean_cosine(runs):
    rows = read_jsonl(runs[0] / "dev" / "t.jsonl")
    members = [Predictor(run, device="cpu", precision="fp32") for run in runs]
    ensemble = Predictor(*runs, device="cpu", precision="fp32")
    pairs = [row["texts"] for row in rows]
    member_scores = [[row["score"] for row in member.predict(pairs, "t")] for member in members]
    scores = [row["score"] for row in ensemble.predict(pairs, "t")]
    assert_close(scores, np.mean(member_scores, axis=0).tolist())

    predictions = ensemble.predict([text for pair in pairs for text in pair], "t")
    vectors = np.array([row["embedding"] for row in predictions]).reshape(len(pairs), 2, -1)
    text_ids = np.array(assign_text_ids(list(map(tuple, pairs))))
    ranks = retrieval.compute_ranks(vectors, text_ids, np.array([row["gold"] == 1 for row in rows]))
    assert ensemble.evaluate(task="t")["mrr"] == pytest.approx(np.mean(1 / ranks))


def test_compare_gives_intervals_and_report(runs, capsys):
    run_cli("compare", *runs, "--html", "page.html")
    output = "".join(capsys.readouterr())
    assert "t mrr" in output
    assert "cosine spearman" in output
    assert output.count("]") >= 5  # each task, and the mean
    assert "rank 1" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("rows", "extra_lines", "flags", "expected"),
    [
        ("a,b,0\nc,d,0", [], [], "has no positive pairs: all 2 training pairs"),
        ("a,b,1\nc,d,0", [], ["--batch_size", 1], "--batch_size cannot be 1"),
        ("a,b,1", [], [], "there is only 1 training example"),
        ("a,b,3\nc,d,3", [], [], "all have the score 3.0"),
        ("a,b,3\nc,d,1", ["loss = 'simcse'"], [], "loss 'simcse' does not suit the scored pairs"),
        ("a,b,1\nc,['d'],1", [], [], "line 3: ['d'] is a list of texts"),
        ("a,b,0\nc,d,1\ne,f,2", [], [], "may be class indices or scores"),
        ("a,b,1\nc,d,0", ["text = 'text1'", "label = 'label'"], [], "applies only to pairs"),
        ("a,b,1\nc,d,0", ["label = 'lable'"], [], "add a column 'lable'"),
        ("a,b,1\nc,d,0", ["text = ['text1', 'txt2']"], [], "no column 'text1' and 'txt2'"),
        ("a,b,1\nc,d,0", ["text = 'text1'"], [], "has no dropout"),
        ("a,b,1\nc,d,0", [], ["--option", "pretrain"], "use --option finetune"),
    ],
)
def test_bad_input_is_rejected(tiny_checkpoint, rows, extra_lines, flags, expected):
    write_file("train.csv", f"text1,text2,label\n{rows}\n")
    tasks = write_task_file("train.csv", f"dev = '{TRIPLETS}'", *extra_lines)
    arguments = "--option", "finetune", "--tasks", tasks, *flags
    assert expected in get_error_message(run_training, tiny_checkpoint, *arguments)
