import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXAMPLES, read_train_history, run_training, write_file

from datasets import DataFormatError, Example
from evaluation import score_answer
from multitask_bert.config import Settings
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.tasks.question_answering import (
    QuestionAnswering,
    find_best_span,
    iterate_windows,
)
from multitask_bert.tasks.spec import TaskSpec


@pytest.fixture(scope="module")
def make_task(tiny_checkpoint):
    tokenizer = Tokenizer.load(Path(tiny_checkpoint))
    return lambda **spec_fields: QuestionAnswering(
        TaskSpec(name="t", kind="qa", **spec_fields), Settings(), tokenizer, 512
    )


def read_labels(task, name, text):
    return [example.label for example in task.read(write_file(name, text))]


def format_squad_json(passage, *questions):
    qas = [
        {"id": f"q{index}", "question": "what?"} | question
        for index, question in enumerate(questions)
    ]
    return json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": qas}]}]})


@given(st.integers(1, 2000), st.integers(2, 500))
def test_iterate_windows_covers_every_token(token_count, max_content_length):
    windows = list(iterate_windows(token_count, max_content_length))
    assert {index for start, end in windows for index in range(start, end)} == set(
        range(token_count)
    )
    assert max(end - start for start, end in windows) <= max_content_length


@given(
    st.lists(
        st.sampled_from(["the ", "film   ", "😀 ", "好", "店", "Café\n", ", "]),
        min_size=1,
        max_size=80,
    ),
    st.data(),
)
def test_decode_returns_exact_answer_for_perfect_logits(make_task, words, data):
    first_word_index = data.draw(st.integers(0, len(words) - 1))
    answer = "".join(
        words[first_word_index : first_word_index + data.draw(st.integers(1, 3))]
    ).rstrip()
    start = len("".join(words[:first_word_index]))
    task = make_task(max_length=40)
    example = Example("", ("what is it?", "".join(words)), ((answer, start),))
    items = task.encode([example], training=True)
    batch = task.batch(items, np.arange(len(items)))
    results = [np.zeros((size, 2), np.float32) for size in batch.output_counts]
    for logits, (start_index, end_index), offsets in zip(
        results, items.targets, items.metadata["offsets"], strict=True
    ):
        logits[start_index, 0] = logits[end_index, 1] = 9
        assert (start_index > 0) == (
            offsets[0, 0] <= start and start + len(answer) <= offsets[-1, 1]
        )
    (prediction,) = task.decode([example], items, results)
    assert (prediction["answer"], prediction["start"], prediction["end"]) == (
        answer,
        start,
        start + len(answer),
    )
    assert max(batch.output_counts) <= 40


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 999))
def test_find_best_span_maximizes_joint_score(token_count, max_answer_length, seed):
    logits = np.random.default_rng(seed).normal(size=(token_count, 2))
    spans = [
        (start, end)
        for start in range(token_count)
        for end in range(start, min(start + max_answer_length, token_count))
    ]
    assert find_best_span(logits, max_answer_length) == max(
        spans, key=lambda span: logits[span[0], 0] + logits[span[1], 1]
    )


def test_decode_returns_no_answer_only_after_unanswerable_training_examples(make_task):
    task = make_task()
    examples = [Example("", ("who?", "the film"), (("the " * 50, 0),))]
    items = task.encode(examples)
    logits = np.zeros((task.count_tokens(items, np.arange(1)), 2), np.float32)
    logits[0] = logits[1] = 9  # [CLS], and the question
    task.fit(examples)
    assert task.spec.learned["max_answer_tokens"] == 50
    assert task.decode(examples, items, [logits])[0]["answer"] == "the"
    task.fit([Example("", ("who?", "a"), ())])
    assert task.decode(examples, items, [logits])[0]["answer"] == ""


def test_read_relocates_or_logs_misaligned_answers_and_keeps_references(make_task, caplog):
    caplog.set_level("INFO")
    answers = [
        {"answers": [{"text": text, "answer_start": answer_start}]}
        for text, answer_start in (("cat", 0), ("a ", -1), ("dog", 2))
    ]
    text = format_squad_json("a dog, a cat", *answers, {"answers": [], "is_impossible": True}, {})
    assert read_labels(make_task(), "a.json", text) == [
        (("cat", 9),),
        (("a ", -1),),
        (("dog", 2),),
        (),
        None,
    ]
    assert "1 answer(s) did not match" in caplog.text
    assert caplog.text.rstrip().endswith("q1")
    assert len(make_task().encode(list(make_task().read(Path("a.json")))[:4], training=True)) == 3


def test_read_accepts_original_cmrc_layout_with_numeric_answers(make_task):
    qas = [{"query_text": "几？", "query_id": "x", "answers": [147.0, "147人"]}]
    assert read_labels(
        make_task(), "a.json", json.dumps([{"context_text": "共147人", "qas": qas}])
    ) == [(("147", 1), ("147人", 1))]


def test_read_offset_table_logs_slices_and_rejects_invalid_offsets(make_task, caplog):
    caplog.set_level("INFO")
    header = "text,question_text,index_start,index_end\n"
    assert read_labels(make_task(), "a.csv", header + " a dog,who?,3,6.0\n") == [(("dog", 3),)]
    assert "'dog'" in caplog.text
    with pytest.raises(UserError, match="line 2: offsets 3 to 60"):
        read_labels(make_task(), "a.csv", header + "a dog,who?,3,60\n")


def test_read_rejects_unknown_json_layout(make_task):
    with pytest.raises(DataFormatError, match="no column 'question_text'"):
        read_labels(make_task(), "a.json", '{"rows": []}')


def test_score_answer_matches_squad_and_cmrc():
    assert score_answer("The Cat!", ["dog", "cat"], "x") == (1, 1)
    assert score_answer("big red cat", ["a red cat sat down"], "x") == (0, pytest.approx(4 / 7))
    assert (score_answer("", [], "x"), score_answer("cat", [], "x")) == ((1, 1), (0, 0))
    assert score_answer("《三国志》", ["三国志"], "中文") == (1, 1)
    assert score_answer("2010年的冬天", ["2010年冬天里"], "中文") == (0, pytest.approx(0.4))


def test_history_records_start_and_end_accuracy(tiny_checkpoint):
    directory = run_training(tiny_checkpoint, "--tasks", EXAMPLES / "question_answering.toml")
    assert all(
        {"loss", "start_accuracy", "end_accuracy"} <= row.keys()
        for row in read_train_history(directory)
    )


@pytest.mark.parametrize(
    ("file", "question_count"),
    [("qa/cmrc2018_dev.json", 3219), ("qa/DRCD_dev.json", 3524), ("qa/dev-v2.0.part.json", 6078)],
)
def test_read_keeps_every_question_of_public_files(
    public_data_directory, make_task, file, question_count
):
    examples = list(make_task().read(public_data_directory / file))
    assert len(examples) == question_count
    assert all(example.label is not None for example in examples)
    assert all(
        example.texts[1].startswith(text, answer_start)
        for example in examples
        for text, answer_start in example.label
        if answer_start >= 0
    )


def test_read_gives_same_texts_for_both_cmrc_layouts(public_data_directory, make_task):
    original = list(make_task().read(public_data_directory / "layouts/cmrc_original.head.json"))
    converted = {
        example.id: example
        for example in make_task().read(public_data_directory / "qa/cmrc2018_dev.json")
    }
    assert original
    assert all(example.texts == converted[example.id].texts for example in original)
