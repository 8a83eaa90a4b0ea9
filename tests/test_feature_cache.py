"""Reuse and invalidation of a frozen encoder's cached features."""

from pathlib import Path

from support import run_training

from bert import BertModel


def test_feature_cache_is_reused_until_input_changes(
    tiny_checkpoint, dropout_checkpoint, monkeypatch
):
    calls = []
    encode = BertModel.encode
    monkeypatch.setattr(BertModel, "encode", lambda *args: calls.append(1) or encode(*args))

    def count_encoder_calls(model, *flags):
        calls.clear()
        run_training(model, "--tasks", "sts", *flags, directory=f"run{len(list(Path().iterdir()))}")
        return len(calls)

    uncached_call_count = count_encoder_calls(tiny_checkpoint, "--epochs", 3, "--cache_gb", 0)
    assert not list(Path("cache").iterdir())
    assert count_encoder_calls(tiny_checkpoint) == uncached_call_count > 0
    assert count_encoder_calls(tiny_checkpoint, "--lr", 0.01, "--seed", 2) == 0
    assert count_encoder_calls(tiny_checkpoint, "--max_train_examples", 9) == 1
    assert count_encoder_calls(dropout_checkpoint)
    assert count_encoder_calls(tiny_checkpoint, "--pair_encoding", "concat")
    assert count_encoder_calls(tiny_checkpoint, "--precision", "bf16")
    monkeypatch.setattr("inspect.getsource", lambda _: "edited")
    assert count_encoder_calls(tiny_checkpoint) == uncached_call_count


def test_feature_cache_of_code_edited_during_run_is_not_reused(tiny_checkpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("multitask_bert.training.feature_cache.IMPORT_TIME_NS", 0)
        run_training(tiny_checkpoint, "--tasks", "sts", directory="edited")
    stale = set(Path("cache").glob("*.npy"))
    run_training(tiny_checkpoint, "--tasks", "sts")
    assert len(set(Path("cache").glob("*.npy")) - stale) == len(stale) > 0
