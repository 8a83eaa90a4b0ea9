"""No task trains on an example of any dev or test set."""

import random
import shutil
from collections import Counter

import pytest
from support import (
    assert_close,
    get_error_message,
    read_jsonl,
    read_metrics,
    run_training,
    write_file,
)

from datasets import Example
from multitask_bert import Predictor
from multitask_bert.config import Settings
from multitask_bert.runs.loading import load_initial_model
from multitask_bert.tasks.holdout import draw_dev_masks
from multitask_bert.tasks.overlap import build_overlap_test
from multitask_bert.tasks.splits import load_run_data
from multitask_bert.tasks.task_file import load_task_specs


def load_data(model, task_file_text, **overrides):
    settings = Settings(model=model, **overrides)
    source = load_initial_model(settings)
    specs = load_task_specs(str(write_file("tasks.toml", task_file_text)))
    return load_run_data([source.make_task(spec, settings) for spec in specs])


def get_ids(split):
    return {example.id for example in split.examples}


def draw_dev_examples(examples):
    mask = draw_dev_masks({"task": {"file": examples}})["task"]
    return [example for example, is_dev in zip(examples, mask, strict=True) if is_dev]


def write_tickets():
    rows = [f"subject {i},body {i},{'ab'[i % 2]},{i % 5 or ''}\n" for i in range(200)]
    write_file("tickets.csv", "subject,body,queue,rating\n" + "".join(rows))
    return """
        [tasks.queue]
        kind = "classification"
        train = "tickets.csv"
        text = "subject"
        label = "queue"
        [tasks.rating]
        kind = "regression"
        train = "tickets.csv"
        text = "body"
        label = "rating"
    """


def test_tasks_on_other_columns_of_one_file_hold_out_the_same_rows(tiny_checkpoint):
    queue, rating = load_data(tiny_checkpoint, write_tickets())
    assert 16 <= len(queue.dev.examples) <= 24
    assert get_ids(rating.dev) == {i for i in get_ids(queue.dev) if int(i) % 5}
    assert not (get_ids(queue.train) | get_ids(rating.train)) & get_ids(queue.dev)


def test_task_with_dev_file_does_not_train_on_rows_that_another_task_holds_out(tiny_checkpoint):
    write_file("dev.csv", "body,rating\nother,1\n")
    queue, rating = load_data(tiny_checkpoint, write_tickets() + 'dev = "dev.csv"')
    assert not get_ids(rating.train) & get_ids(queue.dev)


def test_evaluate_reproduces_the_held_out_split_of_a_run(tiny_checkpoint):
    directory = run_training(tiny_checkpoint, "--tasks", write_file("t.toml", write_tickets()))
    predictor = Predictor(directory, device="cpu", precision="fp32")
    for name, scores in read_metrics(directory)["dev"].items():
        assert_close(predictor.evaluate(task=name), scores, 1e-4)
    assert len(read_jsonl(directory / "dev" / "queue.jsonl")) >= 16


def test_pairs_that_share_a_text_are_on_one_side():
    pairs = [(f"first {i // 3}", f"second {i}") for i in range(300)]
    pairs += [(second.upper(), first) for first, second in pairs]
    examples = [Example(str(i), pair, "01"[i % 2]) for i, pair in enumerate(pairs)]
    dev_examples = draw_dev_examples(examples)
    dev_texts = {text.lower() for example in dev_examples for text in example.texts}
    assert len(dev_examples) == 60
    assert sum(example.texts[0].lower() in dev_texts for example in examples) == 60


def test_fully_connected_pairs_still_hold_out_a_tenth_with_their_reversals():
    pairs = [(f"text {i}", f"text {j}") for i in range(20) for j in range(20) if i != j]
    dev_pairs = {example.texts for example in draw_dev_examples([Example("", p) for p in pairs])}
    assert len(dev_pairs) == 38
    assert dev_pairs == {pair[::-1] for pair in dev_pairs}


def test_split_is_stratified_and_independent_of_row_order():
    labels = ["common"] * 899 + ["rare"] * 20 + ["single"]
    examples = [Example(str(i), (f"text {i}",), label) for i, label in enumerate(labels)]
    dev_examples = draw_dev_examples(examples)
    assert Counter(example.label for example in dev_examples) == {"common": 90, "rare": 2}
    random.Random(0).shuffle(examples)
    assert {e.id for e in draw_dev_examples(examples)} == {e.id for e in dev_examples}


def test_documents_stay_together_whatever_their_path():
    def draw_ids(path):
        examples = [Example(str(i), ("word", str(i)), group=f"{path}:{i // 5}") for i in range(200)]
        return [int(example.id) for example in draw_dev_examples(examples)]

    assert draw_ids("a.conll") == draw_ids("/moved/a.conll")
    assert list(Counter(i // 5 for i in draw_ids("a.conll")).values()) == [5] * 4


def test_rare_classes_stay_in_training_and_still_give_a_dev_set():
    examples = [Example(str(i), (f"text {i}",), str(i // 2)) for i in range(200)]
    dev_labels = [example.label for example in draw_dev_examples(examples)]
    assert len(dev_labels) == len(set(dev_labels)) == 20


@pytest.mark.parametrize("overrides", [{}, {"max_dev_examples": 1}])
def test_dev_and_test_examples_are_left_out_of_training(tiny_checkpoint, overrides):
    write_file("train.csv", "text,label\none,a\ntwo  Words,b\nthree,a\nfour,b\nfive,a\n")
    write_file("dev.csv", "text,label\nTwo words,b\nfive,a\n")
    write_file("test.csv", "text\nthree\n")
    task_file_text = '[tasks.t]\nkind = "classification"\n' + "".join(
        f'{split} = "{split}.csv"\n' for split in ("train", "dev", "test")
    )
    (data,) = load_data(tiny_checkpoint, task_file_text, **overrides)
    assert [example.texts[0] for example in data.train.examples] == ["one", "four"]


def test_dev_file_that_copies_the_training_file_is_rejected(tiny_checkpoint):
    for name in ("a.csv", "b.csv"):
        write_file(name, "sentence,sentiment\ngood,4\nbad,0\n")
    flags = "--tasks", "sst", "--sst_train", "a.csv", "--sst_dev"
    assert "every example of a.csv" in get_error_message(
        run_training, tiny_checkpoint, *flags, "b.csv"
    )
    directory = run_training(tiny_checkpoint, *flags, "a.csv")
    assert read_metrics(directory)["dev_in_train"] == {"sst": 2}


def test_dense_pair_task_does_not_change_the_grouping_of_another():
    dense = [Example("", (f"a {i}", f"a {j}")) for i in range(20) for j in range(i)]
    sparse = [Example("", (f"premise {i // 3}", f"hypothesis {i}")) for i in range(90)]
    alone = draw_dev_masks({"sparse": {"b": sparse}})["sparse"]
    together = draw_dev_masks({"dense": {"a": dense}, "sparse": {"b": sparse}})["sparse"]
    assert alone.tolist() == together.tolist()
    assert set(alone.reshape(-1, 3).sum(1)) == {0, 3}


def test_row_in_a_dev_file_is_left_out_of_tasks_on_its_other_columns(tiny_checkpoint):
    write_file("dev.csv", "body,rating\nbody 7,2\n")
    queue, _ = load_data(tiny_checkpoint, write_tickets() + 'dev = "dev.csv"')
    assert "7" not in get_ids(queue.train)


def test_corpus_leaves_out_the_dev_texts_of_other_tasks(tiny_checkpoint):
    corpus_table = '[tasks.text]\nkind = "masked_lm"\ntrain = "tickets.csv"\ntext = "subject"'
    queue, _, text = load_data(tiny_checkpoint, write_tickets() + corpus_table, option="finetune")
    tokenizer = text.task.tokenizer
    corpus_texts = tokenizer.backend.decode(text.train.items.ids.tolist(), False).split("[SEP]")
    corpus_texts = {value.strip() for value in corpus_texts}
    assert len(corpus_texts & {example.texts[0] for example in queue.train.examples}) > 100
    assert not corpus_texts & {example.texts[0] for example in queue.dev.examples}


def test_later_stage_with_another_task_keeps_the_split(tiny_checkpoint):
    task_file_text = write_tickets()
    write_file("first.toml", task_file_text.partition("[tasks.rating]")[0])
    first = run_training(tiny_checkpoint, "--tasks", "first.toml")
    second = run_training(
        first, "--tasks", write_file("t.toml", task_file_text), directory="second"
    )
    first_ids, second_ids = (
        [row["id"] for row in read_jsonl(run / "dev" / "queue.jsonl")] for run in (first, second)
    )
    assert first_ids == second_ids


def write_customer_tickets(*queue_lines):
    """Write 40 customers with 5 tickets each. A fifth have no queue, and a fifth one subject."""
    rows = [
        f"{i // 5},subject {i if i % 5 else ''},body {i},{'' if i % 5 == 1 else 'ab'[i % 2]},{i}\n"
        for i in range(200)
    ]
    write_file("tickets.csv", "customer,subject,body,queue,rating\n" + "".join(rows))
    return """
        [tasks.queue]
        kind = "classification"
        train = "tickets.csv"
        text = "subject"
        label = "queue"
        {}
        [tasks.rating]
        kind = "regression"
        train = "tickets.csv"
        text = "body"
        label = "rating"
    """.format("\n".join(queue_lines))


def get_customers(split):
    return {int(example_id) // 5 for example_id in get_ids(split)}


def test_dev_fraction_applies_to_the_tasks_that_share_the_file(tiny_checkpoint):
    for data in load_data(tiny_checkpoint, write_tickets() + "dev_fraction = 0.4"):
        dev_count = len(data.dev.examples)
        assert dev_count / (dev_count + len(data.train.examples)) == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize("rating_line", ["", 'dev = "dev.csv"'])
def test_group_stays_on_one_side_for_every_task_of_the_file(tiny_checkpoint, rating_line):
    write_file("dev.csv", "body,rating\nother,1\n")
    task_file_text = write_customer_tickets('group = "Customer"', "dev_fraction = 0.25")
    queue, rating = load_data(tiny_checkpoint, task_file_text + rating_line)
    assert len(get_customers(queue.dev)) == 10
    assert len(get_customers(queue.train)) == len(get_customers(rating.train)) == 30
    assert not get_customers(queue.dev) & (get_customers(queue.train) | get_customers(rating.train))
    assert "subject" not in {example.texts[0] for example in queue.train.examples}


def test_groups_of_dev_and_test_files_are_left_out_of_training(tiny_checkpoint):
    write_file("dev.jsonl", '{"customer": 3.0, "subject": "other", "queue": "a"}\n')
    write_file("test.csv", "subject,customer\nanother,4\nno customer,\n")
    lines = 'group = "customer"', 'dev = "dev.jsonl"', 'test = "test.csv"'
    task_file_text = write_customer_tickets(*lines).partition("[tasks.rating]")[0]
    (queue,) = load_data(tiny_checkpoint, task_file_text)
    assert set(range(40)) - get_customers(queue.train) == {3, 4}


@pytest.mark.parametrize("has_saved_split", [True, False])
def test_evaluate_reproduces_a_grouped_split(tiny_checkpoint, has_saved_split):
    task_file_text = write_customer_tickets('group = "customer"', "dev_fraction = 0.25")
    directory = run_training(tiny_checkpoint, "--tasks", write_file("t.toml", task_file_text))
    if not has_saved_split:
        shutil.rmtree(directory / "dev")
    predictor = Predictor(directory, device="cpu", precision="fp32")
    for name, scores in read_metrics(directory)["dev"].items():
        assert_close(predictor.evaluate(task=name), scores, 1e-4)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['group = "client"'], "tickets.csv has no values in a column 'client'"),
        (["dev_fraction = 0.2", 'dev = "tickets.csv"'], "remove dev_fraction=0.2"),
        (["dev_fraction = 1"], "above 0 and below 1"),
    ],
)
def test_invalid_split_keys_are_rejected(tiny_checkpoint, lines, expected):
    task_file = write_file("t.toml", write_customer_tickets(*lines))
    assert expected in get_error_message(run_training, tiny_checkpoint, "--tasks", task_file)


def test_overlap_ignores_unicode_composition():
    is_overlap = build_overlap_test([Example("0", ("caf\u00e9",))])
    assert is_overlap(Example("1", ("CAFE\u0301",)))
