"""The Triton kernels against torch. Without a GPU, they run in Triton's interpreter."""

import pytest
import torch
from support import compute_relative_error, make_padded_inputs

from bert import AddNorm, BertConfig, PackedSequences
from multitask_bert.backends.transfer import copy_to_device
from multitask_bert.data.batching import get_lengths
from optimizer import AdamW

pytest.importorskip("triton")

from multitask_bert.backends.triton_adamw import TritonAdamW
from multitask_bert.backends.triton_add_norm import FusedAddNorm
from multitask_bert.backends.triton_attention import VarlenSequences

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] < 8,
    reason="needs compute capability 8",
)


def assert_matches(actual, expected, inputs):
    """Compare two results and their gradients, within fp16's rounding."""
    upstream = torch.randn_like(expected)
    actual_tensors = [actual, *torch.autograd.grad(actual, inputs, upstream.to(actual.dtype))]
    expected_tensors = [expected, *torch.autograd.grad(expected, inputs, upstream)]
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert compute_relative_error({"": actual_tensor}, {"": expected_tensor}) < 3e-3


def make_sequences(lengths):
    tokens = PackedSequences.from_padded(*make_padded_inputs(lengths))
    varlen = VarlenSequences.from_packed(tokens, get_lengths(tokens))
    return copy_to_device(varlen, DEVICE), copy_to_device(tokens, DEVICE)


@pytest.mark.parametrize(
    ("lengths", "head_size", "window"),
    [
        ([1], 16, None),
        ([64, 64], 16, None),
        ([5, 70, 1, 9, 150, 30], 64, None),
        ([5, 150, 30], 16, 8),
    ],
)
def test_triton_attention_matches_reference(lengths, head_size, window):
    (varlen, tokens) = make_sequences(lengths)
    token_count = sum(lengths)
    qkv = torch.randn(len(varlen.ids), 3, 2, head_size, device=DEVICE).half().requires_grad_()
    assert_matches(
        varlen.attend(qkv, 0.0, window)[:token_count],
        tokens.attend(qkv[:token_count].float(), 0.0, window),
        [qkv],
    )


def test_triton_attention_dropout_mask_is_same_in_forward_and_backward():
    varlen, _ = make_sequences([40, 24])
    probe = torch.zeros(64, 3, 2, 64, device=DEVICE, dtype=torch.half)
    probe[:, 2] = torch.eye(64)[:, None]  # the output is then the attention weights
    torch.manual_seed(1)
    keep = varlen.attend(probe, 0.25).transpose(0, 1) > 0
    visible = varlen.attend(probe, 0.0).transpose(0, 1) > 0
    assert keep[visible].float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(keep[0], keep[1])
    qkv = torch.randn_like(probe).requires_grad_()
    query, key, value = qkv.float().permute(1, 2, 0, 3)
    weights = (query @ key.mT / 8).masked_fill(~visible, -torch.inf).softmax(-1)
    torch.manual_seed(1)
    assert_matches(varlen.attend(qkv, 0.25), (weights * keep / 0.75 @ value).transpose(0, 1), [qkv])


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fused_add_norm_matches_reference(dropout):
    torch.manual_seed(0)
    layer = FusedAddNorm(BertConfig(hidden_size=96, hidden_dropout_prob=dropout)).to(DEVICE)
    x, residual = (torch.randn(45, 96, device=DEVICE).half().requires_grad_() for _ in range(2))
    torch.manual_seed(1)
    keep = layer(torch.ones_like(x), torch.zeros_like(x)) >= 0
    assert keep.float().mean().item() == pytest.approx(1 - dropout, abs=0.015)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    torch.manual_seed(1)
    actual = layer(x, residual)
    expected = AddNorm.forward(layer.eval(), x.float() * keep / (1 - dropout), residual.float())
    with torch.no_grad():
        assert (
            compute_relative_error({"": layer(x * keep / (1 - dropout), residual)}, {"": expected})
            < 3e-3
        )
    assert_matches(actual, expected, [x, residual, *layer.parameters()])


def test_triton_adamw_matches_adamw_and_writes_cast_copy():
    results = []
    for optimizer_class in (AdamW, TritonAdamW):
        torch.manual_seed(0)
        weights = torch.randn(2048, device=DEVICE)
        weights.cast_copy = weights.half()
        group = {"params": [weights], "lr": torch.tensor(0.01, device=DEVICE), "weight_decay": 0.1}
        optimizer = optimizer_class([group])
        for step in range(5):
            weights.grad = torch.randn_like(weights)
            skipped = torch.tensor([step == 2], device=DEVICE)
            optimizer.step(grad_scale=torch.tensor(3.0, device=DEVICE), skipped_groups=skipped)
        results.append([weights, optimizer.state[weights]])
    torch.testing.assert_close(*results)
    assert torch.equal(weights.cast_copy, weights.half())
