"""Texts that exceed the encoder's limit are read in windows, whose features are averaged."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    build_model_and_data,
    build_vocabulary,
    compute_gradients,
    compute_relative_error,
    make_batch_indices,
    make_checkpoint,
    read_jsonl,
    run_training,
    write_file,
)
from test_capture import STATIC_RUNTIME, TracingRecorder, assert_replayed, run_steps

from bert import BertModel
from multitask_bert import Predictor
from multitask_bert.data.tokenizer import lengths_to_spans
from multitask_bert.data.windows import split_spans
from multitask_bert.inference.batches import make_batch, predict_split
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.base import Head
from multitask_bert.tasks.classification import Classification
from multitask_bert.tasks.sentence import get_pair_limits
from multitask_bert.tasks.splits import encode_split
from multitask_bert.training import cuda_graph
from multitask_bert.training.collator import count_min_micro_batches
from multitask_bert.training.step import TrainStep
from multitask_classifier import MultitaskBERT, main

LIMIT = 18  # 16 tokens of a single text, which most of the sample's sentences exceed
CASES = {
    "single": {"tasks": "sst"},
    "cls": {"tasks": "sst", "pooling": "cls"},
    "joint": {"tasks": "sts"},
    "two towers": {"tasks": "sts", "pair_encoding": "concat"},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("short"), max_position_embeddings=LIMIT))


def make_text(token_count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(build_vocabulary()[-500:], token_count))


def encode_texts(task, *inputs):
    return encode_split(task, [task.example(texts) for texts in inputs])


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200)), min_size=1, max_size=4))
def test_pair_windows_fit_and_cover_both_texts(pair_lengths):
    capacity = 15
    lengths = np.array(pair_lengths)
    spans = lengths_to_spans(lengths.ravel()).reshape(-1, 2, 2)
    limits = get_pair_limits(lengths, capacity)
    windows, counts = split_spans(spans, limits)
    assert np.diff(windows).sum((1, 2)).max() <= capacity
    covered = {index for start, end in windows.reshape(-1, 2) for index in range(start, end)}
    assert covered == set(range(lengths.sum()))
    assert ((counts == 1) == (lengths.sum(1) <= capacity)).all()
    assert (counts <= lengths.max(1) // (capacity // 2) + 1).all()
    assert np.array_equal(split_spans(spans[:, ::-1], limits[:, ::-1])[0], windows[:, ::-1])


@pytest.mark.parametrize("option", ["finetune", "pretrain"])
def test_features_are_the_mean_over_the_windows(checkpoint, option):
    model, _ = build_model_and_data(checkpoint, tasks="sst", option=option)
    task = model.eval().tasks["sst"]
    parts = [make_text(14, seed) for seed in range(3)]
    split = encode_texts(task, ["fine"], [" ".join(parts)], *([part] for part in parts))
    for seeds in (None, np.arange(5)):  # inference and training batches
        batch = model.runtime.prepare_batch(make_batch(model, task, split, np.arange(5), seeds))
        features = model.extract_features("sst", batch)
        torch.testing.assert_close(features[1], features[2:].mean(0))


@pytest.mark.parametrize(
    ("settings", "reads_end"),
    [
        *((settings, True) for settings in CASES.values()),
        ({"tasks": "sst", "max_length": LIMIT}, False),
        ({"tasks": "sst", "recipe": "baseline"}, False),
        ({"tasks": "sst", "use_windows": False}, False),
    ],
)
def test_last_word_changes_the_prediction_unless_truncated(checkpoint, settings, reads_end):
    model, _ = build_model_and_data(checkpoint, **settings)
    (task,) = model.tasks.values()
    inputs = [[f"{make_text(40)} {word}", make_text(20, 1)] for word in ("good", "bad")]
    split = encode_texts(task, *(texts[: task.spec.texts] for texts in inputs))
    first, second = predict_split(model, task, split)
    assert (first != second) == reads_end
    assert split.items.truncated == (0 if reads_end else 2)


def test_huge_text_is_predicted_in_bounded_batches(checkpoint, monkeypatch):
    model, _ = build_model_and_data(checkpoint, tasks="sst")
    task = model.tasks["sst"]
    token_counts = []
    encode = BertModel.encode

    def count_and_encode(self, tokens, *arguments):
        token_counts.append(int(tokens.mask.sum()))
        return encode(self, tokens, *arguments)

    monkeypatch.setattr(BertModel, "encode", count_and_encode)
    window = make_text(LIMIT - 2)
    split = encode_texts(task, [" ".join([window] * 1000)], [window])
    repeated, single = predict_split(model, task, split)
    assert_close(repeated, single)
    assert max(token_counts) <= model.runtime.max_inference_tokens
    assert sum(token_counts) == 1001 * LIMIT == task.count_tokens(split.items, np.arange(2))


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_gradient_is_equal_with_accumulation_and_static_shapes(checkpoint, monkeypatch, settings):
    monkeypatch.setattr(cuda_graph, "CudaGraphRecorder", TracingRecorder)
    gradients = []
    for overrides in ({}, {"grad_accum": 3}, {"runtime": STATIC_RUNTIME}):
        model, data = build_model_and_data(checkpoint, batch_size=8, **settings, **overrides)
        train_step = TrainStep(model, 10)
        batch = make_batch_indices(data[settings["tasks"]], 7)
        gradients.append(compute_gradients(train_step, batch))
    assert batch.data.task.batch(batch.data.train.items, batch.indices).window_weights is not None
    assert all(train_step.collator.accepts_padding.values())
    assert compute_relative_error(gradients[1], gradients[0]) < 1e-4
    assert compute_relative_error(gradients[2], gradients[0]) < 1e-4
    assert_replayed(run_steps(model, data, step_count=8))


def test_training_splits_a_batch_of_very_long_texts(checkpoint):
    model, data = build_model_and_data(checkpoint, tasks="sst")
    assert count_min_micro_batches([make_batch_indices(data["sst"], 4)]) == 1
    task = model.tasks["sst"]
    example = replace(task.example([make_text(1000)]), label="1")
    data["sst"].train = encode_split(task, [example], training=True)
    result = TrainStep(model, 10).run_step(0, [make_batch_indices(data["sst"], 4)])
    assert len(result.totals) == 2


def test_frozen_run_predicts_as_its_cached_features_did(checkpoint):
    run = run_training(checkpoint, "--tasks", "sst,sts")
    predictor = Predictor(run, precision="fp32")
    for name in ("sst", "sts"):
        rows = read_jsonl(run / "dev" / f"{name}.jsonl")
        predictions = predictor.predict([row["texts"] for row in rows], name)
        assert_close(predictions, [row["prediction"] for row in rows])


class AttentionHead(Head):
    def __init__(self, hidden_size, output_size):
        super().__init__()
        self.query = torch.nn.Linear(hidden_size, 1)
        self.output = torch.nn.Linear(hidden_size, output_size)

    def features(self, states, batch):
        return batch.tokens.pad(states[-1]), batch.tokens.mask

    def forward(self, features):
        states, mask = features
        weights = self.query(states).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return self.output((weights * states).sum(1))


class AttentionClassification(Classification):
    def make_head(self, encoder):
        return AttentionHead(encoder.config.hidden_size, self.outputs)


def test_head_without_feature_vectors_averages_its_outputs(checkpoint, monkeypatch):
    monkeypatch.setitem(KINDS, "classification", AttentionClassification)
    model, data = build_model_and_data(checkpoint, tasks="sst")
    gradients = compute_gradients(TrainStep(model, 10), make_batch_indices(data["sst"], 7))
    assert gradients["heads.task_sst.query.weight"].any()
    task = model.tasks["sst"]
    parts = [make_text(14, seed) for seed in range(2)]
    split = encode_texts(task, [" ".join(parts)], *([part] for part in parts))
    outputs = model.forward_task("sst", make_batch(model, task, split, np.arange(3)))
    torch.testing.assert_close(outputs[0], outputs[1:].mean(0))


class EditedModel(MultitaskBERT):
    def predict_sentiment(self, input_ids, attention_mask):
        return 2 * super().predict_sentiment(input_ids, attention_mask)


def test_edited_method_reads_windows(checkpoint):
    flags = "--option finetune --tasks sst --max_steps 2 --device cpu --run_dir run --model"
    main([*flags.split(), checkpoint], EditedModel)
    predictor = Predictor("run", model_class=EditedModel, precision="fp32")
    first, second = predictor.predict([f"{make_text(40)} {word}" for word in ("good", "bad")])
    assert first != second


def test_columns_are_joined_into_one_text(tiny_checkpoint):
    rows = [f"late {index},the parcel,see {index},a{index},{index % 2}" for index in range(20)]
    write_file("t.csv", "\n".join(["Subject,body,reply,a+b,label", ",only a body,ok,c,1", *rows]))
    table = '[tasks.{}]\nkind = "binary"\ntrain = "t.csv"\ndev = "t.csv"\ntext = {}\n'
    text = table.format("pair", '["subject+body", "reply"]') + table.format("literal", '"a+b"')
    _, data = build_model_and_data(tiny_checkpoint, tasks=str(write_file("t.toml", text)))
    texts = [example.texts for example in data["pair"].dev.examples[:2]]
    assert texts == [("only a body", "ok"), ("late 0\nthe parcel", "see 0")]
    assert data["literal"].dev.examples[0].texts == ("c",)
