"""The transformers training loop peer: the same examples, model, dropout, clipping and optimizer.

Batches are padded before timing starts, and prediction stops at the logits.
"""

import json
import math
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from worker import serve_requests

Batch = dict[str, torch.Tensor]
INPUT_NAMES = {"input_ids", "token_type_ids", "attention_mask"}
MEGABATCH_SIZE = 50  # batches that are sorted together, as in transformers' LengthGroupedSampler


def pad_rows(rows: list[dict[str, Any]], multiple: int, pin_memory: bool) -> tuple[Batch, int]:
    """Return the batch, padded to a multiple of `multiple`, and its non-padding token count."""
    lengths = [len(row["input_ids"]) for row in rows]
    padded_length = math.ceil(max(lengths) / multiple) * multiple
    batch = {
        "attention_mask": (torch.arange(padded_length) < torch.tensor(lengths)[:, None]).long()
    }
    for key, first_value in rows[0].items():
        values = [row[key] for row in rows]
        if isinstance(first_value, list):
            padding_value = -100 if key == "labels" else 0
            values = [value + [padding_value] * (padded_length - len(value)) for value in values]
        batch[key] = torch.tensor(values)
    if pin_memory:
        batch = {key: tensor.pin_memory() for key, tensor in batch.items()}
    return batch, sum(lengths)


def iterate_row_batches(
    rows: list[dict[str, Any]], batch_size: int, group_by_length: bool
) -> Iterator[list[dict[str, Any]]]:
    for megabatch_start in range(0, len(rows), batch_size * MEGABATCH_SIZE):
        megabatch = rows[megabatch_start : megabatch_start + batch_size * MEGABATCH_SIZE]
        if group_by_length:
            megabatch.sort(key=lambda row: -len(row["input_ids"]))
        for start in range(0, len(megabatch), batch_size):
            yield megabatch[start : start + batch_size]


class PeerTrainer:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.settings = job["settings"]
        self.peer = job["peer"]
        self.device = self.settings["device"]
        self.use_bf16 = self.peer["bf16"] and self.settings["precision"] == "bf16"
        self.tasks = json.loads(Path(job["examples"]).read_text())
        self.models = torch.nn.ModuleList()
        torch.manual_seed(0)
        for task in self.tasks:
            # Later tasks share the first one's encoder.
            config = transformers.AutoConfig.from_pretrained(
                self.settings["model"], num_labels=task["classes"]
            )
            if self.models:
                config.num_hidden_layers = 1
            model = getattr(transformers, f"AutoModel{task['architecture']}").from_pretrained(
                self.settings["model"],
                config=config,
                attn_implementation=self.peer["attention"],
                dtype=torch.bfloat16 if self.use_bf16 and job["work"] != "train" else torch.float32,
            )
            if self.models:
                setattr(model, model.base_model_prefix, self.models[0].base_model)
            self.models.append(model.to(self.device))
        self.bert = self.models[0].base_model
        if self.peer["compile"]:
            # For CPU training, per-layer compilation runs as fast and compiles much faster.
            compile_by_layer = self.device == "cpu" and job["work"] == "train"
            layers = getattr(self.bert, "layers", None) or self.bert.encoder.layer
            for module in layers if compile_by_layer else [self.bert]:
                module.compile(mode=self.peer["compile"], dynamic=True)
        self.train_batches = self.build_batches("train")
        self.dev_batches = self.build_batches("dev")

    def build_batches(self, split_name: str) -> list[tuple[Any, Batch, int]]:
        """Return each batch of the split, with its task's model and its token count."""
        is_cuda = self.device == "cuda"
        batch_size = self.settings["batch_size"]
        has_token_types = getattr(self.bert.config, "type_vocab_size", 0) > 1
        entries = []
        for model, task in zip(self.models, self.tasks, strict=True):
            for rows in iterate_row_batches(task[split_name], batch_size, self.peer["grouped"]):
                batch, token_count = pad_rows(
                    rows, multiple=8 if is_cuda else 1, pin_memory=is_cuda
                )
                if not has_token_types:
                    del batch["token_type_ids"]
                entries.append((model, batch, token_count))
        return entries

    def copy_to_device(self, batch: Batch, keys: Iterable[str]) -> Batch:
        torch.compiler.cudagraph_mark_step_begin()
        return {key: batch[key].to(self.device, non_blocking=True) for key in keys}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.use_bf16)

    def shuffle_batches(self, epoch: int) -> list[tuple[Any, Batch, int]]:
        """Each round takes one batch per size stratum, so that a few steps are representative."""
        rng = random.Random(epoch)
        steps_per_round = self.job.get("steps", 1)
        round_count = len(self.train_batches) // steps_per_round
        sampled_batches = rng.sample(self.train_batches, round_count * steps_per_round)
        sampled_batches.sort(key=lambda entry: entry[2])
        strata = [
            sampled_batches[start : start + round_count]
            for start in range(0, len(sampled_batches), round_count)
        ]
        rounds = zip(*(rng.sample(stratum, round_count) for stratum in strata), strict=True)
        return [entry for entries in rounds for entry in entries]

    def iterate_train_steps(self, epochs: int, is_frozen: bool = False) -> Iterator[int]:
        if is_frozen:
            self.bert.requires_grad_(False)
            for model in self.models:
                model.classifier.float()
        trainable_parameters = [
            parameter for parameter in self.models.parameters() if parameter.requires_grad
        ]
        lr = self.settings.get("lr", 1e-3 if is_frozen else 5e-5)
        optimizer = torch.optim.AdamW(trainable_parameters, lr=lr, fused=True)
        step_count = self.settings.get("max_steps", epochs * len(self.train_batches))
        schedule = transformers.get_linear_schedule_with_warmup(
            optimizer, step_count // 10, step_count
        )
        for epoch in range(epochs):
            self.models.train()
            self.bert.train(not is_frozen)
            for model, batch, token_count in self.shuffle_batches(epoch):
                with self.autocast():
                    loss = model(**self.copy_to_device(batch, batch)).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(trainable_parameters, 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                yield token_count
            if is_frozen:
                self.compute_scores()

    @torch.inference_mode()
    def compute_logits(self, batches: list[tuple[Any, Batch, int]]) -> list[torch.Tensor]:
        self.models.eval()
        return [
            model(**self.copy_to_device(batch, batch.keys() & INPUT_NAMES))[0].to(
                "cpu", non_blocking=True
            )
            for model, batch, _ in batches
        ]

    def iterate_prediction_passes(self) -> Iterator[int]:
        while True:
            self.compute_logits(self.train_batches)
            yield sum(token_count for *_, token_count in self.train_batches)

    def compute_scores(self) -> dict[str, float]:
        """Return the accuracy or the Pearson correlation on each sentence task's dev set."""
        scores = {}
        for model, task in zip(self.models, self.tasks, strict=True):
            batches = [entry for entry in self.dev_batches if entry[0] is model]
            with self.autocast():
                logits = torch.cat(self.compute_logits(batches)).float().numpy()
            labels = torch.cat([batch["labels"] for _, batch, _ in batches]).numpy()
            if task["classes"] == 1:
                score = np.corrcoef(logits[:, 0], labels)[0, 1]
            else:
                score = np.mean(logits.argmax(1) == labels)
            scores[task["name"]] = float(score)
        return scores


def main(job: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trainer = PeerTrainer(job)
    epochs = job["settings"]["epochs"]
    if job["work"] == "frozen":
        sum(trainer.iterate_train_steps(epochs, is_frozen=True))
    elif job["work"] == "train":
        serve_requests(trainer.iterate_train_steps(epochs), trainer.compute_scores)
    else:
        serve_requests(trainer.iterate_prediction_passes(), trainer.compute_scores)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
