import json
from pathlib import Path

import pytest
from support import (
    EXAMPLES,
    assert_close,
    get_error_message,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
)

from multitask_bert import Predictor

FINETUNE_FLAGS = "--option", "finetune", "--max_steps", 4, "--lr", 1e-3
PAIRS = [("A man sings.", "The dog is in the park."), ("Is it good?", "no")]
SWAPPED_PAIRS = [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("pair_encoding", ["joint", "concat"])
def test_symmetric_pair_prediction_is_mean_of_both_orders(tiny_checkpoint, pair_encoding):
    directory = run_training(tiny_checkpoint, *FINETUNE_FLAGS, "--pair_encoding", pair_encoding)
    both_orders_predictor = Predictor(directory, precision="fp32")
    one_order_predictor = Predictor(directory, precision="fp32", pair_orders="one")
    for task in ("para", "sts"):
        forward = one_order_predictor.predict(PAIRS, task)
        backward = one_order_predictor.predict(SWAPPED_PAIRS, task)
        assert forward != backward
        means = [
            one_order_predictor.get_task(task).combine(orders)
            for orders in zip(forward, backward, strict=True)
        ]
        assert_close(both_orders_predictor.predict(PAIRS, task), means)
        for split in ("dev", "test"):
            rows = read_jsonl(directory / split / f"{task}.jsonl")
            swapped = both_orders_predictor.predict([row["texts"][::-1] for row in rows], task)
            assert_close(swapped, [row["prediction"] for row in rows])


def test_truncated_pair_prediction_is_order_invariant(tiny_checkpoint):
    predictor = Predictor(
        run_training(tiny_checkpoint, *FINETUNE_FLAGS, "--tasks", "sts"), precision="fp32"
    )
    pair = "the man " * 300, "a good film " * 200
    assert_close(predictor.predict([pair]), predictor.predict([pair[::-1]]), 1e-6)


def test_pair_orders_one_applies_to_training_and_evaluate(tiny_checkpoint):
    both_orders_run = run_training(
        tiny_checkpoint, *FINETUNE_FLAGS, "--tasks", "sts", directory="both"
    )
    one_order_run = run_training(
        tiny_checkpoint, *FINETUNE_FLAGS, "--tasks", "sts", "--pair_orders", "one", directory="one"
    )
    assert read_metrics(one_order_run)["dev"] != read_metrics(both_orders_run)["dev"]
    run_cli(
        "evaluate",
        both_orders_run,
        "--pair_orders",
        "one",
        "--precision",
        "fp32",
        "--output",
        "scores.json",
    )
    assert_close(
        json.loads(Path("scores.json").read_text())["dev"], read_metrics(one_order_run)["dev"]
    )


def test_asymmetric_pair_prediction_depends_on_order(tiny_checkpoint):
    predictor = Predictor(
        run_training(tiny_checkpoint, *FINETUNE_FLAGS, "--tasks", EXAMPLES / "nli.toml"),
        precision="fp32",
    )
    assert predictor.predict(PAIRS) != predictor.predict(SWAPPED_PAIRS)


def test_frozen_run_rejects_both_orders(tiny_checkpoint):
    assert "--option finetune" in get_error_message(
        run_training, tiny_checkpoint, "--pair_orders", "both"
    )
