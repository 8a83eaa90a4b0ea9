from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multitask_bert.config import Settings
from multitask_bert.data.batching import Items
from multitask_bert.training.sampler import (
    MultitaskSampler,
    compute_task_probabilities,
    resolve_data_defaults,
)

task_sizes = st.lists(st.integers(1, 200), min_size=1, max_size=6)


def make_data(sizes, length=28):
    def make_task_data(index, size):
        items = Items(np.empty(0), np.tile([0, length - 2], (size, 1, 1)))
        task = SimpleNamespace(name=index, min_batch_size=1)
        return SimpleNamespace(task=task, train=SimpleNamespace(items=items))

    return [make_task_data(str(index), size) for index, size in enumerate(sizes)]


def make_sampler(sizes, **settings):
    return MultitaskSampler(make_data(sizes), Settings(option="finetune", **settings))


@pytest.mark.parametrize(
    ("sampling", "progress", "alpha"),
    [
        ("round_robin", 0, 0),
        ("proportional", 1, 1),
        ("temperature", 0, 0.5),
        ("annealed", 0, 1),
        ("annealed", 1, 0.2),
        ("late_annealed", 0, 1),
        ("late_annealed", 0.5, 15 / 16),
        ("late_annealed", 1, 0),
    ],
)
def test_task_probabilities_are_power_of_size(sampling, progress, alpha):
    small, large = compute_task_probabilities([1, 16], sampling, progress)
    assert (small + large, large / small) == pytest.approx((1, 16**alpha))


@given(task_sizes, st.integers(1, 40), st.sampled_from(["mixed", "single"]))
def test_proportional_epoch_has_every_example_once(sizes, batch_size, task_batches):
    sampler = make_sampler(
        sizes, batch_size=batch_size, epochs=2, sampling="proportional", task_batches=task_batches
    )
    for first_step in (0, sampler.epoch_steps):
        steps = range(first_step, first_step + sampler.epoch_steps)
        batches = [batch for step in steps for batch in sampler.get_batch_indices(step)]
        seen = Counter(
            (batch.data.task.name, index) for batch in batches for index in batch.indices
        )
        assert len(seen) == seen.total() == sum(sizes)


@given(
    task_sizes, st.integers(1, 40), st.sampled_from(["late_annealed", "temperature", "round_robin"])
)
def test_mixed_batches_are_full_and_follow_the_probabilities(sizes, batch_size, sampling):
    sampler = make_sampler(sizes, batch_size=batch_size, epochs=2, sampling=sampling)
    totals = sampler.item_counts.sum(1)
    assert (totals[: sampler.epoch_steps - 1] == batch_size).all()
    assert totals.sum() == 2 * sum(sizes)
    probabilities = [sampler.get_probabilities(sizes, step) for step in range(sampler.step_count)]
    expected = (totals[:, None] * probabilities).cumsum(0)
    assert np.abs(sampler.item_counts.cumsum(0) - expected).max() < 2
    counts = [len(batch.indices) for batch in sampler.get_batch_indices(sampler.step_count - 1)]
    assert counts == [count for count in sampler.item_counts[-1] if count]


def test_sampler_reshuffles_each_epoch():
    sampler = make_sampler([64], batch_size=64, epochs=2)
    (first,), (second,) = map(sampler.get_batch_indices, range(2))
    assert first.indices.tolist() != second.indices.tolist()


def test_single_task_round_robin_alternates_tasks():
    settings = {"sampling": "round_robin", "task_batches": "single"}
    sampler = make_sampler([300, 20, 50], batch_size=8, epochs=1, **settings)
    assert np.count_nonzero(sampler.item_counts, axis=1).max() == 1
    assert all(sampler.item_counts[step : step + 3].any(0).all() for step in range(0, 45, 3))


@pytest.mark.parametrize(
    ("sizes", "length", "settings", "expected"),
    [
        ([8544, 121692, 6040], 28, {}, (128, 3)),
        ([8544, 10000, 6040], 28, {}, (32, 3)),
        ([200000], 180, {}, (32, 3)),
        ([300, 260, 260], 28, {}, (32, 10)),
        ([40], 28, {}, (32, 20)),
        ([40], 28, {"epochs": 1, "batch_size": 4}, (4, 1)),
        ([8544, 121692, 6040], 28, {"recipe": "baseline"}, (32, 3)),
        ([8544, 121692, 6040], 28, {"option": "pretrain"}, (64, 10)),
    ],
)
def test_default_batch_size_and_epochs_follow_the_data(sizes, length, settings, expected):
    unresolved = Settings(**{"option": "finetune"} | settings)
    resolved = resolve_data_defaults(unresolved, make_data(sizes, length))
    assert (resolved.batch_size, resolved.epochs) == expected
