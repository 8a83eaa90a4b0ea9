import numpy as np
import pytest
import torch

from optimizer import AdamW, compute_grad_scale, get_schedule_factor


def test_adamw_matches_course_reference_weights(public_data_directory):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = AdamW(model.parameters(), lr=1e-3, weight_decay=1e-4, correct_bias=True)
    for _ in range(1000):
        optimizer.zero_grad()
        x = torch.tensor(rng.uniform(size=3), dtype=torch.float32)
        (model(x) - torch.stack([x[0] + x[1], -x[2]])).square().sum().backward()
        optimizer.step()
    expected = np.load(public_data_directory / "reference" / "optimizer_test.npy")
    np.testing.assert_allclose(model.weight.detach().numpy(), expected, rtol=1e-4, atol=1e-6)


@pytest.fixture(params=["fused", "unfused"])
def implementation(request, monkeypatch):
    if request.param == "unfused":  # as on MPS
        monkeypatch.setattr("optimizer.FUSED_DEVICE_TYPES", ())


@pytest.mark.parametrize("correct_bias", [True, False])
def test_adamw_matches_formula_with_per_parameter_step_count(implementation, correct_bias):
    torch.manual_seed(0)
    parameters = [torch.randn(40, requires_grad=True) for _ in range(2)]
    expected = [[weight.detach().double(), 0, 0, 0] for weight in parameters]
    optimizer = AdamW(parameters, 0.01, (0.8, 0.9), 1e-2, 0.1, correct_bias)
    for step in range(12):
        for index, parameter in enumerate(parameters):
            parameter.grad = None if index and step % 3 else torch.randn(40)
            if parameter.grad is not None:
                (weight, m, v, t) = expected[index]
                gradient = parameter.grad / 2
                m = 0.8 * m + 0.2 * gradient
                v = 0.9 * v + 0.1 * gradient * gradient
                t = t + 1
                m_hat, v_hat = (m / (1 - 0.8**t), v / (1 - 0.9**t)) if correct_bias else (m, v)
                expected[index] = [
                    weight - 0.001 * weight - 0.01 * m_hat / (v_hat.sqrt() + 1e-2),
                    m,
                    v,
                    t,
                ]
        optimizer.step(grad_scale=torch.tensor(2.0))
    for parameter, (weight, *_) in zip(parameters, expected, strict=True):
        torch.testing.assert_close(parameter.detach(), weight.float())


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_adamw_leaves_skipped_group_unchanged(implementation, non_finite_value):
    skipped, updated = (torch.ones(3, requires_grad=True) for _ in range(2))
    skipped.grad = torch.tensor([1, non_finite_value, 1])
    updated.grad = torch.ones(3)
    optimizer = AdamW([{"params": [skipped]}, {"params": [updated]}], weight_decay=0.1)
    optimizer.step(grad_scale=torch.tensor(1.0), skipped_groups=torch.tensor([True, False]))
    assert skipped.tolist() == [1, 1, 1]
    assert not any(tensor.any() for tensor in optimizer.state[skipped].values())
    assert (updated < 1).all()
    assert optimizer.state[updated]["t"] == 1


def test_grad_scale_clips_after_unscaling():
    norms = torch.tensor([30.0, 40.0])
    assert compute_grad_scale(norms, torch.tensor(10.0), 1.0) == 50
    assert compute_grad_scale(norms, torch.tensor(100.0), 1.0) == 100
    assert compute_grad_scale(norms * torch.nan, torch.tensor(100.0), 1.0).isnan()


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("linear", [0.75, 0.5, 0.25]), ("cosine", [0.8536, 0.5, 0.1464]), ("constant", [1, 1, 1])],
)
def test_schedule_warms_up_decays_and_stays_positive(schedule, decay):
    factors = [get_schedule_factor(step, 6, schedule, 0.3) for step in range(6)]
    assert factors == pytest.approx([0.5, 1, 1, *decay], abs=1e-4)
    assert get_schedule_factor(0, 1, schedule, 0.1) == get_schedule_factor(0, 9, schedule, 0) == 1
