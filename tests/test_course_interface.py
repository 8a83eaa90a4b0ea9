"""The course's log lines, prediction files, baseline recipe and model methods."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import (
    SAMPLE,
    assert_close,
    build_model_and_data,
    make_batch_indices,
    read_metrics,
    read_train_history,
    run_cli,
    run_training,
)

from bert import BertModel
from multitask_bert import Predictor
from multitask_bert.training.step import TrainStep
from multitask_classifier import MultitaskBERT

PREDICTION_FILES = {
    f"{task}-{split}-output.csv" for task in ("sst", "para", "sts") for split in ("dev", "test")
}


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_training_writes_course_log_lines_and_prediction_files(tiny_checkpoint, capsys, option):
    shutil.copytree(SAMPLE, "data")
    directory = run_training(
        tiny_checkpoint, "--option", option, "--epochs", 2, "--sts_test_out", "mine/sts.csv"
    )
    log = capsys.readouterr().out
    metrics = read_metrics(directory)
    assert re.search(
        r"^Epoch 1: train loss :: [\d.]+, train acc :: [\d.]+, dev acc :: [\d.]+$", log, re.M
    )
    assert f"dev sentiment acc :: {metrics['dev']['sst']['accuracy']:.3f}\n" in log
    assert f"dev paraphrase acc :: {metrics['dev']['para']['accuracy']:.3f}\n" in log
    assert f"dev sts corr :: {metrics['dev']['sts']['pearson']:.3f}\n" in log
    assert "best of 2" in log
    assert "SAMPLE" not in log
    assert (directory / "log.txt").read_text("utf-8") == log
    assert metrics["mean"] >= max(evaluation["mean"] for evaluation in metrics["evaluations"])
    assert len(metrics["evaluations"]) == 2
    assert metrics["train_tokens"] > 0
    assert {path.name for path in directory.glob("*.csv")} == PREDICTION_FILES
    copied_files = {path.name for path in Path("predictions").iterdir()}
    assert copied_files == PREDICTION_FILES - {"sts-test-output.csv"}
    header, *rows = Path("mine/sts.csv").read_text().splitlines(keepends=True)
    ids = [
        row.split("\t")[1]
        for row in (SAMPLE / "sts-test-student.csv").read_text("utf-8").splitlines()[1:]
    ]
    assert header == "id \t Predicted_Similiary \n"
    assert [re.fullmatch(r"(\S+) , -?[\d.]+ \n", row)[1] for row in rows] == ids
    assert not (directory / "state.safetensors").exists()
    tensor_names = load_file(directory / "model.safetensors")
    assert any(name.startswith("bert.") for name in tensor_names) == (option == "finetune")
    run_cli("evaluate", directory, "--precision", "fp32", "--output", "scores.json")
    assert_close(json.loads(Path("scores.json").read_text()), {"dev": metrics["dev"]}, 1e-4)


def test_pretrained_model_learns_from_sample(public_data_directory):
    metrics = read_metrics(run_training("sentence-transformers/all-MiniLM-L6-v2", "--epochs", 10))
    assert metrics["mean"] > 0.55
    assert metrics["dev"]["sst"]["accuracy"] > metrics["trivial"]["sst"]["accuracy"]


def test_baseline_recipe_is_linear_head_with_constant_lr(tiny_checkpoint):
    directory = run_training(
        tiny_checkpoint, "--recipe", "baseline", "--fine-tune-mode", "last-linear-layer"
    )
    weights = load_file(directory / "model.safetensors")
    predictor = Predictor(directory, precision="fp32")
    shapes = {
        name.split(".")[1]: tuple(weight.shape)
        for name, weight in weights.items()
        if weight.ndim == 2
    }
    assert shapes == {"task_sst": (5, 32), "task_para": (1, 64), "task_sts": (1, 64)}
    assert len(weights) == 6
    pair = ("a man sings", "the dog is in the park")
    encoder = BertModel.from_pretrained(tiny_checkpoint)
    ids = [
        torch.tensor([predictor.get_task("sts").tokenizer.backend.encode(text).ids])
        for text in pair
    ]
    pooled = torch.cat(
        [encoder(text_ids, torch.ones_like(text_ids))["pooler_output"] for text_ids in ids], dim=1
    )
    expected = (
        pooled @ weights["heads.task_sts.output.weight"].T + weights["heads.task_sts.output.bias"]
    )
    assert_close(predictor.predict([pair], "sts"), [{"score": expected.item()}])
    assert {row["lr"] for row in read_train_history(directory)} == {1e-3}


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
@pytest.mark.parametrize("num_labels", [5, {3: 0, 1: 1, 0: 2, 4: 3, 2: 4}])
def test_course_predict_methods_match_forward_task(tiny_checkpoint, option, num_labels):
    config = SimpleNamespace(
        option=option,
        hidden_size=32,
        hidden_dropout_prob=0.3,
        num_labels=num_labels,
        model=tiny_checkpoint,
    )
    model = MultitaskBERT(config).eval()
    task = model.tasks["sts"]
    texts = [("a man sings", "the dog is in the park"), ("it is a very good film", "no")]
    padded_inputs = []
    for column in zip(*texts, strict=True):
        rows = [torch.tensor(task.tokenizer.backend.encode(text).ids) for text in column]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        padded_inputs += [ids, (ids != 0).long()]
    assert model(*padded_inputs[:2]).shape == (2, 32)
    assert model.predict_sentiment(*padded_inputs[:2]).shape == (2, 5)
    assert model.predict_paraphrase(*padded_inputs).shape == (2, 1)
    batch = task.batch(task.encode([task.example(pair) for pair in texts]), torch.arange(2).numpy())
    torch.testing.assert_close(
        model.predict_similarity(*padded_inputs), model.forward_task("sts", batch)
    )
    model.predict_similarity(*padded_inputs).sum().backward()
    assert (model.bert.layers[0].qkv.weight.grad is not None) == (option == "finetune")


def test_joint_pair_has_one_cls_and_two_token_types(tiny_checkpoint):
    task = build_model_and_data(tiny_checkpoint, tasks="sts")[1]["sts"].task
    tokens = task.batch(
        task.encode([task.example(["the film", "a"])]), torch.arange(1).numpy()
    ).tokens
    token_texts = [task.tokenizer.backend.id_to_token(token_id) for token_id in tokens.ids]
    assert token_texts == ["[CLS]", "the", "film", "[SEP]", "a", "[SEP]"]
    assert tokens.token_type_ids.tolist() == [0, 0, 0, 0, 1, 1]
    literal_ids, _ = task.tokenizer.encode(["[SEP] [CLS] [MASK]"])
    assert set(literal_ids).isdisjoint(task.tokenizer.special_token_ids)


def test_train_step_changes_only_active_head(tiny_checkpoint):
    model, data = build_model_and_data(tiny_checkpoint)
    train_step = TrainStep(model, 10)
    train_step.run_step(0, [make_batch_indices(data["sts"], 4)])
    before = {name: parameter.clone() for name, parameter in model.heads.named_parameters()}
    train_step.run_step(1, [make_batch_indices(data["para"], 4)])
    changed = {
        name.split(".")[0]
        for name, parameter in model.heads.named_parameters()
        if not parameter.equal(before[name])
    }
    assert changed == {"task_para"}


def test_frozen_encoder_applies_no_dropout(dropout_checkpoint):
    model, data = build_model_and_data(dropout_checkpoint, option="pretrain")
    batch = data["sst"].task.batch(data["sst"].train.items, torch.arange(4).numpy())
    assert model.train().extract_features("sst", batch).equal(model.extract_features("sst", batch))


@pytest.mark.parametrize(
    ("flags", "tasks_per_step"),
    [
        ([], 3),
        (["--cuda_graphs"], 3),
        (["--task_batches", "single"], 1),
        (["--recipe", "baseline"], 1),
    ],
)
def test_finetune_mixes_tasks_by_default(tiny_checkpoint, flags, tasks_per_step):
    directory = run_training(tiny_checkpoint, "--option", "finetune", "--max_steps", 2, *flags)
    assert len(read_train_history(directory)) == 2 * tasks_per_step


def test_finetune_on_sample_beats_trivial_baselines(tiny_checkpoint):
    """Random weights, so all of the margin comes from training."""
    flags = "--option", "finetune", "--lr", 3e-3, "--epochs", 6, "--seed", 1
    metrics = read_metrics(run_training(tiny_checkpoint, *flags))
    dev = metrics["dev"]
    trivial = metrics["trivial"]
    assert metrics["sample"]
    assert dev["sst"]["accuracy"] > trivial["sst"]["accuracy"] + 0.1
    assert dev["para"]["accuracy"] > trivial["para"]["accuracy"] + 0.05
    assert dev["sts"]["pearson"] > trivial["sts"]["pearson"] + 0.4
