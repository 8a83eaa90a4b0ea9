"""The extension API: `Task` and `Head`. Training and the commands never branch on the kind.

In shapes, B is the number of items in a batch, T its number of packed tokens and H the hidden size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base_bert import Checkpoint, ModelFamily
from bert import Encoder
from datasets import Example
from multitask_bert.config import Settings
from multitask_bert.data.batching import (
    AnyBatch,
    Batch,
    FeatureBatch,
    Items,
    pad_rows,
    pad_sequences,
    pad_targets,
    round_up,
)
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.tasks.spec import TaskSpec

Prediction = dict[str, Any]  # JSON-serializable
Scores = dict[str, Any]  # metric values by name
DISTILLATION_TEMPERATURE = 2.0


class Misprediction(NamedTuple):
    """One error in a prediction, for the HTML report."""

    severity: float  # the sort key, which `Task.severity_name` names
    gold: Any
    predicted: Any


def reject_removed_names(subclass: type, replacements: dict[str, str]) -> None:
    """An override under a name that nothing calls any more would be silently ignored."""
    for name in replacements.keys() & vars(subclass).keys():
        raise TypeError(
            f"{subclass.__name__}.{name} is not used; rename it to {replacements[name]}"
        )


class Head(nn.Module):
    """A task's output layers. `features` has no trainable parameters; `forward` has all of them."""

    depths: Sequence[float] = (1.0,)  # the encoder layers to read: 0 is the embeddings, 1 the top
    storable = False  # `features` returns one vector per item, which a frozen run caches
    use_autocast = False  # run `forward` in the encoder's precision
    optional_prefixes: tuple[str, ...] = ()  # parameters that may be absent from loaded weights

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        replacements = {"rows": "get_output_indices", "calibrate": "fit_normalization"}
        replacements |= {"large": "use_autocast", "optional": "optional_prefixes"}
        replacements |= {"everywhere": "forward_all_tokens", "published_names": "get_hf_names"}
        reject_removed_names(cls, replacements)

    def get_output_indices(self, batch: Batch) -> Tensor | None:
        """Return the indices [N] of the packed tokens that `features` reads, or None for all T."""
        return batch.output_indices

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        """Pool the encoder's hidden states into the input of `forward`.

        Args:
            states: One [N, H] tensor per entry of `depths`, with the rows that
                `get_output_indices` selects. It may end with padding rows.
            batch: This task's batch. `batch.tokens.pad` converts [T, H] to [B, length, H].

        Returns:
            [B, feature_size] if `storable`. By default, `states[-1]`.
        """
        return states[-1]

    def forward_all_tokens(self, states: list[Tensor], batch: Batch) -> Tensor:
        """Return an exported model's outputs, for a batch without `output_indices`."""
        return self(self.features(states, batch))

    def fit_normalization(self, features: Tensor) -> None:
        """Receive a sample [sample_size, feature_size] of the cached features, before training."""

    def get_hf_names(self, family: ModelFamily) -> dict[str, str]:
        """Map module names to those of the equivalent transformers model. Empty if there is none."""
        return {}


class Task(ABC):
    """A task kind: its reader, encoding, head, loss, decoding and metrics.

    Training calls `read`, `fit`, `encode`, `batch`, the head and `loss`. Prediction calls
    `encode`, `batch`, the head, `summarize` and `decode`. An item is an example, or one window
    of a long example.
    """

    score: str  # the key of `metrics` that selects the best checkpoint by default; higher is better
    architecture: ClassVar[str] = ""  # the suffix of transformers' model classes for this kind
    keys: ClassVar[tuple[str, ...]] = ()  # the supported `task_file.KIND_SPECIFIC_KEYS`
    options: ClassVar[dict[str, Any]] = {}  # additional task-file keys, with their types
    target_type: ClassVar[str] = ""  # the key in `losses.LOSSES`, if the kind uses that table
    per_token = True  # the outputs are per token, not per sequence
    default_length = 512  # the default `max_length`
    uses_windows = False  # one item may be several sequences; see `SentenceTask`
    max_batch_tokens = 1 << 20  # in inference
    min_batch_size = (
        1  # the fewest items in a mixed batch that has any; above 1 for an in-batch loss
    )
    # True if `loss` is a sum of independent terms per item. None: only if it is built in.
    has_separable_loss: bool | None = None
    self_supervised = False  # it only trains the encoder, and `options` determine its targets
    severity_name: ClassVar[str] = "probability"  # the report's header for `Misprediction.severity`
    text_separator: ClassVar[str] = " | "  # joins `Example.texts` in the report
    held_out_file: Path | None = None  # a finished run's record of the examples that it held out
    excluded_texts: frozenset[str] = frozenset()  # what `load_memory_mapped_split` must leave out

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        replacements = {"score_of": "compute_metric_from_statistics", "scores": "compute_scores"}
        replacements |= {"own_split": "load_memory_mapped_split", "tokens": "count_tokens"}
        replacements |= {"logits": "to_logits", "choose": "make_prediction"}
        reject_removed_names(cls, replacements | {"unlabelled": "unlabeled_values"})

    def __init__(
        self, spec: TaskSpec, settings: Settings, tokenizer: Tokenizer, model_max_length: int
    ) -> None:
        self.spec = spec
        self.settings = settings
        self.tokenizer = tokenizer
        self.name = spec.name
        self.model_max_length = model_max_length
        self.max_length = min(self.default_length, model_max_length)
        if max_length := spec.max_length or settings.max_length:
            self.set_max_length(max_length)

    @property
    def metric_names(self) -> Sequence[str]:
        """The keys of `metrics` that a task's `metric` may name. Higher is better for each."""
        return (self.score,)

    @property
    def primary_metric(self) -> str:
        """The key of `metrics` that selects the best checkpoint."""
        return self.spec.metric or self.score

    def set_max_length(self, max_length: int) -> None:
        if max_length > self.model_max_length:
            raise UserError(
                f"task {self.name}: max_length={max_length} exceeds the encoder's limit; "
                f"use at most {self.model_max_length} tokens"
            )
        self.max_length = max_length

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """Return the `TaskSpec` fields of the checkpoint's head, or None if it is of another kind."""
        return None

    @classmethod
    def matches_hf_architecture(cls, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint was saved from transformers' model class for this kind."""
        class_names = checkpoint.hf_config.get("architectures") or ()
        return any(name.endswith(cls.architecture) for name in class_names)

    def to_hf_config(self) -> dict[str, Any]:
        """Return this head's entries in transformers' config.json."""
        return {"id2label": dict(enumerate(self.spec.labels))} if self.spec.labels else {}

    def make_example_texts(self, first: str, second: str) -> tuple[str, ...]:
        """Build an input of `predict` from two sentences, with which an export is verified."""
        return (first, second) if self.spec.texts == 2 else (f"{first} {second}",)

    @property
    def adds_prefix_space(self) -> bool:
        """Whether `encode` puts a space before the first word."""
        return False

    def to_logits(self, outputs: Tensor) -> Tensor:
        """Convert the head's outputs to the logits of transformers' model. This must be linear."""
        return outputs

    def update_label_statistics(self, **statistics: Any) -> None:
        """Add `statistics` of the training data to `spec.learned`, which is saved with the run."""
        self.spec = replace(self.spec, learned=self.spec.learned | statistics)

    def inherit_label_statistics(self, statistics: dict[str, Any]) -> None:  # noqa: B027
        """After `fit`, merge in the `statistics` of the run that this one continues."""

    @abstractmethod
    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        """Yield a file's examples in order. `label` is None if it is missing or `labeled` is false."""

    def load_memory_mapped_split(
        self, files: Sequence[str], split_name: str, max_examples: int | None
    ) -> tuple[Sequence[Example], Items] | None:
        """Load data that is too large for `read`. A kind that does not override this uses `read`.

        `split_name` is "all", or "train" or "dev" if the dev split is held out from `files`.
        """
        return None

    @abstractmethod
    def example(self, texts: Sequence[str]) -> Example:
        """Build an unlabeled example from one input of `predict`."""

    @abstractmethod
    def fit(self, examples: Sequence[Example]) -> None:
        """Complete `self.spec` from the training examples, for example with the label names."""

    @abstractmethod
    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        """Tokenize `examples` into items with `spans` [item_count, text_count, 2].

        `Items.targets` is required only if `training` is true.
        """

    def encode_dev_targets(self, examples: Sequence[Example], items: Items) -> np.ndarray | None:
        """Return the targets of `items`, which is `encode(examples)`, or None for no dev loss."""
        labeled_items = self.encode(examples, training=True)
        return labeled_items.targets if np.array_equal(labeled_items.spans, items.spans) else None

    def has_unseen_text(self, example: Example, unseen_texts: Container[str]) -> bool:
        """Return whether to leave out a training example, given the normalized dev and test texts.

        An example that equals a dev or test example is always left out.
        """
        return False

    def list_implied_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return examples of the texts in the labels of dev or test `examples`, which are unseen too."""
        return []

    def check_text_counts(self, examples: Sequence[Example]) -> None:
        if len({len(example.texts) for example in examples}) > 1:
            raise UserError(
                f"task {self.name} received both single texts and pairs; pass only one of the two"
            )

    @abstractmethod
    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        """Pack the items at `indices` [B] into a batch on the CPU.

        `seeds` [B] seeds each item's random draws in training, and is None in inference.
        """

    def get_target_indices(self, items: Items, indices: np.ndarray) -> np.ndarray:
        """Return the rows of `items.targets` that belong to the items at `indices`."""
        return indices

    def pad_batch(self, batch: Any, slot_count: int) -> Any:
        """Pad a training batch to `slot_count` items, so that its shapes repeat for a CUDA graph.

        `batch.tokens.ids` is already padded. The default supports one target per item. The result
        is used only if `loss` and `gauges` are unchanged by it, so they must apply `target_mask`.
        """
        padded = pad_targets(batch, slot_count)
        if isinstance(batch, FeatureBatch):
            return replace(padded, features=pad_rows(batch.features, slot_count))
        weights = batch.window_weights
        window_count = len(batch.targets) if weights is None else weights.shape[1]
        padded_count = round_up(window_count, slot_count)
        if weights is not None:
            weights = F.pad(weights, (0, padded_count - window_count))
            padded.window_weights = pad_rows(weights, slot_count)
        sequences_per_window = len(batch.tokens.mask) // window_count
        padded.tokens = pad_sequences(batch.tokens, padded_count * sequences_per_window)
        if batch.output_indices is not None:
            padded.output_indices = pad_rows(batch.output_indices, len(batch.tokens.ids))
        return padded

    @property
    def averages_pair_orders(self) -> bool:
        """Whether a prediction is the mean over both orders of a pair's texts."""
        return False

    def average_pair_orders(self, original: np.ndarray, swapped: np.ndarray) -> np.ndarray:
        """Merge the results of `summarize` for the two orders, each [item_count, 1, k]."""
        return (original + swapped) / 2

    def count_windows(self, items: Items) -> int:
        """Return the number of encoder inputs in `items`, counting a pair as one."""
        return len(items)

    def count_tokens(self, items: Items, indices: np.ndarray) -> int:
        """Return the number of non-padding tokens in the batch of the items at `indices`."""
        spans = items.spans[indices]
        special_token_count = self.tokenizer.count_special_tokens(spans.shape[1]) * len(indices)
        return int((spans[..., 1] - spans[..., 0]).sum()) + special_token_count

    @abstractmethod
    def make_head(self, encoder: Encoder) -> Head:
        """Build the head. Its `forward` returns the `outputs` of the methods below."""

    def configure_encoder(self, encoder: Encoder) -> None:  # noqa: B027
        """Update `encoder.config`, after every task's `make_head` has read it."""

    @abstractmethod
    def loss(self, outputs: Any, batch: AnyBatch) -> tuple[Tensor, Tensor | int]:
        """Return the loss as a scalar sum and a count.

        The step divides them, so the gradient is the same for any split into micro-batches and
        ranks. The count may depend on `batch` and on the shape of `outputs`, but not on its values.
        """

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        """Return the scalar that SMART and distillation minimize, summed over the terms of `loss`."""
        raise NotImplementedError

    def compute_training_loss(self, outputs: Any, batch: AnyBatch) -> tuple[Tensor, Tensor | int]:
        """Return `loss` or, with --teacher, its mean with `compute_teacher_loss`."""
        total, count = self.loss(outputs, batch)
        if batch.teacher_outputs is None:
            return total, count
        return (total + self.compute_teacher_loss(outputs, batch)) / 2, count

    def compute_teacher_loss(self, outputs: Tensor, batch: Any) -> Tensor:
        """Return the divergence from `batch.teacher_outputs`, summed over the terms of `loss`.

        The temperature softens both distributions (Hinton et al., 2015). It cancels in regression.
        """
        if batch.target_mask is not None:  # equal rows have no divergence
            outputs = torch.where(batch.target_mask[:, None], outputs, batch.teacher_outputs)
        temperature = DISTILLATION_TEMPERATURE
        divergence = self.divergence(outputs / temperature, batch.teacher_outputs / temperature)
        return temperature**2 * divergence

    def encode_for_teacher(self, teacher: Self, examples: Sequence[Example]) -> Items:
        """Return the items on which `teacher`'s outputs match this task's targets, row by row."""
        return teacher.encode(examples)

    def combine_teacher_outputs(self, members: Sequence[np.ndarray], items: Items) -> np.ndarray:
        """Merge each teacher's outputs into `items.teacher_outputs`, one row per target."""
        return np.mean(members, axis=0)

    def gauges(self, outputs: Any, batch: AnyBatch) -> dict[str, Any]:
        """Return training metrics by name: each a [target_count, ...] tensor, or (sum, count)."""
        return {}

    def summarize(self, outputs: Any, batch: AnyBatch) -> Tensor:
        """Reduce `outputs` on the device to the [row_count, k] tensor that `decode` needs.

        Rows are in item order: `batch.output_counts[i]` for item i, or one each if that is None.
        """
        return outputs

    @abstractmethod
    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        """Return one prediction per example. `results[i]` holds item i's rows of `summarize`."""

    @abstractmethod
    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        """Merge the ensemble members' predictions for one example."""

    @staticmethod
    def vote(votes: Sequence[tuple[Any, float]]) -> tuple[Any, float]:
        """Return the (choice, mean probability) with the highest mean over all `votes`."""
        mean_probabilities: dict[Any, float] = {}
        for choice, probability in votes:
            mean_probabilities.setdefault(choice, 0.0)
            mean_probabilities[choice] += probability / len(votes)
        return max(mean_probabilities.items(), key=lambda pair: pair[1])

    @abstractmethod
    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        """Return the metrics by name, including `self.score`."""

    def compute_scores(
        self, predictions: Sequence[Prediction], examples: Sequence[Example]
    ) -> Scores:
        return self.metrics(predictions, examples) | {"examples": len(examples)}

    @staticmethod
    @abstractmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        """Return sufficient statistics [example_count, k] of `metric_name`, for the bootstrap."""

    @staticmethod
    def compute_metric_from_statistics(sums: np.ndarray) -> np.ndarray:
        """Compute the metric [...] from `sums` [k, ...], the sums of `parts` over examples."""
        return sums[0] / sums[1]

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        """Return the function from a resample's count of each block [block_count] to the metric.

        The bootstrap draws blocks of examples; `block_indices` [example_count] has each example's.
        Override this for a metric that does not follow from a few sums, such as Spearman's.
        """
        statistics = cls.parts(predictions, examples, metric_name)
        block_sums = np.stack([np.bincount(block_indices, column) for column in statistics.T], 1)
        return lambda counts: cls.compute_metric_from_statistics(counts @ block_sums)

    @abstractmethod
    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        """Return the dev metrics of a baseline that uses no model, such as the majority class."""

    # Hooks for the HTML report. They are static because `compare` creates no `Task` instance.

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        """Return the errors in `prediction`. The report shows each example's most severe one."""
        return []

    @staticmethod
    def get_confusion_pairs(prediction: Prediction, example: Example) -> list[tuple[str, str]]:
        """Return (gold, predicted) pairs of `spec.labels`, for a confusion matrix."""
        return []

    @staticmethod
    def get_scatter_points(prediction: Prediction, example: Example) -> list[tuple[float, float]]:
        """Return (gold, predicted) values, for a scatter plot."""
        return []
