"""--teacher: targets across tokenizers, the loss, the cache, and what is rejected."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_error_message,
    make_batch_indices,
    make_roberta_checkpoint,
    run_cli,
    run_training,
    run_until_signal,
    write_file,
)
from test_capture import STATIC_RUNTIME, TracingRecorder, assert_replayed, run_steps

from multitask_bert import Predictor
from multitask_bert.distributed import SINGLE_PROCESS
from multitask_bert.inference.batches import make_batch
from multitask_bert.training import cuda_graph
from multitask_bert.training.methods.distillation import Teacher, add_teacher_targets
from multitask_bert.training.step import TrainStep
from multitask_classifier import MultitaskBERT

DATA = EXAMPLES / "data"
FLAGS = "--option", "finetune", "--max_steps", 4, "--max_train_examples", 24
TASKS = f"""
[tasks.sst]
unlabeled = "texts.txt"
[tasks.para]
[tasks.sts]
[tasks.topics]
kind = "multi_label"
train = '{DATA / "topics.csv"}'
unlabeled = "texts.txt"
[tasks.entities]
kind = "tagging"
train = '{DATA / "entities.conll"}'
unlabeled = "texts.txt"
[tasks.paraphrases]
kind = "embedding"
train = '{DATA / "paraphrases.csv"}'
[tasks.qa]
kind = "question_answering"
train = '{DATA / "questions.en.json"}'
unlabeled = "questions.jsonl"
"""
TEXTS = ["an unbelievably fine film", "the parcel never came to Paris"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    write_file(directory / "texts.txt", "\n".join(TEXTS))
    write_file(directory / "questions.jsonl", f'{{"question": "where", "context": "{TEXTS[1]}"}}')
    return str(write_file(directory / "tasks.toml", TASKS))


@pytest.fixture(scope="module")
def teachers(tmp_path_factory, tiny_checkpoint, tasks):
    """A narrower RoBERTa run with every task, and a frozen BERT run with `sst` alone."""
    directory = tmp_path_factory.mktemp("teachers")
    roberta = make_roberta_checkpoint(directory / "roberta", hidden_size=16)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("MULTITASK_BERT_CACHE", str(directory / "cache"))
        run_training(roberta, "--tasks", tasks, *FLAGS, "--max_dev_examples", 4, directory="all")
        run_training(tiny_checkpoint, "--tasks", "sst", *FLAGS[2:], directory="sst")
    return str(directory / "all"), str(directory / "sst")


def build_student(checkpoint, teacher, runtime=None, **settings):
    settings |= {"teacher": tuple(teacher), "max_train_examples": 8}
    model, data = build_model_and_data(checkpoint, runtime, **settings)
    data = add_teacher_targets(list(data.values()), MultitaskBERT, model.runtime, SINGLE_PROCESS)
    return model, {task_data.task.name: task_data for task_data in data}


def test_targets_are_the_teachers_predictions_across_tokenizers(tiny_checkpoint, teachers, tasks):
    model, data = build_student(tiny_checkpoint, teachers[:1], tasks=tasks, max_length=16)
    predictor = Predictor(teachers[0], device="cpu", precision="fp32")
    for name in ("sst", "sts", "topics", "entities"):
        task, split = data[name].task, data[name].train
        batch = make_batch(model, task, split, *[np.arange(len(split.items))] * 2)
        summaries = task.summarize(batch.teacher_outputs, batch).numpy()
        expected = predictor.predict([example.texts for example in split.examples], name)
        assert_close(task.decode(split.examples, split.items, list(summaries[:, None])), expected)
    assert len(split.items) > len(split.examples) == 10  # the student's windows differ too
    assert list(split.examples[-1].label) == expected[-1]["tags"]
    question = data["qa"].train.examples[-1]
    (answer,) = predictor.predict([question.texts], "qa")
    assert question.label == (((answer["answer"], answer["start"]),) if answer["answer"] else ())


def test_loss_uses_the_mean_logits_of_an_ensemble(tiny_checkpoint, teachers):
    members = [build_student(tiny_checkpoint, [run], tasks="sst")[1]["sst"] for run in teachers]
    logits = torch.from_numpy(sum(member.train.items.teacher_outputs for member in members) / 2)
    model, data = build_student(tiny_checkpoint, teachers, tasks="sst")
    batch = make_batch(model, model.tasks["sst"], data["sst"].train, *[np.arange(8)] * 2)
    outputs = torch.randn(8, 5)
    p, q = (outputs / 2).log_softmax(1), (logits / 2).log_softmax(1)
    divergence = sum(F.kl_div(*pair, reduction="sum", log_target=True) for pair in [(p, q), (q, p)])
    expected = (F.cross_entropy(outputs, batch.targets, reduction="sum") + 4 * divergence) / 2
    total, count = model.tasks["sst"].compute_training_loss(outputs, batch)
    torch.testing.assert_close(total / count, expected / 8)


def test_gradient_is_equal_with_accumulation_and_static_shapes(
    tiny_checkpoint, teachers, tasks, monkeypatch
):
    monkeypatch.setattr(cuda_graph, "CudaGraphRecorder", TracingRecorder)
    gradients = []
    for overrides in ({}, {"grad_accum": 2}, {"runtime": STATIC_RUNTIME}):
        model, data = build_student(tiny_checkpoint, teachers, tasks=tasks, **overrides)
        batches = [make_batch_indices(task_data, 3) for task_data in data.values()]
        train_step = TrainStep(model, 10)
        gradients.append(compute_gradients(train_step, *batches))
    assert all(train_step.collator.accepts_padding.values())
    assert compute_relative_error(gradients[1], gradients[0]) < 1e-4
    assert compute_relative_error(gradients[2], gradients[0]) < 1e-4
    data["sst"].train.items.teacher_outputs[:, 0] += 5
    assert compute_relative_error(compute_gradients(train_step, *batches), gradients[0]) > 1e-2
    assert_replayed(run_steps(model, {name: data[name] for name in ("sst", "entities")}))


def test_embedding_loss_is_zero_only_at_the_teachers_cosines(tiny_checkpoint, teachers):
    text = f"[tasks.paraphrases]\nkind = 'embedding'\ntrain = '{DATA / 'paraphrases.csv'}'"
    tasks = str(write_file("t.toml", text))
    model, data = build_student(tiny_checkpoint, teachers[:1], tasks=tasks)
    task, split = data["paraphrases"].task, data["paraphrases"].train
    batch = make_batch(model, task, split, *[np.arange(8)] * 2)
    texts = [text for row in task.list_training_rows(split.examples) for text in row]
    predictions = Predictor(teachers[0], precision="fp32").predict(texts, "paraphrases")
    vectors = torch.tensor([prediction["embedding"] for prediction in predictions])
    assert task.compute_teacher_loss(torch.cat([vectors, -vectors], 1), batch) < 1e-6
    assert task.compute_teacher_loss(vectors.flip(0), batch) > 1e-3


def test_regression_teacher_needs_the_same_range(tiny_checkpoint, teachers):
    flags = *FLAGS, "--tasks", write_file("t.toml", "[tasks.sts]\nrange = [0, 10]")
    message = get_error_message(run_training, tiny_checkpoint, *flags, "--teacher", teachers[0])
    assert "has the range [0" in message


def test_unlabeled_files_add_no_dev_or_test_text(tiny_checkpoint, teachers):
    files = [str(SAMPLE / f"ids-sst-{name}.csv") for name in ("dev", "test-student")]
    _, data = build_model_and_data(tiny_checkpoint, tasks="sts")
    dev_text = data["sts"].dev.examples[-1].texts[1]
    write_file("texts.txt", f"{dev_text.upper()}\n{TEXTS[0]}\n")
    text = f"[tasks.sst]\nunlabeled = {[*files, 'texts.txt']}\n[tasks.sts]"
    tasks = str(write_file("t.toml", text))
    _, data = build_student(tiny_checkpoint, teachers, tasks=tasks, max_dev_examples=2)
    assert [example.texts for example in data["sst"].train.examples[8:]] == [(TEXTS[0],)]


@pytest.mark.parametrize("option", ["finetune", "pretrain"])
def test_resumed_run_reads_the_cache_and_needs_the_same_teacher(
    tiny_checkpoint, teachers, monkeypatch, option
):
    write_file("texts.txt", "\n".join(TEXTS))
    write_file("t.toml", '[tasks.sst]\nunlabeled = "texts.txt"')
    shutil.copytree(teachers[0], "teacher")
    flags = *FLAGS, "--option", option, "--batch_size", 4, "--tasks", "t.toml"
    flags += "--teacher", "teacher"
    expected = load_file(run_training(tiny_checkpoint, *flags) / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Teacher, "compute_outputs", None)
        stopped = run_until_signal(monkeypatch, 2, tiny_checkpoint, *flags)
    Path("teacher").rename("original")
    shutil.copytree(teachers[1], "teacher")
    assert "has changed" in get_error_message(run_cli, "--resume", stopped)
    shutil.rmtree("teacher")
    Path("original").rename("teacher")
    run_cli("--resume", stopped)
    assert compute_relative_error(load_file(stopped / "model.safetensors"), expected) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tasks.sts]", "has the tasks sst, and none of sts"),
        ("[tasks.sst]\n[tasks.sts]", "no --teacher has the task sts"),
        ("[tasks.sst]\nlabels = [4, 3, 2, 1, 0]", "has the labels [4, 3, 2, 1, 0], but --teacher"),
        (
            f"[tasks.sst]\nunlabeled = '{SAMPLE / 'ids-sst-dev.csv'}'",
            "has no text outside the train, dev and test data",
        ),
        (
            f"[tasks.qa]\nkind = 'question_answering'\ntrain = '{DATA / 'questions.en.json'}'",
            "cannot be distilled without `unlabeled` files",
        ),
        (
            f"[tasks.e]\nkind = 'embedding'\ntrain = '{DATA / 'paraphrases.csv'}'\n"
            f"unlabeled = '{SAMPLE / 'quora-train.csv'}'",
            "move its `unlabeled` sentences to `train`",
        ),
        (
            f"[tasks.text]\nkind = 'masked_lm'\ntrain = '{DATA / 'corpus.en.txt'}'",
            "task text (kind='masked_lm') cannot be distilled",
        ),
    ],
)
def test_unusable_teacher_is_rejected(tiny_checkpoint, teachers, text, message):
    flags = *FLAGS, "--tasks", write_file("t.toml", text), "--teacher", teachers[1]
    assert message in get_error_message(run_training, tiny_checkpoint, *flags)
    assert not Path("run").exists()
