"""A split batch gives an in-batch loss the gradient of the whole batch."""

import pytest
import torch
from support import (
    ALL_CASES,
    EXAMPLES,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_gradients,
    make_batch_indices,
)

from multitask_bert.backends.device import Runtime
from multitask_bert.model import ModelConfig, MultitaskModel
from multitask_bert.tasks import is_loss_separable
from multitask_bert.tasks.losses import LOSSES
from multitask_bert.training.gradient_cache import GradientCache, ItemEncoder
from multitask_bert.training.step import CACHE_ENTROPY, TrainStep
from multitask_classifier import MultitaskBERT

EMBEDDING_TASKS = str(EXAMPLES / "embedding.toml")
STATIC_RUNTIME = Runtime(torch.device("cpu"), cuda_graphs=True)


def compute_neighbor_loss(outputs):
    """An in-batch loss that also depends on the order of the rows."""
    return (outputs * outputs.roll(1, 0)).flatten().logsumexp(0)


def assert_split_is_exact(model, data, sizes, micro_batch_count=3):
    train_step = TrainStep(model, 1)
    train_step.graph_runner.enabled = False
    batches = [make_batch_indices(data[name], size) for name, size in sizes.items()]
    results = []
    for train_step.micro_batch_count in (1, micro_batch_count):
        loss_totals = dict.fromkeys(sizes, 0)
        for totals in train_step.compute_gradients(0, batches):
            for (name, metric), values in zip(totals.names, totals.values, strict=True):
                if metric == "loss":
                    loss_totals[name] = loss_totals[name] + values
        results.append((get_gradients(train_step), loss_totals))
    for expected, actual in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 2e-5


@pytest.mark.parametrize(
    ("runtime", "settings"),
    [
        (None, {}),
        (STATIC_RUNTIME, {}),
        (None, {"loss_weights": "uncertainty"}),
        (None, {"lora_rank": 2}),
    ],
    ids=["plain", "static", "uncertainty", "lora"],
)
def test_embedding_losses_are_exact_in_mixed_batch(tiny_checkpoint, runtime, settings):
    tasks = f"sst,para,{EMBEDDING_TASKS}"
    model, data = build_model_and_data(tiny_checkpoint, runtime, tasks=tasks, **settings)
    sizes = {"sst": 3, "para": 2, "paraphrases": 7, "cosine": 9}
    assert_split_is_exact(model, data, sizes, micro_batch_count=8)


@pytest.mark.parametrize(("name", "settings"), ALL_CASES.values(), ids=ALL_CASES)
def test_overridden_loss_is_exact_for_every_kind(tiny_checkpoint, name, settings):
    model, data = build_model_and_data(tiny_checkpoint, **settings)
    task = data[name].task
    assert is_loss_separable(task) == (task.min_batch_size == 1)
    original_loss = task.loss

    def compute_loss(outputs, batch):
        total, count = original_loss(outputs, batch)
        return (total / count) ** 2, 1

    task.loss = compute_loss
    assert_split_is_exact(model.eval(), data, {name: 5})


def test_loss_added_to_table_is_exact(tiny_checkpoint, monkeypatch):
    def compute_loss(scores, _targets, _weights):
        return compute_neighbor_loss(scores)

    monkeypatch.setitem(LOSSES["score"], "squared_error", compute_loss)
    assert_split_is_exact(*build_model_and_data(tiny_checkpoint, tasks="sts"), {"sts": 7})


class EditedLoss(MultitaskBERT):
    def compute_similarity_loss(self, scores, labels):
        return compute_neighbor_loss(scores - labels)


class EditedLossAndOutputs(EditedLoss):
    def predict_similarity(self, *inputs):
        return (self.forward(*inputs[:2]) * self.forward(*inputs[2:])).mean(1)


@pytest.mark.parametrize("model_class", [EditedLoss, EditedLossAndOutputs])
def test_edited_loss_method_is_exact(tiny_checkpoint, model_class):
    plain_model, data = build_model_and_data(tiny_checkpoint, tasks="sts")
    model = model_class(ModelConfig(plain_model.settings, plain_model.bert, [data["sts"].task]))
    assert_split_is_exact(model.set_runtime(plain_model.runtime), data, {"sts": 7})


def test_recomputed_chunks_use_same_dropout_masks(dropout_checkpoint):
    model, data = build_model_and_data(dropout_checkpoint, tasks=EMBEDDING_TASKS, grad_accum=3)
    batch_indices = make_batch_indices(data["paraphrases"], 9)
    train_step = TrainStep(model, 1)
    actual = compute_gradients(train_step, batch_indices)

    entropy = [model.settings.seed, 0, 0, CACHE_ENTROPY, 0]
    cache = GradientCache(train_step.state, train_step.distributed, batch_indices, 3, entropy)
    train_step.state.flat.begin_backward(accumulate=False)
    vectors = torch.cat([cache.encode(chunk) for chunk in cache.split_chunks(9)])
    total, count = cache.task.loss(vectors, cache.host_batch)
    (total / count).backward()
    train_step.state.flat.end_backward()
    assert compute_relative_error(actual, get_gradients(train_step)) < 1e-5


def test_smart_adds_its_term_to_cached_gradient(tiny_checkpoint, monkeypatch):
    def compute_term(_model, _name, outputs, _forward, _seed):
        return outputs.square().sum()

    for module in ("step", "gradient_cache"):
        monkeypatch.setattr(f"multitask_bert.training.{module}.compute_smart_term", compute_term)
    model, data = build_model_and_data(tiny_checkpoint, tasks=EMBEDDING_TASKS, smart=1.0)
    assert_split_is_exact(model, data, {"cosine": 7})


@pytest.mark.parametrize("failing_call", [0, 1, 2])
def test_out_of_memory_retry_is_exact(tiny_checkpoint, monkeypatch, failing_call):
    """The calls are the first chunk, the last chunk, and the first chunk again."""
    model, data = build_model_and_data(tiny_checkpoint, tasks=EMBEDDING_TASKS)
    batch_indices = make_batch_indices(data["cosine"], 8)
    train_step = TrainStep(model, 1)
    expected = compute_gradients(train_step, batch_indices)
    encode = ItemEncoder.encode
    chunks = []

    def encode_or_fail(self, chunk):
        chunks.append(chunk)
        if len(chunks) == failing_call + 1:
            raise torch.OutOfMemoryError
        return encode(self, chunk)

    monkeypatch.setattr(ItemEncoder, "encode", encode_or_fail)
    train_step.micro_batch_count = 2
    assert compute_relative_error(compute_gradients(train_step, batch_indices), expected) < 1e-5
    assert train_step.micro_batch_count == 4


@pytest.mark.parametrize(
    ("is_overridden", "has_separable_loss", "expected_count"),
    [(False, None, 3), (True, None, 5), (True, True, 3)],
)
def test_only_in_batch_loss_encodes_chunks_twice(
    tiny_checkpoint, monkeypatch, is_overridden, has_separable_loss, expected_count
):
    model, data = build_model_and_data(tiny_checkpoint, tasks="sst", grad_accum=3)
    task = data["sst"].task
    task.has_separable_loss = has_separable_loss
    if is_overridden:
        task.loss = lambda outputs, _: (outputs.square().sum(), len(outputs))
    calls = []
    encode = MultitaskModel.encode
    monkeypatch.setattr(MultitaskModel, "encode", lambda *args: calls.append(1) or encode(*args))
    TrainStep(model, 1).run_step(0, [make_batch_indices(data["sst"], 6)])
    assert len(calls) == expected_count
