import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from support import (
    EXAMPLES,
    KIND_TASKS,
    get_error_message,
    make_checkpoint,
    make_roberta_checkpoint,
    run_cli,
    run_training,
    write_file,
)

from multitask_bert import Predictor
from multitask_bert.export import huggingface, onnx
from multitask_bert.export.tokenizer import write_tokenizer

PAIRS = [("Is THE café open?", "Why [SEP] not </s>?"), ("A man sings.", "A man is singing a song.")]


def train_kind(model, kind, *flags):
    tasks, name = KIND_TASKS[kind]
    option_flags = () if "pretrain" in flags else ("--option", "finetune", "--pooling", "cls")
    directory = run_training(
        model, "--tasks", tasks, "--max_steps", 3, "--lr", 1e-3, *option_flags, *flags
    )
    return directory, name


def compute_logits_and_inputs(directory, name):
    """Return the run's logits for a batch of dev examples, the batch, and its padded inputs."""
    predictor = Predictor(directory, device="cpu", precision="fp32")
    task = predictor.get_task(name)
    is_masked_lm = name == "text"
    if is_masked_lm:
        examples = map(task.example, [["the [MASK] is good"], ["a [MASK] film, and a [MASK] one"]])
    else:
        examples = task.read(Path((task.spec.dev or task.spec.train)[0]))
    items = task.encode(list(examples)[:3])
    batch = task.batch(items, np.arange(len(items)))
    with torch.no_grad():
        outputs = predictor.models[0].forward_task(name, batch)
    tokens = batch.tokens
    inputs = {
        "input_ids": tokens.pad(tokens.ids) * tokens.mask,
        "attention_mask": tokens.mask.long(),
    }
    inputs["token_type_ids"] = tokens.pad(tokens.token_type_ids) * tokens.mask
    return (outputs.token_logits if is_masked_lm else task.to_logits(outputs)), batch, inputs


def assert_same_logits(native_logits, exported_logits, batch, tolerance=1e-4):
    if batch.output_indices is not None:
        exported_logits = batch.tokens.unpad(exported_logits)[
            batch.output_indices[: len(native_logits)]
        ]
    torch.testing.assert_close(exported_logits, native_logits, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
@pytest.mark.parametrize("kind", KIND_TASKS)
def test_huggingface_export_loads_with_same_logits(tmp_path, kind, family):
    overrides = {"pad_token_id": 0} if family == "Roberta" else {}
    directory, name = train_kind(
        make_checkpoint(tmp_path / "start", f"{family}Model", **overrides), kind
    )
    run_cli("export", directory, "--task", name, "--format", "huggingface", "--output", "out")
    architecture = json.loads(Path("out/config.json").read_text())["architectures"][0]
    head_name = architecture.removeprefix(family)
    model, loading_info = getattr(transformers, f"AutoModel{head_name}").from_pretrained(
        "out", output_loading_info=True
    )
    assert head_name != "Model"
    assert not loading_info["missing_keys"]
    native_logits, batch, inputs = compute_logits_and_inputs(directory, name)
    outputs = model(**inputs)
    assert_same_logits(
        native_logits,
        outputs.logits if "logits" in outputs else torch.stack(outputs[:2], dim=2),
        batch,
    )


def test_huggingface_export_works_in_pipeline(tiny_checkpoint):
    directory, _ = train_kind(tiny_checkpoint, "binary")
    run_cli("export", directory, "--format", "huggingface", "--output", "out")
    pair = "Is THE café open?", "Why?"
    pipeline = transformers.pipeline("text-classification", "out", device="cpu")
    actual = pipeline({"text": pair[0], "text_pair": pair[1]})
    (expected,) = Predictor(directory, precision="fp32", pair_orders="one").predict([pair])
    assert actual["label"] == expected["label"]
    assert actual["score"] == pytest.approx(expected["probabilities"][expected["label"]], abs=1e-4)


def test_huggingface_export_of_nonstandard_head_writes_encoder_only(tiny_checkpoint, capsys):
    directory, _ = train_kind(tiny_checkpoint, "regression", "--pooling", "mean")
    run_cli("export", directory, "--format", "huggingface", "--output", "out")
    assert "encoder alone" in capsys.readouterr().out
    _, loading_info = transformers.AutoModel.from_pretrained("out", output_loading_info=True)
    assert not loading_info["missing_keys"]
    write_file("mine/notes.txt", "keep")
    assert "not an empty directory" in get_error_message(
        run_cli, "export", directory, "--format", "huggingface", "--output", "mine"
    )


@pytest.mark.parametrize(
    ("kind", "flags", "int8"),
    [
        ("regression", ["--option", "pretrain"], False),
        ("binary", ["--pair_encoding", "concat", "--pooling", "mean"], False),
        ("classification", [], True),
        ("tagging", ["--option", "pretrain"], False),
        ("question_answering", [], False),
        ("masked_lm", [], False),
    ],
)
def test_onnx_export_matches_on_other_batch_shapes(tiny_checkpoint, kind, flags, int8):
    directory, name = train_kind(tiny_checkpoint, kind, *flags)
    int8_flags = ["--int8"] if int8 else []
    run_cli("export", directory, "--task", name, "--format", "onnx", "--output", "out", *int8_flags)
    native_logits, batch, inputs = compute_logits_and_inputs(directory, name)
    session = onnxruntime.InferenceSession("out/model.onnx", providers=["CPUExecutionProvider"])
    (exported_logits,) = session.run(None, {key: value.numpy() for key, value in inputs.items()})
    assert_same_logits(
        native_logits, torch.from_numpy(exported_logits), batch, 0.03 if int8 else 1e-4
    )
    assert {"tokenizer.json", "task.json"} <= {path.name for path in Path("out").iterdir()}


def export_run(directory, export_format="huggingface", flags=()):
    run_cli("export", directory, "--format", export_format, "--output", "out", *flags)
    return Predictor(directory, device="cpu", precision="fp32", pair_orders="one")


def test_onnx_export_of_frozen_roberta_scores_raw_pairs_as_predict(tmp_path):
    checkpoint = make_roberta_checkpoint(tmp_path / "start", type_vocab_size=1)
    directory, _ = train_kind(checkpoint, "regression", "--option", "pretrain")
    expected = [row["score"] for row in export_run(directory, "onnx").predict(PAIRS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, dict(inputs))
    assert logits[:, 0].tolist() == pytest.approx(expected, abs=1e-3)
    encoding = tokenizers.Tokenizer.from_file("out/tokenizer.json").encode(*PAIRS[1])
    assert encoding.type_ids == tokenizer(*PAIRS[1]).token_type_ids


@pytest.mark.parametrize("flags", [[], ["--scratch", "bert-1x64"]])
def test_roberta_export_scores_raw_pairs_as_predict(tmp_path, flags):
    """The checkpoint ignores its second token type, and the scratch model uses it."""
    checkpoint = make_roberta_checkpoint(tmp_path / "start", type_vocab_size=2)
    directory, _ = train_kind(checkpoint, "regression", *flags)
    pairs = [*PAIRS, ("a long text " * 300, "a short one")]
    expected = [row["score"] for row in export_run(directory).predict(pairs)]
    pipeline = transformers.pipeline("text-classification", "out", device="cpu", truncation=True)
    actual = pipeline([{"text": first, "text_pair": second} for first, second in pairs])
    assert [row["score"] for row in actual] == pytest.approx(expected, abs=1e-4)
    reloaded = Predictor("out", device="cpu", precision="fp32").predict(PAIRS)
    assert [row["score"] for row in reloaded] == pytest.approx(expected[:2], abs=1e-4)


def test_roberta_tagger_export_tags_words_as_predict(tmp_path):
    directory, name = train_kind(make_roberta_checkpoint(tmp_path / "start"), "tagging")
    text = "the film opened in Lisbon"
    (expected,) = export_run(directory, flags=["--task", name]).predict([text], name)
    pipeline = transformers.pipeline("token-classification", "out", device="cpu", ignore_labels=[])
    rows_by_start = {row["start"]: row for row in reversed(pipeline(text))}
    rows = [rows_by_start[start] for start in (0, 4, 9, 16, 19)]
    assert [row["entity"] for row in rows] == expected["tags"]
    assert [row["score"] for row in rows] == pytest.approx(expected["probabilities"], abs=1e-4)
    word_ids = pipeline.tokenizer(text.split(), is_split_into_words=True).input_ids
    assert word_ids == pipeline.tokenizer(text).input_ids


@pytest.mark.parametrize("tie_word_embeddings", [True, False])
def test_masked_lm_export_fills_masks_as_predict(tmp_path, tie_word_embeddings):
    checkpoint = make_roberta_checkpoint(
        tmp_path / "start", "RobertaForMaskedLM", tie_word_embeddings=tie_word_embeddings
    )
    directory, _ = train_kind(checkpoint, "masked_lm")
    (expected,) = export_run(directory).predict(["the <mask> is good"])
    actual = transformers.pipeline("fill-mask", "out", device="cpu")("the <mask> is good")
    probabilities = [filler["probability"] for filler in expected["fillers"][0]]
    assert [row["score"] for row in actual] == pytest.approx(probabilities, rel=1e-4)


def test_roberta_export_keeps_wordpiece_tokenizer(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "start", "RobertaModel", pad_token_id=0)
    transformers.BertTokenizer.from_pretrained(checkpoint).save_pretrained(checkpoint)
    export_run(train_kind(checkpoint, "classification")[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.tokenize("The film is") == ["the", "film", "is"]
    assert tokenizer(*PAIRS[1]) == transformers.AutoTokenizer.from_pretrained(checkpoint)(*PAIRS[1])


def test_nli_export_works_in_zero_shot_pipeline(tiny_checkpoint):
    task_file = write_file(
        "nli.toml",
        f"[tasks.nli]\nkind = 'classification'\ntrain = '{EXAMPLES / 'data' / 'nli.jsonl'}'",
    )
    flags = "--option", "finetune", "--pooling", "cls", "--max_steps", 1
    predictor = export_run(run_training(tiny_checkpoint, "--tasks", task_file, *flags))
    (prediction,) = predictor.predict([("A man sings.", "This example is music.")])
    entailment, contradiction = map(
        prediction["probabilities"].get, ("entailment", "contradiction")
    )
    pipeline = transformers.pipeline("zero-shot-classification", "out", device="cpu")
    (score,) = pipeline("A man sings.", ["music"])["scores"]
    assert score == pytest.approx(entailment / (entailment + contradiction), abs=1e-4)


@pytest.mark.parametrize("fault", ["token ids", "relative error"])
@pytest.mark.parametrize(
    ("export_format", "pooling"), [("huggingface", "cls"), ("huggingface", "mean"), ("onnx", "cls")]
)
def test_export_with_wrong_tokenizer_is_not_saved(
    tiny_checkpoint, monkeypatch, export_format, pooling, fault
):
    def write_wrong_tokenizer(task, max_length, use_token_type_ids, directory):
        write_tokenizer(task, max_length, use_token_type_ids, directory)
        path = directory / "tokenizer.json"
        text = path.read_text(encoding="utf-8")
        if fault == "token ids":
            text = text.replace('"lowercase": true', '"lowercase": false')
        else:
            text = text.replace('"type_id": 1', '"type_id": 0')
        path.write_text(text, encoding="utf-8")

    for module in (huggingface, onnx):
        monkeypatch.setattr(module, "write_tokenizer", write_wrong_tokenizer)
    directory, _ = train_kind(tiny_checkpoint, "binary", "--pooling", pooling)
    assert fault in get_error_message(export_run, directory, export_format)
    assert not Path("out").exists()
