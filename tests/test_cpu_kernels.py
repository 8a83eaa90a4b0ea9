import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    compute_relative_error,
    get_error_message,
    make_padded_inputs,
    read_metrics,
    run_training,
)
from torch import nn

from bert import BertModel, PackedSequences
from multitask_bert import Embedder, Predictor
from multitask_bert.backends import cpu_attention, cpu_linear
from multitask_bert.backends.cpu_modules import prepack_linear_layers, replace_cpu_modules
from multitask_bert.backends.device import Runtime
from multitask_bert.data.batching import get_lengths
from multitask_bert.tasks.heads import LargeLinear
from optimizer import AdamW

needs_int8 = pytest.mark.skipif(not cpu_linear.has_int8(), reason="the CPU has no AVX-512 VNNI")
# oneDNN runs on every x86 CPU, although it is not faster on all of them.
IS_X86 = platform.machine() in ("x86_64", "AMD64")


def load_with_cpu_modules(directory, dtype=torch.float32, int8=False):
    model = BertModel.from_pretrained(directory)
    replace_cpu_modules(model, dtype, int8)
    return model


def compute_states(model, lengths=(9, 3, 14)):
    tokens = PackedSequences.from_padded(*make_padded_inputs(lengths))
    return {"states": model.encode(tokens)[0].float()}


def compute_encoder_gradients(model):
    hidden_states = compute_states(model)["states"]
    (hidden_states * torch.randn_like(hidden_states)).sum().backward()
    return {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@given(st.lists(st.integers(1, 90), min_size=1, max_size=12))
def test_length_bucketed_attention_matches_reference(lengths):
    tokens = PackedSequences.from_padded(*make_padded_inputs(lengths))
    bucketed = cpu_attention.LengthBucketedSequences.from_packed(tokens, get_lengths(tokens))
    token_count = sum(lengths)
    qkv = torch.randn(len(bucketed.ids), 3, 2, 4, requires_grad=True)
    upstream = torch.randn(token_count, 2, 4)
    results = [bucketed.attend(qkv, 0.0)[:token_count], tokens.attend(qkv[:token_count], 0.0)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, qkv, upstream)[0] for result in results)
    )


def test_cpu_dropout_has_expected_probability_and_follows_torch_seed():
    torch.manual_seed(1)
    dropped = cpu_attention.apply_dropout(torch.ones(200_001), 0.1)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert dropped.mean() == pytest.approx(1, abs=0.004)
    assert not torch.equal(dropped, cpu_attention.apply_dropout(torch.ones(200_001), 0.1))
    torch.manual_seed(1)
    assert torch.equal(dropped, cpu_attention.apply_dropout(torch.ones(200_001), 0.1))


@pytest.mark.parametrize("onednn", [False, IS_X86])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_cpu_modules_match_reference_outputs_and_gradients(
    tiny_checkpoint, monkeypatch, onednn, dtype, tolerance
):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", onednn)
    model = load_with_cpu_modules(tiny_checkpoint, dtype)
    reference = BertModel.from_pretrained(tiny_checkpoint)
    actual = compute_encoder_gradients(model)
    expected = compute_encoder_gradients(reference)
    assert compute_relative_error(actual, expected) < tolerance
    with torch.no_grad():
        assert compute_relative_error(compute_states(model), compute_states(reference)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_weights_refresh_after_optimizer_step(tiny_checkpoint, monkeypatch, dtype):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", IS_X86)
    model = load_with_cpu_modules(tiny_checkpoint, dtype)
    reference = BertModel.from_pretrained(tiny_checkpoint)
    with torch.no_grad():
        initial_states = compute_states(model)
    compute_encoder_gradients(model)
    AdamW(model.parameters(), lr=0.05).step()
    reference.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert compute_relative_error(compute_states(model), compute_states(reference)) < 0.02
        assert compute_relative_error(compute_states(model), initial_states) > 0.5


def test_large_linear_matches_nn_linear(monkeypatch):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", IS_X86)
    model = nn.Sequential(LargeLinear(300, 7))
    reference = nn.Sequential(nn.Linear(300, 7))
    reference.load_state_dict(model.state_dict())
    replace_cpu_modules(model, torch.bfloat16, int8=True)
    x = torch.randn(5, 300)
    for module in (model, reference):
        module(x).square().sum().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.skipif(not IS_X86, reason="only oneDNN packs weights")
@torch.no_grad()
def test_prepacking_frees_fp32_weights_and_preserves_outputs(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", True)
    model = load_with_cpu_modules(tiny_checkpoint)
    before = compute_states(model)
    prepack_linear_layers(model)
    assert compute_relative_error(compute_states(model), before) == 0
    assert all(parameter.ndim == 1 for parameter in model.layers.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantize_rows_has_bounded_error(dtype):
    torch.manual_seed(0)
    x = (torch.randn(4000, 16) * torch.logspace(-6, 6, 4000)[:, None]).to(dtype)
    x[0] = 0
    quantized, scale = cpu_linear.quantize_rows(x)
    assert ((quantized * scale.float() - x.float()).abs() <= scale.float() * 0.76).all()


@needs_int8
@pytest.mark.parametrize("dtype", [torch.float32, Runtime(torch.device("cpu"), "int8").dtype])
@torch.no_grad()
def test_int8_encoder_is_close_to_fp32(tiny_checkpoint, dtype):
    model = load_with_cpu_modules(tiny_checkpoint, dtype, int8=True)
    reference = BertModel.from_pretrained(tiny_checkpoint)
    assert 1e-4 < compute_relative_error(compute_states(model), compute_states(reference)) < 0.03


@needs_int8
def test_quantized_linear_output_is_independent_of_batch():
    layer = cpu_linear.QuantizedLinear(torch.randn(8, 64), torch.randn(8), torch.float32, gelu=True)
    x = torch.randn(3, 64) * torch.tensor([[1], [1000], [0.01]])
    torch.testing.assert_close(layer(x)[:1], layer(x[:1]))


@needs_int8
def test_int8_supports_frozen_runs_and_prediction_but_rejects_finetune(tiny_checkpoint):
    run_directory = run_training(tiny_checkpoint, "--tasks", "sts", "--precision", "int8")
    texts = [("A man sings.", "Someone is singing."), ("A dog runs.", "The sky is blue.")]
    int8_predictor, fp32_predictor = (
        Predictor(run_directory, device="cpu", precision=precision)
        for precision in ("int8", "fp32")
    )
    assert_close(int8_predictor.evaluate(), read_metrics(run_directory)["dev"]["sts"], 1e-3)
    assert_close(int8_predictor.predict(texts), fp32_predictor.predict(texts), 0.1)
    message = get_error_message(
        run_training,
        tiny_checkpoint,
        "--option",
        "finetune",
        "--precision",
        "int8",
        directory="other",
    )
    assert "cannot train the encoder" in message


def test_replace_cpu_modules_preserves_custom_activation(tiny_checkpoint):
    model = BertModel.from_pretrained(tiny_checkpoint)
    reference = BertModel.from_pretrained(tiny_checkpoint)
    for encoder in (model, reference):
        encoder.layers[0].intermediate_dense.activation = nn.ReLU()
    replace_cpu_modules(model, torch.float32, int8=False)
    with torch.no_grad():
        assert compute_relative_error(compute_states(model), compute_states(reference)) < 1e-5


def test_cpu_linear_trains_bias_with_frozen_weight(tiny_checkpoint):
    model = load_with_cpu_modules(tiny_checkpoint, torch.bfloat16).requires_grad_(False)
    bias = model.layers[0].attention_dense.bias
    before = compute_states(model)
    bias += torch.randn_like(bias)
    assert compute_relative_error(compute_states(model), before) > 0.1
    bias.requires_grad_()
    assert list(compute_encoder_gradients(model)) == ["layers.0.attention_dense.bias"]


def test_predictor_and_embedder_work_in_inference_mode(tiny_checkpoint):
    run_directory = run_training(tiny_checkpoint, "--tasks", "sst")
    texts = ["A fine film."]
    with torch.inference_mode():
        predictions = Predictor(run_directory).predict(texts)
        embeddings = Embedder(run_directory).sentences(texts).tolist()
    assert predictions == Predictor(run_directory).predict(texts)
    assert embeddings == Embedder(run_directory).sentences(texts).tolist()
