"""Every encoder family against transformers, and through training, prediction and export."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from support import (
    EXAMPLES,
    KIND_TASKS,
    assert_close,
    make_checkpoint,
    make_padded_inputs,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    run_until_signal,
)

from base_bert import Checkpoint, CheckpointError
from bert import BertConfig, PackedSequences
from datasets import Example
from multitask_bert import Predictor
from multitask_bert.backends.cpu_attention import LengthBucketedSequences
from multitask_bert.backends.row_attention import RowPackedSequences
from multitask_bert.config import Settings
from multitask_bert.data.batching import build_padded_view, concatenate_ranges
from multitask_bert.data.corpus import SENTENCE_START_FLAG, WORD_START, tokenize_paragraphs
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.encoders import load_encoder
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.runs.loading import open_source
from multitask_bert.tasks.question_answering import QuestionAnswering
from multitask_bert.tasks.spec import TaskSpec

ROBERTA = {"type_vocab_size": 1, "pad_token_id": 0}
DEBERTA_V3 = {"relative_attention": True, "position_buckets": 8, "position_biased_input": False}
DEBERTA_V3 |= {"pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}
# By case: the prefix of transformers' classes, and config entries.
NATIVE_FAMILIES = {
    "bert": ("Bert", {}),
    "roberta": ("Roberta", ROBERTA),
    "distilbert": ("DistilBert", {}),
    "xlm-roberta": ("XLMRoberta", ROBERTA),
    "camembert": ("Camembert", ROBERTA),
    "electra": ("Electra", {"embedding_size": 32}),
    "electra-small": ("Electra", {"embedding_size": 16}),
    "modernbert": ("ModernBert", {}),
}
ADAPTER_FAMILIES = {
    "deberta-v3": ("DebertaV2", DEBERTA_V3),
    "mpnet": ("MPNet", {}),
    "albert": ("Albert", {"embedding_size": 16}),
    "bert with relu": ("Bert", {"hidden_act": "relu"}),
    "modernbert with biases": ("ModernBert", {"norm_bias": True, "classifier_bias": True}),
}
FAMILIES = NATIVE_FAMILIES | ADAPTER_FAMILIES
UNLISTED_FAMILY = "RoFormer", {"embedding_size": 32}


def make_family_checkpoint(family, architecture="Model"):
    prefix, overrides = FAMILIES.get(family, UNLISTED_FAMILY)
    return make_checkpoint(Path("checkpoint"), prefix + architecture, **overrides)


def assert_matches_transformers(directory, ids, mask, token_type_ids, check_gradients=True):
    encoder = load_encoder(Checkpoint.open(directory))
    hf_model = transformers.AutoModel.from_pretrained(directory)
    hf_inputs = {"token_type_ids": token_type_ids} if encoder.config.max_token_type_id else {}
    with torch.set_grad_enabled(check_gradients):
        actual = encoder(ids, mask, token_type_ids)
        expected = hf_model(ids, attention_mask=mask, **hf_inputs)
    expected_states = expected.last_hidden_state * mask[..., None]
    torch.testing.assert_close(actual["last_hidden_state"], expected_states, atol=1e-4, rtol=1e-4)
    if encoder.config.family.has_pooler:
        torch.testing.assert_close(
            actual["pooler_output"], expected.pooler_output, atol=1e-4, rtol=0
        )
    if not check_gradients:
        return encoder
    weights = torch.randn_like(expected_states)
    for states in (actual["last_hidden_state"], expected_states):
        (states * weights).sum().backward()
    hf_gradients = {name: parameter.grad for name, parameter in hf_model.named_parameters()}
    for name, parameter in encoder.named_parameters():
        if "pooler." not in name:
            hf_names = encoder.config.family.to_hf_names(name) or [name.removeprefix("model.")]
            expected_gradient = torch.cat([hf_gradients[hf_name] for hf_name in hf_names])
            torch.testing.assert_close(parameter.grad, expected_gradient, atol=1e-4, rtol=1e-4)
    return encoder


@pytest.mark.parametrize("family", [*FAMILIES, "unlisted"])
def test_outputs_and_gradients_match_transformers(family):
    directory = make_family_checkpoint(family)
    pad_token_id = transformers.AutoConfig.from_pretrained(directory).pad_token_id
    inputs = make_padded_inputs([9, 3, 23, 1], pad_token_id)
    encoder = assert_matches_transformers(directory, *inputs)
    assert encoder.config.uses_auto_model == (family not in NATIVE_FAMILIES)
    assert deepcopy(encoder).config == BertConfig(**json.loads(json.dumps(vars(encoder.config))))


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_published_model_matches_transformers(public_data_directory, name):
    directory = Checkpoint.open(name).directory
    texts = ["Où est ma commande ? 我的订单在哪里", "The parcel is late again. " * 16]
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(
        texts, padding=True, return_tensors="pt"
    )
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    tokenizer = Tokenizer.load(directory)
    actual_ids, spans = tokenizer.encode(texts)
    assert actual_ids[slice(*spans[0])].tolist() == ids[0, 1 : mask[0].sum() - 1].tolist()
    special_tokens = " ".join(tokenizer.input_format.special_tokens.values())
    assert not set(tokenizer.encode([special_tokens])[0]) & set(tokenizer.special_token_ids)
    assert_matches_transformers(directory, ids, mask, torch.zeros_like(ids), check_gradients=False)


@pytest.mark.parametrize("layout", [LengthBucketedSequences, RowPackedSequences])
@pytest.mark.parametrize("window", [None, 4, 64])
def test_backend_attention_matches_definition(layout, window):
    lengths = np.array([3, 150, 20, 41, 7])
    positions = torch.from_numpy(concatenate_ranges(np.zeros_like(lengths), lengths))
    tokens = PackedSequences(positions, positions, positions, *build_padded_view(lengths))
    fast_tokens = layout.from_packed(tokens, lengths)
    torch.manual_seed(0)
    qkv = torch.randn(len(fast_tokens.ids), 3, 2, 16, requires_grad=True)
    weights = torch.randn(len(positions), 2, 16)
    results = []
    for sequences in (fast_tokens, tokens):
        context = sequences.attend(qkv, 0.0, window)[: len(positions)]
        results.append([context, *torch.autograd.grad((context * weights).sum(), qkv)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", FAMILIES)
def test_default_run_exports_with_its_head(family):
    checkpoint = make_family_checkpoint(family)
    run = run_training(checkpoint, "--option", "finetune", "--tasks", "sst", "--max_steps", 2)
    run_cli("export", run, "--format", "huggingface", "--output", "exported")
    texts = ["a fine film", "the film was far too long , and dull"]
    classifier = transformers.pipeline("text-classification", "exported", top_k=None, device="cpu")
    actual = [
        {entry["label"]: entry["score"] for entry in row} for row in classifier(texts, batch_size=2)
    ]
    for model in (run, "exported"):
        predictions = Predictor(model, device="cpu", precision="fp32").predict(texts)
        assert_close(actual, [prediction["probabilities"] for prediction in predictions])


@pytest.mark.parametrize("family", ["electra-small", "modernbert", "deberta-v3", "albert"])
def test_token_heads_export(family):
    """The export command compares each head's logits with those under transformers."""
    architectures = {
        "tagging": "ForTokenClassification",
        "question_answering": "ForQuestionAnswering",
        "masked_lm": "ForMaskedLM",
    }
    tasks = ",".join(KIND_TASKS[kind][0] for kind in architectures)
    checkpoint = make_family_checkpoint(family, "ForMaskedLM")
    run = run_training(checkpoint, "--option", "finetune", "--tasks", tasks, "--max_steps", 1)
    assert "text: starting from the head" in (run / "log.txt").read_text()
    for kind, architecture in architectures.items():
        run_cli(
            "export",
            run,
            "--task",
            KIND_TASKS[kind][1],
            "--format",
            "huggingface",
            "--output",
            kind,
        )
        config = json.loads(Path(kind, "config.json").read_text())
        assert config["architectures"] == [FAMILIES[family][0] + architecture]


@pytest.mark.parametrize("family", ["modernbert", "mpnet", "unlisted"])
@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_resumed_run_matches_uninterrupted_run(monkeypatch, family, option):
    checkpoint = make_family_checkpoint(family, "ForMaskedLM")  # which has no pooler
    flags = "--option", option, "--tasks", "sst,sts", "--max_steps", 4
    expected = run_training(checkpoint, *flags)
    stopped = run_until_signal(monkeypatch, 2, checkpoint, *flags)
    run_cli("--resume", stopped)
    assert read_jsonl(stopped / "dev/sts.jsonl") == read_jsonl(expected / "dev/sts.jsonl")
    scores = Predictor(stopped, device="cpu", precision="fp32").evaluate(task="sts")
    assert_close(scores, read_metrics(expected)["dev"]["sts"], 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "not a bidirectional encoder"),
        ({"model_type": "bart"}, "not a bidirectional encoder"),
        ({"model_type": "vit"}, "not a bidirectional encoder"),
        ({"model_type": "new", "auto_map": {"AutoModel": "new.Model"}}, "never executed"),
        ({"model_type": "bert", "position_embedding_type": "alibi"}, "alibi"),
        ({"model_type": "funnel"}, "without hidden_size"),
    ],
)
def test_unusable_model_is_rejected_before_weights_are_downloaded(monkeypatch, config, message):
    requested_patterns = []

    def download_snapshot(_name, allow_patterns):
        requested_patterns.append(allow_patterns)
        return "."

    Path("config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open("nobody/nothing")
    assert requested_patterns == ["config.json"]


@pytest.mark.parametrize(
    ("layer_count", "hidden_size", "lr", "layer_decay"),
    [(2, 128, 1e-4, 0.9), (12, 768, 1e-4, 0.9), (22, 768, 7.4e-5, 0.944), (24, 1024, 4e-5, 0.949)],
)
def test_defaults_follow_depth_and_width(layer_count, hidden_size, lr, layer_decay):
    config = BertConfig(num_hidden_layers=layer_count, hidden_size=hidden_size)
    settings = resolve_encoder_defaults(Settings(option="finetune"), config)
    assert (settings.lr, settings.layer_decay) == (lr, layer_decay)
    assert resolve_encoder_defaults(Settings(option="finetune", lr=1e-5), config).lr == 1e-5


def test_elmo_defaults_to_mean_pooling():
    settings = resolve_encoder_defaults(Settings(option="finetune"), BertConfig(model_type="elmo"))
    assert settings.pooling == "mean"


def test_unknown_classifier_pooling_is_ignored():
    checkpoint = make_checkpoint("checkpoint", "RoFormerModel", classifier_pooling="late")
    assert open_source(checkpoint).settings.pooling == "cls"


@pytest.fixture(scope="module")
def sentencepiece_tokenizer(tmp_path_factory):
    """The tokenizer of a checkpoint that has only spm.model, as DeBERTa-v3 does."""
    directory = tmp_path_factory.mktemp("sentencepiece")
    transformers.DebertaV2Config().save_pretrained(directory)
    lines = (EXAMPLES / "data" / "corpus.en.txt").read_text(encoding="utf-8").splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, "我们的服务。很好"]),
        model_prefix=directory / "spm",
        vocab_size=300,
        character_coverage=1.0,
        control_symbols=["[PAD]", "[CLS]", "[SEP]"],
        unk_id=3,
        unk_piece="[UNK]",
        minloglevel=2,
    )
    return Tokenizer.load(directory)


def test_sentencepiece_answer_has_no_leading_space(sentencepiece_tokenizer):
    spec = TaskSpec(name="qa", kind="question_answering")
    task = QuestionAnswering(spec, Settings(), sentencepiece_tokenizer, 512)
    example = Example("0", ("Where?", "It is in the city now."), (("the city", 9),))
    items = task.encode([example], training=True)
    logits = np.zeros((task.count_tokens(items, np.arange(1)), 2), np.float32)
    logits[items.targets[0], [0, 1]] = 9
    (prediction,) = task.decode([example], items, [logits])
    assert (prediction["answer"], prediction["start"], prediction["end"]) == ("the city", 9, 17)


@pytest.mark.parametrize(
    ("text", "word_count"), [("It is new. The end", 5), ("我们的服务。很好", 8)], ids=["en", "zh"]
)
def test_sentencepiece_corpus_has_word_and_sentence_starts(
    sentencepiece_tokenizer, text, word_count
):
    (tokens,) = tokenize_paragraphs(
        iter([text]), sentencepiece_tokenizer, lambda text: np.zeros(len(text) + 1, bool)
    )
    assert np.count_nonzero(tokens["boundary_flags"] & WORD_START) == word_count
    assert np.count_nonzero(tokens["boundary_flags"] & SENTENCE_START_FLAG) == 2


def test_shared_layers_get_a_lower_learning_rate():
    config = BertConfig.from_checkpoint(Checkpoint.open(make_family_checkpoint("albert")))
    assert resolve_encoder_defaults(Settings(option="finetune"), config).lr == 2.5e-5
