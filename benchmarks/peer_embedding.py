"""The sentence-transformers peer: its model and CoSENTLoss in a plain loop, with fused AdamW.

Batches are tokenized and padded before timing starts, so this is faster than its Trainer.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from peer_loop import MEGABATCH_SIZE
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from worker import serve_requests

Row = tuple[str, str, float]
PeerBatch = tuple[list[dict[str, Any]], torch.Tensor, int]  # each column, the scores, the tokens


class PeerTrainer:
    def __init__(self, job: dict[str, Any]) -> None:
        self.settings = job["settings"]
        self.peer = job["peer"]
        self.lr = job["peer_lr"]
        self.device = self.settings["device"]
        self.rows = json.loads(Path(job["examples"]).read_text())
        torch.manual_seed(self.settings["seed"])
        self.model = SentenceTransformer(
            self.settings["model"],
            device=self.device,
            model_kwargs={"attn_implementation": self.peer["attention"]},
        )
        if self.peer["compile"]:
            self.model[0].auto_model.compile(mode=self.peer["compile"], dynamic=True)
        epochs = range(self.settings["epochs"])
        self.batches = [self.build_batch(rows) for epoch in epochs for rows in self.plan(epoch)]

    def plan(self, epoch: int) -> list[list[Row]]:
        """Return an epoch's batches. A tuned peer groups pairs of similar length."""
        rng = random.Random(self.settings["seed"] + epoch)
        rows = rng.sample(self.rows["train"], len(self.rows["train"]))
        batch_size = self.settings["batch_size"]
        if self.peer["grouped"]:
            for start in range(0, len(rows), batch_size * MEGABATCH_SIZE):
                span = slice(start, start + batch_size * MEGABATCH_SIZE)
                rows[span] = sorted(rows[span], key=self.count_longer_text_tokens)
        batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        return rng.sample(batches, len(batches))

    def count_longer_text_tokens(self, row: Row) -> int:
        return max(len(self.model.tokenizer.tokenize(text)) for text in row[:2])

    def build_batch(self, rows: list[Row]) -> PeerBatch:
        *text_columns, scores = zip(*rows, strict=True)
        columns = [dict(self.model.preprocess(list(texts))) for texts in text_columns]
        token_count = sum(int(column["attention_mask"].sum()) for column in columns)
        for column in columns:
            column |= {k: v.to(self.device) for k, v in column.items() if torch.is_tensor(v)}
        return columns, torch.tensor(scores, device=self.device), token_count

    def autocast(self) -> torch.autocast:
        use_bf16 = self.peer["bf16"] and self.settings["precision"] == "bf16"
        return torch.autocast(self.device, torch.bfloat16, enabled=use_bf16)

    def iterate_train_steps(self) -> Iterator[int]:
        loss_module = CoSENTLoss(self.model).train()
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.lr, fused=True)
        step_count = len(self.batches)
        schedule = transformers.get_linear_schedule_with_warmup(
            optimizer, step_count // 10, step_count
        )
        for columns, scores, token_count in self.batches:
            torch.compiler.cudagraph_mark_step_begin()
            with self.autocast():
                loss = loss_module([dict(column) for column in columns], scores)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield token_count

    def compute_scores(self) -> dict[str, float]:
        *text_columns, scores = zip(*self.rows["dev"], strict=True)
        with self.autocast():
            vectors = [self.model.encode(list(texts)) for texts in text_columns]
        cosines = self.model.similarity_pairwise(*vectors)
        return {"cosine": float(spearmanr(cosines, scores).statistic)}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trainer = PeerTrainer(json.loads(sys.argv[1]))
    serve_requests(trainer.iterate_train_steps(), trainer.compute_scores)
