"""Extractive question answering: the answer is a span of a passage."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from base_bert import Checkpoint
from bert import Encoder
from datasets import Example
from evaluation import score_answer
from multitask_bert.data.batching import Batch, Items, pack_sequences
from multitask_bert.data.squad import read_questions
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Misprediction, Prediction, Scores, Task
from multitask_bert.tasks.heads import build_token_head
from multitask_bert.tasks.labels import mask_negative_targets
from multitask_bert.tasks.losses import sum_unpadded

MAX_QUESTION_LENGTH = 64  # tokens
WINDOW_OVERLAP = 128  # tokens that adjacent windows share
# Tokens. The lower bound of `max_answer_tokens`, and its value for a Hugging Face checkpoint.
DEFAULT_MAX_ANSWER_LENGTH = 30


class Passage(NamedTuple):
    token_start: int  # the index of its first token in `Items.ids`
    offset_mapping: np.ndarray  # [token_count, 2], each token's character range


class Candidate(NamedTuple):
    """A candidate answer, ordered by `logit`. The empty range means no answer."""

    logit: float  # the sum of the start and end logits
    probability: float
    start: int = 0  # character offsets in the passage
    end: int = 0


class QuestionAnswering(Task):
    """Input: a question and a passage. Label: the answers as (text, offset), or none for no answer.

    Loss: cross-entropy of the start and of the end, over a window's tokens. A window that does not
    contain the whole answer has [CLS] as its target.
    """

    score = "f1"
    keys = ("label",)
    architecture = "ForQuestionAnswering"
    default_length = 384

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        if not cls.matches_hf_architecture(checkpoint):
            return None
        return {"learned": checkpoint.hf_config.get("answers", {})}

    def to_hf_config(self) -> dict[str, Any]:
        return {"answers": self.spec.learned}

    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        return read_questions(path, self.spec, labeled, self.settings.encoding)

    def make_example_texts(self, first: str, second: str) -> tuple[str, ...]:
        return first, second

    def example(self, texts: Sequence[str]) -> Example:
        if len(texts) != 2:
            raise UserError(
                f"task {self.name} takes two texts (the question, then the passage), not {len(texts)}"
            )
        return Example("0", tuple(texts))

    def fit(self, examples: Sequence[Example]) -> None:
        answers = [text for example in examples for text, _ in example.label]
        _, spans = self.tokenizer.encode(answers or [""])
        max_answer_length = int(np.quantile(spans[:, 1] - spans[:, 0], 0.995, method="higher"))
        self.update_label_statistics(
            max_answer_tokens=max(max_answer_length, DEFAULT_MAX_ANSWER_LENGTH),
            unanswerable=any(not example.label for example in examples),
        )

    def inherit_label_statistics(self, statistics: dict[str, Any]) -> None:
        """Keep the longer answer limit, and abstain if either stage has unanswerable questions."""
        self.update_label_statistics(
            **{name: max(value, self.spec.learned[name]) for name, value in statistics.items()}
        )

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        return self.encode_windows(examples, has_targets=training, skip_unlocated=training)

    def encode_dev_targets(self, examples: Sequence[Example], items: Items) -> np.ndarray | None:
        """The windows of an answer that is not in its passage have the target -1, and no loss."""
        return self.encode_windows(examples, has_targets=True, skip_unlocated=False).targets

    def encode_windows(
        self, examples: Sequence[Example], has_targets: bool, skip_unlocated: bool
    ) -> Items:
        """Return one item per window of a passage: `[CLS] question [SEP] window [SEP]`."""
        question_ids, question_spans, truncated_count = self.tokenize_questions(examples)
        passage_ids, passages = self.tokenize_passages(examples, token_start=len(question_ids))
        special_token_count = self.tokenizer.count_special_tokens(2)
        spans = []
        targets = []
        example_indices = []
        window_offsets = []
        for example_index, (question_start, question_end) in enumerate(question_spans.tolist()):
            example = examples[example_index]
            passage_start, offset_mapping = passages[example.texts[1]]
            answer = find_answer_tokens(example, offset_mapping) if has_targets else None
            is_unlocated = example.label and answer is None
            if skip_unlocated and is_unlocated:
                continue  # the answer is not in the passage, which `read_questions` has logged
            # The tokens before the window are the question and all special tokens but the last.
            prefix_length = question_end - question_start + special_token_count - 1
            max_window_length = self.max_length - prefix_length - 1
            for start, end in iterate_windows(len(offset_mapping), max_window_length):
                window_span = passage_start + start, passage_start + end
                spans.append(((question_start, question_end), window_span))
                target = get_window_target(answer, start, end, prefix_length)
                targets.append((-1, -1) if is_unlocated else target)
                example_indices.append(example_index)
                window_offsets.append(offset_mapping[start:end])
        if not spans:
            raise UserError(
                f"task {self.name}: no answer was found in its passage; check the offsets"
            )
        return Items(
            ids=np.concatenate([question_ids, *passage_ids]),
            spans=np.array(spans, np.int64),
            targets=np.array(targets, np.int64) if has_targets else None,
            truncated=truncated_count,
            metadata={"example_indices": example_indices, "offsets": window_offsets},
        )

    def tokenize_questions(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the token ids, the truncated spans [example_count, 2] and the truncated count."""
        ids, spans = self.tokenizer.encode([example.texts[0] for example in examples])
        max_question_length = min(MAX_QUESTION_LENGTH, self.max_length // 4)
        truncated_count = int((spans[:, 1] - spans[:, 0] > max_question_length).sum())
        spans[:, 1] = np.minimum(spans[:, 1], spans[:, 0] + max_question_length)
        return ids, spans, truncated_count

    def tokenize_passages(
        self, examples: Sequence[Example], token_start: int
    ) -> tuple[list[np.ndarray], dict[str, Passage]]:
        """Return each distinct passage's token ids, and its location counted from `token_start`."""
        texts = list(dict.fromkeys(example.texts[1] for example in examples))
        ids = []
        passages = {}
        for text, encoding in zip(texts, self.tokenizer.encode_with_offsets(texts), strict=True):
            ids.append(np.array(encoding.ids, np.int32))
            offset_mapping = np.array(encoding.offsets, np.int32).reshape(-1, 2)
            passages[text] = Passage(token_start, offset_mapping)
            token_start += len(encoding)
        return ids, passages

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        tokens = pack_sequences(items.ids, items.spans[indices], self.tokenizer)
        targets = items.get_targets(indices)
        batch = Batch(tokens, targets, torch.arange(len(tokens.ids)), tokens.mask.sum(1).tolist())
        return mask_negative_targets(batch)

    def make_head(self, encoder: Encoder) -> Head:
        return build_token_head(encoder, 2, self.settings, "qa_outputs")

    def pad_logits(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Convert start and end logits [T, 2] to [B, L, 2], with -inf at the padding."""
        return batch.tokens.pad(outputs).masked_fill(~batch.tokens.mask[..., None], -torch.inf)

    def loss(self, outputs: Tensor, batch: Any) -> tuple[Tensor, Tensor | int]:
        losses = F.cross_entropy(self.pad_logits(outputs, batch), batch.targets, reduction="none")
        return sum_unpadded(losses.mean(1), batch.target_mask)

    def gauges(self, outputs: Tensor, batch: Any) -> dict[str, Tensor]:
        is_correct = self.pad_logits(outputs, batch).argmax(1) == batch.targets
        return {"start_accuracy": is_correct[:, 0], "end_accuracy": is_correct[:, 1]}

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        best_answers, null_answers = self.select_candidates(len(examples), items, results)
        # A Hugging Face checkpoint does not record `unanswerable`, so the labels decide for it.
        has_unanswerable = any(example.label == () for example in examples)
        allow_no_answer = self.spec.learned.get("unanswerable", has_unanswerable)
        predictions = []
        for example, answer, null_answer in zip(examples, best_answers, null_answers, strict=True):
            if allow_no_answer and null_answer.logit > answer.logit:
                answer = null_answer
            # A SentencePiece or byte-level token's offsets may include the space before it.
            text = example.texts[1][answer.start : answer.end].lstrip()
            start = answer.end - len(text)
            text = text.rstrip()
            prediction = {
                "answer": text,
                "start": start,
                "end": start + len(text),
                "probability": round(float(answer.probability), 7),
            }
            predictions.append(prediction)
        return predictions

    def select_candidates(
        self, example_count: int, items: Items, results: list[np.ndarray]
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Return each example's highest-scoring span and lowest-scoring null answer over its windows.

        The lowest null score comes from the window that most likely contains an answer.
        """
        max_answer_length = self.spec.learned.get("max_answer_tokens", DEFAULT_MAX_ANSWER_LENGTH)
        best_answers = [Candidate(-np.inf, 0.0)] * example_count
        null_answers = [Candidate(np.inf, 1.0)] * example_count
        for logits, example_index, offset_mapping in zip(
            results, items.metadata["example_indices"], items.metadata["offsets"], strict=True
        ):
            if len(offset_mapping):
                answer, null_answer = decode_window(logits, offset_mapping, max_answer_length)
                best_answers[example_index] = max(best_answers[example_index], answer)
                null_answers[example_index] = min(null_answers[example_index], null_answer)
        return best_answers, null_answers

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        votes = []
        for prediction in predictions:
            choice = prediction["answer"], prediction["start"], prediction["end"]
            votes.append((choice, prediction["probability"]))
        (answer, start, end), probability = self.vote(votes)
        return {"answer": answer, "start": start, "end": end, "probability": probability}

    @property
    def metric_names(self) -> Sequence[str]:
        return "f1", "exact_match"

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        scores = starmap(score_prediction, zip(predictions, examples, strict=True))
        exact_match, f1 = np.mean(list(scores), axis=0).tolist()
        return {"f1": f1, "exact_match": exact_match}

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        scores = starmap(score_prediction, zip(predictions, examples, strict=True))
        is_exact_match = metric_name == "exact_match"
        return np.array([(exact_match if is_exact_match else f1, 1) for exact_match, f1 in scores])

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        """Return the better of two baselines: no answer, or the passage's first 100 characters."""
        baseline_scores = []
        for length in (0, 100):
            predictions = [{"answer": example.texts[1][:length]} for example in dev]
            baseline_scores.append(self.metrics(predictions, dev))
        return max(baseline_scores, key=lambda scores: scores[self.primary_metric])

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        exact_match, _ = score_prediction(prediction, example)
        if exact_match:
            return []
        gold = example.label[0][0] if example.label else ""
        return [Misprediction(prediction["probability"], gold, prediction["answer"])]


def score_prediction(prediction: Prediction, example: Example) -> tuple[float, float]:
    """Return the exact match and the F1."""
    references = [text for text, _ in example.label]
    return score_answer(prediction["answer"], references, example.texts[1])


def iterate_windows(token_count: int, max_window_length: int) -> Iterator[tuple[int, int]]:
    """Yield overlapping ranges [start, end) that cover `token_count` tokens."""
    overlap = min(WINDOW_OVERLAP, max_window_length // 2)
    for start in range(0, max(token_count - overlap, 1), max_window_length - overlap):
        yield start, min(start + max_window_length, token_count)


def find_answer_tokens(example: Example, offset_mapping: np.ndarray) -> tuple[int, int] | None:
    """Return the first and last token index of the first answer whose offset is known."""
    for text, start in example.label:
        token_indices = np.flatnonzero(
            (offset_mapping[:, 1] > start) & (offset_mapping[:, 0] < start + len(text))
        )
        if start >= 0 and len(token_indices):
            return int(token_indices[0]), int(token_indices[-1])
    return None


def get_window_target(
    answer: tuple[int, int] | None, start: int, end: int, prefix_length: int
) -> tuple[int, int]:
    """Return the sequence positions of `answer`, or of [CLS] unless it is within [start, end)."""
    if answer is None or answer[0] < start or answer[1] >= end:
        return 0, 0
    return answer[0] - start + prefix_length, answer[1] - start + prefix_length


def decode_window(
    logits: np.ndarray, offset_mapping: np.ndarray, max_answer_length: int
) -> tuple[Candidate, Candidate]:
    """Return the best span and the null answer, from one sequence's `logits` [length, 2]."""
    passage_logits = logits[-1 - len(offset_mapping) : -1]
    # The start and end softmaxes are over [CLS] and the passage tokens.
    log_normalizer = np.logaddexp.reduce(np.vstack([logits[:1], passage_logits])).sum()
    first_token, last_token = find_best_span(passage_logits, max_answer_length)
    span_logit = passage_logits[first_token, 0] + passage_logits[last_token, 1]
    null_logit = logits[0].sum()
    start = int(offset_mapping[first_token, 0])
    end = int(offset_mapping[last_token, 1])
    return (
        Candidate(span_logit, np.exp(span_logit - log_normalizer), start, end),
        Candidate(null_logit, np.exp(null_logit - log_normalizer)),
    )


def find_best_span(logits: np.ndarray, max_answer_length: int) -> tuple[int, int]:
    """Return the first and last token index that maximize the sum of `logits` [token_count, 2]."""
    padded_end_logits = np.append(logits[:, 1], [-np.inf] * (max_answer_length - 1))
    span_logits = logits[:, :1] + sliding_window_view(padded_end_logits, max_answer_length)
    first_token, end_offset = divmod(int(span_logits.argmax()), max_answer_length)
    return first_token, min(first_token + end_offset, len(logits) - 1)
