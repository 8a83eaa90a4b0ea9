"""One progress bar for the whole run."""

import io
import logging
import sys
import time
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from multitask_bert.distributed import DistributedContext
from multitask_bert.tasks.splits import Split, TaskData
from multitask_bert.training.sampler import MultitaskSampler
from multitask_bert.training.signals import SignalHandler

log = logging.getLogger(__name__)
# The unit of cost is the time to encode one token.
TRAIN_COST_FACTOR = 3.5  # a token's forward pass, backward pass and optimizer step
CACHED_ITEM_COST = 0.05  # a head's forward pass over one item's cached features
LONG_RUN_SECONDS = 2 * 3600


def estimate_item_costs(data: TaskData, split_name: str, is_frozen: bool) -> np.ndarray:
    split = data.splits[split_name]
    costs = np.full(len(split.items), CACHED_ITEM_COST) if split.features else split.items.lengths
    if split_name == "train" and (split.features or not is_frozen):
        return costs * TRAIN_COST_FACTOR
    if split_name != "train" and data.task.averages_pair_orders:
        return costs * 2
    return costs


class Progress:
    """After a signal, the encoding and evaluation callbacks raise KeyboardInterrupt."""

    def __init__(
        self, sampler: MultitaskSampler, distributed: DistributedContext, signals: SignalHandler
    ) -> None:
        self.distributed = distributed
        self.signals = signals
        self.is_long_run_warning_logged = False
        # By id(split), the cost of one pass over each item.
        self.item_costs: dict[int, np.ndarray] = {}
        evaluation_count = sum(map(sampler.should_evaluate, range(sampler.step_count + 1)))
        train_pass_counts = sampler.item_counts.sum(0) / sampler.dataset_sizes
        total_cost = 0.0
        for data, train_pass_count in zip(sampler.data, train_pass_counts, strict=True):
            pass_counts = {"train": train_pass_count, "dev": evaluation_count, "test": 1}
            for split_name, split in data.splits.items():
                if feature_file := split.features:
                    uncached_indices = feature_file.order[feature_file.written_row_count :]
                    total_cost += split.items.lengths[uncached_indices].sum()
                item_costs = estimate_item_costs(data, split_name, sampler.settings.frozen)
                self.item_costs[id(split)] = item_costs
                total_cost += item_costs.sum() * pass_counts[split_name]
        self.is_terminal = sys.stderr.isatty()
        self.last_printed_minute = 0
        self.bar: Any = tqdm(
            total=total_cost,
            file=sys.stderr if self.is_terminal else io.StringIO(),  # see `advance`
            disable=not distributed.is_main_process,
            leave=False,
            smoothing=0,
            mininterval=0.5,
            dynamic_ncols=self.is_terminal,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def set_description(self, description: str) -> None:
        self.bar.set_description_str(description, refresh=False)

    def skip_completed_work(self, split: Split, indices: np.ndarray | slice) -> None:
        """Count work that was done before a resume in the percentage, but not in the rate."""
        if self.distributed.is_main_process:
            cost = self.item_costs[id(split)][indices].sum()
            self.bar.initial += cost
            self.bar.n += cost

    def on_encode_batch(self, split: Split, indices: np.ndarray) -> None:
        self.advance(split.items.get_lengths_at(indices).sum())
        self.signals.raise_if_interrupted()

    def on_eval_batch(self, split: Split, indices: np.ndarray) -> None:
        self.advance(self.item_costs[id(split)][indices].sum())
        self.signals.raise_if_interrupted()

    def on_train_batch(self, split: Split, indices: np.ndarray) -> None:
        self.advance(self.item_costs[id(split)][indices].sum())

    def advance(self, cost: float) -> None:
        if not self.distributed.is_main_process:
            return
        self.bar.update(min(cost, self.bar.total - self.bar.n))
        elapsed_seconds = time.time() - self.bar.start_t
        # Redirected output gets one line per minute.
        if not self.is_terminal and elapsed_seconds // 60 > self.last_printed_minute:
            self.last_printed_minute = int(elapsed_seconds // 60)
            print(self.bar, file=sys.stderr, flush=True)
        if (
            not self.is_long_run_warning_logged
            and elapsed_seconds > 30
            and self.bar.n > self.bar.initial
        ):
            self.is_long_run_warning_logged = True
            remaining_cost = self.bar.total - self.bar.n
            remaining_seconds = elapsed_seconds * remaining_cost / (self.bar.n - self.bar.initial)
            if remaining_seconds > LONG_RUN_SECONDS:
                log.info(
                    f"About {remaining_seconds / 3600:.0f} hours remain. For a shorter run, try "
                    "--epochs 1 --max_train_examples 5000 --max_dev_examples 1000. "
                    "Ctrl-C saves this one."
                )
