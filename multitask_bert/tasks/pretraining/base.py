"""The base class of the self-supervised kinds: corpus windows and per-token metrics."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datasets import Example, Schema, read_lines
from multitask_bert.data.batching import Items, concatenate_ranges
from multitask_bert.data.corpus import Corpus, open_corpus
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Prediction, Scores, Task

COUNT_CHUNK_SIZE = 1 << 20  # tokens per `np.bincount` call


class WindowExamples(Sequence[Example]):
    """A corpus's windows as examples, built on demand. The text is a hash of the token ids."""

    def __init__(self, items: Items) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        start, end = self.items.spans[index, 0]
        digest = hashlib.sha1(self.items.ids[start:end].tobytes()).hexdigest()
        return Example(str(index), (digest,), True)


class CorpusTask(Task):
    score = "accuracy"
    default_length = 128
    max_batch_tokens = 4096  # each token may have `vocab_size` logits
    self_supervised = True

    @property
    def next_sentence(self) -> bool:
        """Whether next-sentence prediction is enabled. If so, no window spans two documents."""
        return self.spec.options.get("next_sentence", False)

    def load_memory_mapped_split(
        self, files: Sequence[str], split_name: str, max_examples: int | None
    ) -> tuple[Sequence[Example], Items]:
        corpus = open_corpus(
            files,
            split_name,
            self.spec,
            self.tokenizer,
            self.settings.encoding,
            segment_chinese=self.spec.options.get("masking", "token") != "token",
            phrase_file=self.spec.options.get("phrases"),
            excluded_texts=self.excluded_texts,
        )
        spans = self.build_windows(corpus, files[0])
        if not len(spans):
            raise UserError(f"{files[0]} has too little text for one window; use a longer file")
        indices = np.random.default_rng(0).permutation(len(spans))[:max_examples]
        spans = spans[np.sort(indices)]
        items = Items(corpus.tokens["id"], spans[:, None], metadata={"corpus": corpus})
        return WindowExamples(items), items

    def build_windows(self, corpus: Corpus, file: str) -> np.ndarray:
        """Return the token ranges [window_count, 2] of consecutive, non-overlapping windows."""
        if self.next_sentence and len(corpus.ends) < 2:
            raise UserError(
                f"{file} yields {len(corpus.ends)} document(s), but next_sentence requires at "
                "least 2; add documents or a `dev` file"
            )
        text_count = 2 if self.next_sentence else 1
        max_content_length = self.max_length - self.tokenizer.count_special_tokens(text_count)
        # A segment is a document or else the whole corpus, without its final [SEP].
        segment_ends = (corpus.ends if self.next_sentence else corpus.ends[-1:]) - 1
        segment_starts = np.append(0, segment_ends[:-1] + 1)
        window_counts = -(-(segment_ends - segment_starts) // max_content_length)
        window_indices = concatenate_ranges(np.zeros_like(window_counts), window_counts)
        starts = np.repeat(segment_starts, window_counts) + max_content_length * window_indices
        ends = np.minimum(starts + max_content_length, np.repeat(segment_ends, window_counts))
        return np.stack([starts, ends], axis=1)[ends - starts >= text_count]

    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        """Read one text per line, for `predict`. Other commands use `load_memory_mapped_split`."""
        return read_lines(path, self.settings.encoding, Schema())

    def fit(self, examples: Sequence[Example]) -> None:
        """There are no labels to learn."""

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        token_count = sum(prediction["tokens"] for prediction in predictions) or 1
        scores = {}
        for name in ("accuracy", "loss"):
            total = sum(prediction[name] * prediction["tokens"] for prediction in predictions)
            scores[name] = total / token_count
        return scores

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        statistics = [
            (prediction[metric_name] * prediction["tokens"], prediction["tokens"])
            for prediction in predictions
        ]
        return np.array(statistics)

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        """Evaluate a unigram model of `train`, with add-one smoothing, on the same dev targets."""
        assert isinstance(train, WindowExamples) and isinstance(dev, WindowExamples)
        counts = np.ones(self.tokenizer.vocab_size)
        ids = train.items.ids
        for start in range(0, len(ids), COUNT_CHUNK_SIZE):
            counts += np.bincount(ids[start : start + COUNT_CHUNK_SIZE], minlength=len(counts))
        counts[self.tokenizer.sep_token_id] = 1
        index_batches = np.array_split(np.arange(len(dev)), math.ceil(len(dev) / 256))
        target_ids = np.concatenate(
            [self.batch(dev.items, indices).targets for indices in index_batches]
        )
        loss = -np.log(counts[target_ids] / counts.sum()).mean()
        return {"accuracy": float(np.mean(target_ids == counts.argmax())), "loss": float(loss)}

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        raise UserError(
            f"task {self.name} is a language model, which has no ensemble; pass a single run"
        )
