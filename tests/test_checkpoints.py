"""A checkpoint's tokenizer, configuration and weights mean what they mean in transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import (
    ROOT,
    SCRIPT,
    build_vocabulary,
    compute_relative_error,
    make_checkpoint,
    make_roberta_checkpoint,
    run_training,
    write_file,
)

from base_bert import CheckpointError, download_checkpoint
from bert import BertModel
from multitask_bert import Embedder, Predictor
from multitask_bert.data.batching import pack_sequences
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError

PAIR = "The [E1] Café [/E1] is newword", "the 北京 film, isn't it?"


def update_json(path, **values):
    """Set the given keys of a JSON file, and delete those whose value is None."""
    content = (json.loads(path.read_bytes()) if path.exists() else {}) | values
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def pack_pair(tokenizer):
    ids, spans = tokenizer.encode(PAIR)
    return pack_sequences(ids, spans[None], tokenizer)


def get_tokens(tokenizer, text):
    return tokenizer.backend.encode(text, add_special_tokens=False).tokens


def assert_matches_transformers(directory):
    """Compare a pair's ids and hidden states, also with the tokenizer that a run would store."""
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*PAIR, return_tensors="pt")
    tokenizer = Tokenizer.load(directory)
    for file_name, text in tokenizer.serialize().items():
        write_file(f"saved/{file_name}", text)
    tokens = pack_pair(tokenizer)
    assert tokens.ids.tolist() == inputs.input_ids[0].tolist()
    assert pack_pair(Tokenizer.load(Path("saved"))).ids.tolist() == tokens.ids.tolist()
    expected = transformers.AutoModel.from_pretrained(directory)(**inputs).last_hidden_state[0]
    torch.testing.assert_close(BertModel.from_pretrained(directory).encode(tokens)[0], expected)


@pytest.fixture
def bert_directory(tmp_path):
    """A checkpoint with three embedding rows for added tokens."""
    return make_checkpoint(tmp_path / "bert", "BertModel", vocab_size=len(build_vocabulary()) + 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"strip_accents": False},
        {"do_lower_case": False, "strip_accents": True},
        {"tokenize_chinese_chars": False},
        {"additional_special_tokens": ["[E1]", "[/E1]"]},
        {"cls_token": "[MASK]", "sep_token": "<end>", "mask_token": "<hidden>"},
        {"tokenizer_class": "DistilBertTokenizer"},  # which gives no token types
    ],
    ids=lambda settings: "-".join(settings),
)
def test_wordpiece_settings_match_transformers(bert_directory, settings):
    update_json(bert_directory / "tokenizer_config.json", **settings)
    assert_matches_transformers(bert_directory)


def test_added_tokens_match_transformers(bert_directory):
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory)
    hf_tokenizer.add_special_tokens({"additional_special_tokens": ["[E1]", "[/E1]"]})
    hf_tokenizer.add_tokens(["newword"])
    hf_tokenizer.save_pretrained(bert_directory)
    assert_matches_transformers(bert_directory)
    tokenizer = Tokenizer.load(bert_directory)
    assert get_tokens(tokenizer, "the [E1] film [/E1]") == ["the", "[E1]", "film", "[/E1]"]
    assert "[SEP]" not in get_tokens(tokenizer, "the [SEP] film")


def test_added_token_without_embedding_is_ordinary_text(tmp_path):
    directory = make_checkpoint(tmp_path / "bert")
    update_json(directory / "added_tokens.json", newword=len(build_vocabulary()))
    assert "newword" not in get_tokens(Tokenizer.load(directory), "newword")


@pytest.mark.parametrize("add_prefix_space", [False, True])
@pytest.mark.parametrize("type_vocab_size", [1, 2])
def test_roberta_without_pad_token_id_matches_transformers(
    tmp_path, add_prefix_space, type_vocab_size
):
    directory = make_roberta_checkpoint(tmp_path / "roberta", type_vocab_size=type_vocab_size)
    update_json(directory / "config.json", pad_token_id=None)
    update_json(directory / "tokenizer_config.json", add_prefix_space=add_prefix_space)
    assert_matches_transformers(directory)


def test_roberta_with_wordpiece_tokenizer_matches_transformers(tmp_path):
    directory = make_checkpoint(tmp_path / "roberta", "RobertaModel", pad_token_id=0)
    transformers.BertTokenizer.from_pretrained(directory).save_pretrained(directory)
    assert_matches_transformers(directory)


def test_bert_with_unigram_tokenizer_matches_transformers(bert_directory):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", *"abcdefghilmnorstw", "<mask>"]
    (bert_directory / "vocab.txt").unlink()
    hf_tokenizer = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    hf_tokenizer.save_pretrained(bert_directory)
    assert_matches_transformers(bert_directory)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"},
        {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "basic"},
        {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
        {"tokenizer_class": "RobertaTokenizer"},  # which has no vocab.json here
    ],
)
def test_tokenizer_that_cannot_be_represented_is_rejected(bert_directory, settings):
    update_json(bert_directory / "tokenizer_config.json", **settings)
    with pytest.raises(UserError, match="no usable tokenizer"):
        Tokenizer.load(bert_directory)


def test_tokenizer_with_other_pair_template_is_rejected(bert_directory):
    backend = Tokenizer.load(bert_directory).backend
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A [SEP] [CLS]", "$A [SEP] $B [SEP] [CLS]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(bert_directory)
    with pytest.raises(UserError, match="encodes a pair as"):
        Tokenizer.load(bert_directory)


def test_checkpoint_without_vocabulary_has_encoder_but_no_tokenizer(bert_directory):
    (bert_directory / "vocab.txt").unlink()
    BertModel.from_pretrained(bert_directory)
    with pytest.raises(UserError, match="no usable tokenizer"):
        Tokenizer.load(bert_directory)


def test_cased_vocabulary_is_lowercased_only_if_stated(bert_directory):
    write_file(bert_directory / "vocab.txt", "\n".join([*build_vocabulary(), "Mara"]))
    tokenizer = Tokenizer.load(bert_directory)
    tokenizer.lowercase_if_uncased()
    assert get_tokens(tokenizer, "Mara") == ["Mara"]
    update_json(bert_directory / "tokenizer_config.json", do_lower_case=True)
    assert get_tokens(Tokenizer.load(bert_directory), "Mara")[0].islower()


def test_lowercase_if_uncased_replaces_unknown_tokens_and_keeps_accents(bert_directory):
    update_json(bert_directory / "tokenizer_config.json", do_lower_case=False)
    tokenizer = Tokenizer.load(bert_directory)
    assert get_tokens(tokenizer, "THE") == ["[UNK]"]
    tokenizer.lowercase_if_uncased()
    assert get_tokens(tokenizer, "THE") == ["the"]
    assert tokenizer.backend.normalizer.normalize_str("É") == "é"


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_untied_masked_lm_matches_transformers(tmp_path, family):
    directory = make_checkpoint(
        tmp_path / "untied", f"{family}ForMaskedLM", tie_word_embeddings=False, pad_token_id=0
    )
    update_json(directory / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    (prediction,) = Predictor(directory, precision="fp32").predict(["the [MASK] is"])
    expected = transformers.pipeline("fill-mask", str(directory), device="cpu")("the [MASK] is")
    probabilities = [filler["probability"] for filler in prediction["fillers"][0]]
    assert probabilities == pytest.approx([row["score"] for row in expected], rel=1e-4)


def test_num_labels_without_id2label_gives_numbered_classes(tmp_path):
    directory = make_checkpoint(tmp_path / "bert", "BertForSequenceClassification", num_labels=3)
    update_json(directory / "config.json", id2label=None, label2id=None, num_labels=3)
    assert Predictor(directory).get_task().spec.labels == ("0", "1", "2")


def test_config_without_model_type_is_bert(bert_directory):
    update_json(bert_directory / "config.json", model_type=None)
    assert BertModel.from_pretrained(bert_directory).config.model_type == "bert"


def test_invalid_config_value_is_named(bert_directory):
    update_json(bert_directory / "config.json", hidden_size="large")
    with pytest.raises(CheckpointError, match="hidden_size"):
        BertModel.from_pretrained(bert_directory)


@pytest.fixture
def sharded_directory(bert_directory, tmp_path):
    model = transformers.AutoModel.from_pretrained(bert_directory)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    shutil.copy(bert_directory / "vocab.txt", tmp_path / "sharded")
    return tmp_path / "sharded"


def test_sharded_checkpoint_loads_and_names_missing_shard(bert_directory, sharded_directory):
    actual = BertModel.from_pretrained(sharded_directory).state_dict()
    expected = BertModel.from_pretrained(bert_directory).state_dict()
    assert compute_relative_error(actual, expected) == 0
    next(sharded_directory.glob("model-00002-*")).unlink()
    with pytest.raises(CheckpointError, match="has no model-00002"):
        BertModel.from_pretrained(sharded_directory)


def test_download_fetches_every_shard(sharded_directory, monkeypatch):
    def copy_matching_files(_name, allow_patterns):
        for pattern in [allow_patterns] if isinstance(allow_patterns, str) else allow_patterns:
            for path in sharded_directory.glob(pattern):
                shutil.copy(path, "snapshot")
        return "snapshot"

    Path("snapshot").mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", copy_matching_files)
    file_names = {path.name for path in download_checkpoint("someone/sharded").iterdir()}
    assert file_names == {path.name for path in sharded_directory.iterdir()}


def test_uncased_vocabulary_is_lowercased_except_for_published_head(tmp_path):
    directory = make_checkpoint(tmp_path / "bert", "BertForSequenceClassification")
    update_json(directory / "tokenizer_config.json", do_lower_case=False)
    run = run_training(directory, "--tasks", "sst", "--max_steps", 1)
    assert get_tokens(Predictor(run).get_task().tokenizer, "THE") == ["the"]
    assert get_tokens(Embedder(directory).task.tokenizer, "THE") == ["the"]
    assert get_tokens(Predictor(directory).get_task().tokenizer, "THE") == ["[UNK]"]


def test_run_keeps_special_tokens_of_checkpoint(bert_directory):
    update_json(bert_directory / "tokenizer_config.json", sep_token="<end>")
    run = run_training(bert_directory, "--tasks", "sst", "--max_steps", 1)
    assert Predictor(run).get_task().tokenizer.sep_token_id == len(build_vocabulary())


def run_script(*arguments):
    """Run the script from the repository root. Return the names of the imported packages."""
    command = [sys.executable, "-X", "importtime", SCRIPT, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}


def test_transformers_works_beside_top_level_datasets_module(tiny_checkpoint, tmp_path):
    directory = run_training(tiny_checkpoint, "--tasks", "sst", "--max_steps", 1).resolve()
    flags = "--format", "huggingface", "--output", tmp_path / "out"
    assert {"datasets", "transformers"} <= run_script("export", directory, *flags)


@pytest.mark.parametrize("option", ["finetune", "pretrain"])
def test_predict_on_run_does_not_import_transformers(tiny_checkpoint, option):
    flags = "--tasks", "sst", "--max_steps", 1, "--option", option
    directory = run_training(tiny_checkpoint, *flags).resolve()
    packages = run_script("predict", directory, "--text", "a film")
    assert "torch" in packages
    assert "transformers" not in packages
