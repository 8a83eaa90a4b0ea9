import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import write_file

from datasets import Example
from evaluation import extract_entities
from multitask_bert import Predictor
from multitask_bert.config import Settings
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.tagging import Tagging


@pytest.fixture(scope="module")
def make_task(tiny_checkpoint):
    tokenizer = Tokenizer.load(Path(tiny_checkpoint))
    return lambda **spec_fields: Tagging(
        TaskSpec(name="t", kind="tagging", **spec_fields), Settings(), tokenizer, 512
    )


def read_sentences(task, name, text, labeled=True):
    return [
        (example.texts, example.label) for example in task.read(write_file(name, text), labeled)
    ]


WORDS = st.sampled_from(["the", "film", "xqzzyv", "\u200b", "😀", "x" * 40, "don't", "苹果"])


@given(
    st.lists(st.lists(WORDS, min_size=1, max_size=30), min_size=1, max_size=3), st.integers(16, 40)
)
def test_tagging_reads_one_tag_per_word_at_first_subword(make_task, sentences, max_length):
    task = make_task(labels=("A", "B"), max_length=max_length)
    examples = [
        Example("", tuple(words), tuple("AB"[len(word) % 2] for word in words))
        for words in sentences
    ]
    items = task.encode(examples, training=True)
    batch = task.batch(items, np.arange(len(items)))
    first_subword_ids = [
        [*task.tokenizer.encode([word])[0], task.tokenizer.unk_token_id][0]
        for sentence in sentences
        for word in sentence
    ]
    assert batch.tokens.ids[batch.output_indices].tolist() == first_subword_ids
    assert batch.tokens.mask.shape[1] <= max_length
    results = np.split(
        np.stack([batch.targets, batch.targets], axis=1), np.cumsum(batch.output_counts)[:-1]
    )
    actual_tags = [
        tuple(prediction["tags"]) for prediction in task.decode(examples, items, results)
    ]
    assert actual_tags == [example.label for example in examples]


def test_read_conllu_skips_ranges_empty_nodes_and_comments(make_task):
    rows = [
        ("1-2", "don't", "_", "_"),
        ("1", "do", "AUX", "VBP"),
        ("2", "n't", "PART", "RB"),
        ("2.1", "go", "VERB", "VB"),
    ]
    text = "# text = don't\n" + "".join(
        f"{word_id}\t{word}\t_\t{upos}\t{xpos}\t_\t_\t_\t_\t_\n"
        for word_id, word, upos, xpos in rows
    )
    assert read_sentences(make_task(), "a.conllu", text) == [(("do", "n't"), ("AUX", "PART"))]
    assert read_sentences(make_task(label="xpos"), "a.conllu", text)[0][1] == ("VBP", "RB")


def test_read_conll_treats_lone_tab_as_separator_and_hash_as_word(make_task):
    text = "#\tO\n#tag\tB-x\n\t\nhi\tO\r\n"
    assert read_sentences(make_task(), "a.conll", text) == [
        (("#", "#tag"), ("O", "B-x")),
        (("hi",), ("O",)),
    ]


def test_read_accepts_conll_2003_jsonl_and_plain_text(make_task):
    text = "-DOCSTART- -X- O\n\nAda NNP B-PER\nsings VBZ O\n"
    expected = [(("Ada", "sings"), ("B-PER", "O"))]
    assert read_sentences(make_task(), "a.txt", text) == expected
    assert read_sentences(make_task(label=1), "a.txt", text)[0][1] == ("NNP", "VBZ")
    json_line = '{"tokens": ["Ada", "sings"], "ner_tags": ["B-PER", "O"]}'
    assert read_sentences(make_task(), "a.jsonl", json_line) == expected
    assert read_sentences(make_task(), "b.txt", "Ada sings.\n", labeled=False) == [
        (("Ada", "sings", "."), None)
    ]


def test_read_names_line_with_missing_tag(make_task):
    with pytest.raises(UserError, match="line 3"):
        read_sentences(make_task(), "a.conll", "a\tO\nb\tO\nc\n")


def test_read_logs_unseen_dev_tag(make_task, caplog):
    caplog.set_level("INFO")
    read_sentences(make_task(labels=("O", "B-x")), "dev.conll", "a\tO\n\nb\tB-new\n")
    assert "line 3: B-new" in caplog.text


def test_tagging_f1_counts_exact_entity_matches(make_task):
    assert extract_entities(["B-a", "I-a", "B-a", "O", "I-b", "I-a"]) == {
        ("a", 0, 1),
        ("a", 2, 2),
        ("b", 4, 4),
        ("a", 5, 5),
    }
    assert extract_entities(["S-a", "B-a", "E-a", "I-a"]) == {("a", 0, 0), ("a", 1, 2), ("a", 3, 3)}
    task = make_task(labels=("B-a", "I-a", "O"))
    gold = Example("", (), ("B-a", "I-a", "O", "B-a"))
    scores = task.metrics([{"tags": ["B-a", "O", "O", "B-a"]}], [gold])
    assert (scores["f1"], scores["accuracy"]) == (0.5, 0.75)
    assert make_task(labels=("NOUN", "INTJ")).score == "accuracy"


def test_hf_tagger_matches_transformers_on_wnut(public_data_directory):
    """Every twentieth sentence, or all of them with MULTITASK_BERT_TEST_ALL=1."""
    name = "dslim/bert-base-NER"
    stride = 1 if os.environ.get("MULTITASK_BERT_TEST_ALL") else 20
    predictor = Predictor(name, device="cpu", precision="fp32")
    examples = list(
        predictor.get_task().read(
            public_data_directory / "tagging/emerging.dev.conll", labeled=False
        )
    )
    predictions = predictor.predict([example.texts for example in examples[::stride]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    for row in predictions:
        # A word with no tokens is [UNK] in this package, while transformers omits it.
        words = [word if tokenizer.tokenize(word) else "[UNK]" for word in row["words"]]
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            label_ids = model(**inputs).logits[0].argmax(1).tolist()
        assert row["tags"] == [
            model.config.id2label[label_ids[inputs.word_ids().index(index)]]
            for index in range(len(words))
        ]
