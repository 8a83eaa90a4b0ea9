"""The contract that every task kind must satisfy."""

import numpy as np
import pytest
import torch
from support import (
    ALL_CASES,
    EXAMPLES,
    FINETUNE_CASES,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_loss,
    make_batch_indices,
    read_jsonl,
    read_metrics,
    read_train_history,
    run_cli,
    run_training,
)

from multitask_bert import Predictor
from multitask_bert.analysis.grouping import RunResult
from multitask_bert.backends.device import Runtime
from multitask_bert.data.batching import Items
from multitask_bert.inference.batches import predict_split
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.splits import Split, encode_split
from multitask_bert.training.step import TrainStep

parametrize_cases = pytest.mark.parametrize(("name", "settings"), ALL_CASES.values(), ids=ALL_CASES)
OTHER_ENCODER_CASES = {
    f"{encoder} {case}": (f"{encoder}_checkpoint", *ALL_CASES[case])
    for encoder in ("modernbert", "adapter")
    for case in ALL_CASES
    if case.removeprefix("frozen ") in KINDS and case != "language_model"
}


def parametrize_encoders(bert_fixture):
    """Run every case on BERT, and every kind, fine-tuned and frozen, on the other encoders."""
    cases = {case: (bert_fixture, *values) for case, values in ALL_CASES.items()}
    cases |= OTHER_ENCODER_CASES
    arguments = "checkpoint", "name", "settings"
    return pytest.mark.parametrize(arguments, cases.values(), ids=cases, indirect=["checkpoint"])


@pytest.fixture
def checkpoint(request):
    return request.getfixturevalue(request.param)


def test_finetune_cases_cover_every_kind():
    assert KINDS.keys() <= FINETUNE_CASES.keys()


@pytest.mark.parametrize(("name", "settings"), FINETUNE_CASES.values(), ids=FINETUNE_CASES)
def test_task_overfits_few_examples(tiny_checkpoint, name, settings):
    model, data = build_model_and_data(
        tiny_checkpoint, lr=2e-2 if name == "text" else 4e-3, **settings
    )
    train_step = TrainStep(model, 60)
    batch_indices = make_batch_indices(data[name], 1 if name == "text" else 4)
    losses = [get_loss(train_step.run_step(step, [batch_indices]))[0] for step in range(60)]
    assert losses[-1] < 0.25 * losses[0]


@parametrize_encoders("dropout_checkpoint")
def test_reloaded_run_reproduces_predictions_and_scores(checkpoint, name, settings):
    flags = [argument for key, value in settings.items() for argument in (f"--{key}", value)]
    directory = run_training(checkpoint, "--option", "finetune", *flags, "--max_steps", 3)
    predictor = Predictor(directory, device="cpu", precision="fp32")
    assert_close(predictor.evaluate(task=name), read_metrics(directory)["dev"][name], 1e-4)
    saved_rows = read_jsonl(directory / "dev" / f"{name}.jsonl")
    if name != "text":
        predictions = predictor.predict([row["texts"] for row in saved_rows], name)
        assert_close(predictions, [row["prediction"] for row in saved_rows], 1e-4)
    run_cli("compare", directory, "--html", "page.html")
    task = predictor.get_task(name)
    predictions, examples = RunResult(RunDirectory.open(directory)).read_dev_predictions(name)
    block_indices = np.arange(len(examples))
    score_resample = task.build_resample_scorer(predictions, examples, task.score, block_indices)
    assert score_resample(np.ones(len(examples))) == pytest.approx(
        read_metrics(directory)["dev"][name][task.score]
    )


@parametrize_encoders("dropout_checkpoint")
def test_prediction_is_independent_of_batch(checkpoint, name, settings):
    model, data = build_model_and_data(checkpoint, **settings)
    task = data[name].task
    dev = data[name].dev
    batch_predictions = predict_split(model, task, dev)
    for index in range(3):
        if name == "text":
            single_split = Split(
                [dev.examples[index]],
                Items(dev.items.ids, dev.items.spans[[index]], metadata=dev.items.metadata),
            )
        else:
            single_split = encode_split(task, [dev.examples[index]])
        assert_close(predict_split(model, task, single_split), batch_predictions[index : index + 1])


@parametrize_encoders("tiny_checkpoint")
def test_gradient_accumulation_matches_full_batch(checkpoint, name, settings):
    model, data = build_model_and_data(checkpoint, **settings)
    train_step = TrainStep(model.eval(), 1)
    batch_indices = make_batch_indices(data[name], 7)
    expected = compute_gradients(train_step, batch_indices)
    train_step.micro_batch_count = 3
    assert compute_relative_error(compute_gradients(train_step, batch_indices), expected) < 1e-5
    assert all(
        expected[f"heads.{key}"].any()
        for key, _ in model.heads.named_parameters()
        if name in key.split(".")[0]
    )


@pytest.mark.parametrize(("name", "settings"), FINETUNE_CASES.values(), ids=FINETUNE_CASES)
def test_bf16_gradients_are_close_to_fp32(tiny_checkpoint, name, settings):
    gradients = {}
    for precision in ("bf16", "fp32"):
        model, data = build_model_and_data(tiny_checkpoint, precision=precision, **settings)
        train_step = TrainStep(model.eval(), 1)
        gradients[precision] = compute_gradients(train_step, make_batch_indices(data[name], 8))
    assert 0 < compute_relative_error(gradients["bf16"], gradients["fp32"]) < 0.05


@parametrize_cases
def test_train_step_never_reads_from_device(dropout_checkpoint, name, settings):
    """Meta tensors have no values to read, and do not mix with the CPU's."""
    model, data = build_model_and_data(
        dropout_checkpoint, Runtime(torch.device("meta")), **settings
    )
    result = TrainStep(model, 2).run_step(0, [make_batch_indices(data[name], 4)])
    assert result.is_skipped.is_meta
    assert get_loss(result).is_meta
    batch = model.runtime.prepare_batch(data[name].task.batch(data[name].dev.items, np.arange(2)))
    assert data[name].task.summarize(model.forward_task(name, batch), batch).is_meta


@parametrize_cases
def test_count_tokens_matches_batch_length(tiny_checkpoint, name, settings):
    data = build_model_and_data(tiny_checkpoint, **settings)[1][name]
    indices = np.arange(5)
    assert data.task.count_tokens(data.train.items, indices) == len(
        data.task.batch(data.train.items, indices).tokens.ids
    )


@pytest.mark.parametrize("example", ["nli", "regression", "chinese", "mixed"])
def test_example_task_file_trains_every_task(tiny_checkpoint, example):
    directory = run_training(tiny_checkpoint, "--tasks", EXAMPLES / f"{example}.toml")
    trained_tasks = {row["task"] for row in read_train_history(directory)}
    assert trained_tasks == read_metrics(directory)["dev"].keys()
