"""CUDA against the CPU in fp32, and graphs against eager execution. These skip without a GPU."""

import itertools
import logging

import numpy as np
import pytest
import torch
from support import (
    ALL_CASES,
    EXAMPLES,
    KIND_TASKS,
    MIXED_TASKS,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_loss,
    make_batch_indices,
    make_checkpoint,
    read_metrics,
    run_cli,
    run_training,
    run_until_signal,
    write_task_variants,
)

from multitask_bert import Embedder, Predictor
from multitask_bert.backends.device import Runtime
from multitask_bert.training.step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 1e-2}
GPU_FLAGS = "--device", "auto", "--precision", "auto", "--use_gpu"
# Precision and use_triton. The last is the backend of a T4.
parametrize_backends = pytest.mark.parametrize(
    "backend", [("bf16", True), ("fp32", False), ("fp16", False)], ids=str
)
# None selects `write_task_variants`, whose head also has next-sentence and span-boundary logits.
CASES = ALL_CASES | {"spans": ("spans", None)}
parametrize_cases = pytest.mark.parametrize(("name", "settings"), CASES.values(), ids=CASES)


def make_runtime(precision="bf16", use_triton=True):
    if use_triton and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs compute capability 8")
    return Runtime(torch.device("cuda:0"), precision, use_triton, cuda_graphs=True)


def train_steps(model, data, use_graphs, step_count=5):
    """Return the TrainStep, and the change in each tensor of its state_dict."""
    train_step = TrainStep(model, 10)
    train_step.graph_runner.enabled &= use_graphs
    train_step.state.loss_scale.clamp_(max=64)
    before = {name: value.detach().clone() for name, value in train_step.state.state_dict().items()}
    for step in range(step_count):
        batches = [make_batch_indices(task_data, 2, start=step) for task_data in data.values()]
        train_step.run_step(step, batches)
    after = train_step.state.state_dict()
    return train_step, {name: after[name] - value for name, value in before.items()}


def assert_same_changes(actual, expected, tolerance):
    """Compare step counts and the loss scale separately, as they would dominate the L2 error."""
    assert actual.keys() == expected.keys()
    scalar_names = {name for name in expected if name.startswith(("t/", "loss_scale/"))}
    for name in scalar_names:
        torch.testing.assert_close(actual[name], expected[name], msg=name)
    actual = {name: actual[name] for name in actual if name not in scalar_names}
    expected = {name: expected[name] for name in actual}
    assert compute_relative_error(actual, expected) < tolerance


def get_output_tensors(outputs):
    """Return every tensor that a head produced, on the CPU. A masked LM head returns a tuple."""
    tensors = outputs if isinstance(outputs, tuple) else [outputs]
    return [tensor.cpu() for tensor in tensors if tensor is not None]


@parametrize_backends
@parametrize_cases
def test_gpu_outputs_and_gradients_match_cpu(tiny_checkpoint, monkeypatch, name, settings, backend):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tolerance = TOLERANCE[backend[0]]
    if settings is None:
        settings = {"tasks": write_task_variants()}
    cpu_model, data = build_model_and_data(tiny_checkpoint, **settings)
    gpu_model, _ = build_model_and_data(tiny_checkpoint, make_runtime(*backend), **settings)
    gpu_step = TrainStep(gpu_model.eval(), 10)
    cpu_step = TrainStep(cpu_model.eval(), 10)
    for module in gpu_model.modules():
        if isinstance(module, torch.nn.LSTM):  # cuDNN has no backward pass in eval mode
            module.train()
    gpu_step.state.loss_scale.fill_(64)
    for size, start in [(8, 0), (7, 3), (8, 0)]:
        indices = make_batch_indices(data[name], size, start)
        actual = compute_gradients(gpu_step, indices)
        expected = compute_gradients(cpu_step, indices)
        assert compute_relative_error(actual, expected) < tolerance
    assert any(graph.replay_count for graph in gpu_step.graph_runner.graphs.values())
    batch = data[name].task.batch(data[name].train.items, indices.indices, indices.seeds)
    with torch.no_grad():
        gpu_outputs = gpu_model.forward_task(name, gpu_model.runtime.prepare_batch(batch))
        cpu_outputs = cpu_model.forward_task(name, cpu_model.runtime.prepare_batch(batch))
    for actual, expected in zip(
        get_output_tensors(gpu_outputs), get_output_tensors(cpu_outputs), strict=True
    ):
        assert compute_relative_error({"": actual}, {"": expected}) < tolerance


@parametrize_backends
@pytest.mark.parametrize(
    "settings",
    [
        {"tasks": "all"},
        {"lora_rank": 2},
        {"weight_average": 0.9, "loss_weights": "uncertainty"},
        {"pcgrad": True},
        {"grad_accum": 2},
    ],
    ids=str,
)
def test_graphed_steps_match_eager_steps(dropout_checkpoint, settings, backend):
    def train_new_model(use_graphs):
        model, data = build_model_and_data(
            dropout_checkpoint, make_runtime(*backend), lr=1e-3, **settings
        )
        return train_steps(model, data, use_graphs)

    if "tasks" in settings:
        settings = {"tasks": f"{MIXED_TASKS},{write_task_variants()}"}
    train_step, graphed_changes = train_new_model(use_graphs=True)
    _, eager_changes = train_new_model(use_graphs=False)
    assert_same_changes(graphed_changes, eager_changes, TOLERANCE[backend[0]] + 5e-3)
    assert sum(bool(graph.replay_count) for graph in train_step.graph_runner.graphs.values()) >= 2


@parametrize_backends
@pytest.mark.parametrize("fixture", ["modernbert_checkpoint", "adapter_checkpoint"])
def test_gpu_gradients_of_other_encoders_match_cpu(request, fixture, backend):
    checkpoint = request.getfixturevalue(fixture)
    cpu_model, data = build_model_and_data(checkpoint)
    gpu_model, _ = build_model_and_data(checkpoint, make_runtime(*backend))
    gpu_step = TrainStep(gpu_model, 10)
    gpu_step.state.loss_scale.fill_(64)
    batches = [make_batch_indices(task_data, 4) for task_data in data.values()]
    expected = compute_gradients(TrainStep(cpu_model, 10), *batches)
    for _ in range(3):  # the later passes replay a graph
        actual = compute_gradients(gpu_step, *batches)
        assert compute_relative_error(actual, expected) < TOLERANCE[backend[0]]


def test_graphed_dropout_is_deterministic_per_step(dropout_checkpoint):
    model, data = build_model_and_data(dropout_checkpoint, make_runtime())
    train_step = TrainStep(model, 10)
    gradients = [
        compute_gradients(train_step, make_batch_indices(data["sst"], 16), step=step)
        for step in (0, 1, 2, 1)
    ]
    assert compute_relative_error(gradients[1], gradients[3]) < 1e-5
    assert compute_relative_error(gradients[1], gradients[2]) > 0.1


@parametrize_backends
def test_replayed_step_does_not_synchronize(dropout_checkpoint, backend):
    model, data = build_model_and_data(
        dropout_checkpoint, make_runtime(*backend), tasks=MIXED_TASKS, grad_accum=2
    )
    train_step = TrainStep(model, 10)
    batches = [make_batch_indices(task_data, 2) for task_data in data.values()]
    train_step.run_step(0, batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = train_step.run_step(1, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert get_loss(result).isfinite().all()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("host read", "waits for the GPU"), ("counter", "differs"), ("event", "cannot be captured")],
)
def test_uncapturable_loss_trains_eagerly_and_logs_reason(
    dropout_checkpoint, caplog, fault, reason
):
    def train_with_fault(use_graphs):
        def compute_loss(outputs, _batch):
            if fault == "host read":
                outputs = outputs / outputs.abs().max().item()
            elif fault == "event":  # torch cannot intercept it, so CUDA invalidates the capture
                torch.cuda.current_stream().record_event().synchronize()
            factor = next(counter) if fault == "counter" else 1
            return outputs.square().sum() * factor, len(outputs)

        counter = itertools.count(1)
        model, data = build_model_and_data(dropout_checkpoint, make_runtime(), tasks="sst")
        data["sst"].task.loss = compute_loss
        return train_steps(model, data, use_graphs)[1]

    caplog.set_level(logging.INFO)
    actual = train_with_fault(True)
    expected = train_with_fault(False)
    (message,) = [message for message in caplog.messages if "without CUDA graphs" in message]
    assert reason in message
    assert_same_changes(actual, expected, 5e-2)  # clipping undoes the counter's factor


@pytest.mark.parametrize("use_triton", [False, True])
def test_fp16_overflow_skips_step_and_halves_loss_scale(tiny_checkpoint, use_triton):
    model, data = build_model_and_data(tiny_checkpoint, make_runtime("fp16", use_triton))
    train_step = TrainStep(model, 10)
    before = model.bert.layers[0].qkv.weight.detach().clone()
    train_step.state.loss_scale.fill_(2.0**40)
    assert all(
        train_step.run_step(step, [make_batch_indices(data["sst"], 8)]).is_skipped
        for step in range(2)
    )
    assert train_step.state.loss_scale == 2.0**38
    assert train_step.graph_runner.enabled
    assert torch.equal(before, model.bert.layers[0].qkv.weight)


def test_gpu_out_of_memory_splits_batch(tmp_path):
    wide_checkpoint = str(make_checkpoint(tmp_path / "wide", intermediate_size=32768))
    model, data = build_model_and_data(
        wide_checkpoint, make_runtime(), tasks=KIND_TASKS["question_answering"][0]
    )
    indices = make_batch_indices(data["qa"], 100)
    train_step = TrainStep(model, 10)
    expected = compute_gradients(train_step, indices)
    train_step.graph_runner.release_graphs()
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 1e9
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        assert compute_relative_error(compute_gradients(train_step, indices), expected) < 3e-2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert train_step.micro_batch_count > 1
    assert train_step.graph_runner.graphs


@pytest.mark.parametrize(
    "flags", [["pretrain"], ["finetune"], ["finetune", "--weight_average", 0.9]], ids=str
)
def test_gpu_run_predictions_match_on_cpu(dropout_checkpoint, flags):
    tasks = f"{EXAMPLES / 'mixed.toml'},para"
    directory = run_training(
        dropout_checkpoint, "--tasks", tasks, "--epochs", 2, "--option", *flags, *GPU_FLAGS
    )
    metrics = read_metrics(directory)
    assert metrics["skipped_steps"] < 5
    assert "CUDA graphs" not in (directory / "log.txt").read_text("utf-8")
    pairs = [("A man plays a flute.", "A man is playing music."), ("It rains.", "Stocks fell.")]
    gpu_predictor = Predictor(directory)
    cpu_predictor = Predictor(directory, device="cpu", precision="fp32")
    assert_close(gpu_predictor.predict(pairs, "sts"), cpu_predictor.predict(pairs, "sts"), 0.1)
    assert_close(gpu_predictor.evaluate(task="sts"), metrics["dev"]["sts"], 5e-3)
    # Rounding can change the argmax of a barely trained head, so compare probabilities.
    for task, inputs in [("sst", pairs[0]), ("para", pairs), ("nli", pairs)]:
        actual = [row["probabilities"] for row in gpu_predictor.predict(list(inputs), task)]
        expected = [row["probabilities"] for row in cpu_predictor.predict(list(inputs), task)]
        assert_close(actual, expected, 0.05)


def test_smart_trains_on_gpu(dropout_checkpoint):
    directory = run_training(
        dropout_checkpoint, "--option", "finetune", "--smart", 1, "--max_steps", 3, *GPU_FLAGS
    )
    assert read_metrics(directory)["skipped_steps"] == 0


def test_resumed_gpu_run_matches_uninterrupted_scores(dropout_checkpoint, monkeypatch):
    flags = "--option", "finetune", "--lr", 1e-3, *GPU_FLAGS
    uninterrupted = run_training(dropout_checkpoint, *flags)
    resumed = run_until_signal(monkeypatch, 9, dropout_checkpoint, *flags)
    run_cli("--resume", resumed)
    assert_close(
        read_metrics(resumed)["dev"]["sts"], read_metrics(uninterrupted)["dev"]["sts"], 1e-2
    )


def test_gpu_embeddings_match_cpu(tiny_checkpoint):
    def embed_texts(embedder):
        return [embedder.sentences(texts), *embedder.tokens(texts)]

    texts = ["A fine film.", "The dog is in the park, and it rains."]
    gpu_arrays = embed_texts(Embedder(tiny_checkpoint))
    cpu_arrays = embed_texts(Embedder(tiny_checkpoint, device="cpu", precision="fp32"))
    for actual, expected in zip(gpu_arrays, cpu_arrays, strict=True):
        assert np.linalg.norm(actual - expected) < 2e-2 * np.linalg.norm(expected)
