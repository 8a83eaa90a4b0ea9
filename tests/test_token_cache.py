from pathlib import Path

import numpy as np
import pytest
from support import write_file

from multitask_bert.data.tokenizer import MIN_CACHED_TEXTS, Tokenizer

TEXTS = ["The film", "is good", "", "\ud83d"] * (MIN_CACHED_TEXTS // 4)


@pytest.fixture
def tokenizer(tiny_checkpoint):
    tokenizer = Tokenizer.load(Path(tiny_checkpoint))
    tokenizer.use_cache = True
    return tokenizer


def assert_correct_ids(tokenizer, texts):
    ids, spans = tokenizer.encode(texts)
    expected_ids, expected_lengths = tokenizer.tokenize(texts)
    assert np.array_equal(ids, expected_ids)
    assert np.diff(spans)[:, 0].tolist() == expected_lengths


def test_token_cache_serves_second_call(tokenizer, monkeypatch):
    expected = tokenizer.encode(TEXTS)
    monkeypatch.setattr(tokenizer, "tokenize", None)
    np.testing.assert_equal(tokenizer.encode(TEXTS), expected)


def test_token_cache_key_covers_text_boundaries_and_tokenizer(tokenizer):
    assert_correct_ids(tokenizer, TEXTS)
    assert_correct_ids(tokenizer, ["The", " filmis good", *TEXTS[2:]])
    tokenizer.backend.normalizer.lowercase = False
    assert_correct_ids(tokenizer, TEXTS)
    assert len(list(Path("cache").iterdir())) == 3


@pytest.mark.parametrize("kept_bytes", [0, 50, 1000])
def test_truncated_cache_file_is_rebuilt(tokenizer, kept_bytes):
    tokenizer.encode(TEXTS)
    (path,) = Path("cache").iterdir()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert_correct_ids(tokenizer, TEXTS)


def test_unwritable_cache_is_skipped(tokenizer):
    write_file("cache", "a file in place of the directory")
    assert_correct_ids(tokenizer, TEXTS)
