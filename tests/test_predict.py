import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    get_error_message,
    make_checkpoint,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from base_bert import download_checkpoint
from multitask_bert import Embedder, Predictor
from multitask_bert.data.batching import pack_sequences
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.inference import predictor


@pytest.fixture(scope="module")
def mixed_run(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MULTITASK_BERT_CACHE", str(directory.parent / "cache"))
        return run_training(
            tiny_checkpoint,
            "--tasks",
            EXAMPLES / "mixed.toml",
            "--option",
            "finetune",
            "--max_steps",
            6,
            directory=directory,
        )


def test_predict_streams_file_in_order_with_ids(mixed_run, monkeypatch):
    monkeypatch.setattr(predictor, "CHUNK_SIZE", 7)
    run_cli(
        "predict",
        mixed_run,
        "--task",
        "sst",
        "--input",
        SAMPLE / "ids-sst-dev.csv",
        "--output",
        "out.jsonl",
        "--precision",
        "fp32",
    )
    assert_close(
        read_jsonl("out.jsonl"),
        [{"id": row["id"]} | row["prediction"] for row in read_jsonl(mixed_run / "dev/sst.jsonl")],
    )


def test_predict_text_flag_supports_every_input_shape(mixed_run, capsys):
    def predict_texts(task, *texts):
        run_cli(
            "predict",
            mixed_run,
            "--task",
            task,
            *(argument for text in texts for argument in ("--text", text)),
        )
        return json.loads(capsys.readouterr().out)

    probabilities = predict_texts("nli", "a man sings", "a man is asleep")["probabilities"]
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert len(predict_texts("entities", "Ada lives in Rome.")["tags"]) == 5
    assert predict_texts("entities", "")["tags"] == []
    prediction = predict_texts("qa", "Who sings?", "Today a man sings.")
    assert "Today a man sings."[prediction["start"] : prediction["end"]] == prediction["answer"]
    assert prediction["answer"] != ""
    assert predict_texts("qa", "Who?", "")["answer"] == ""
    assert "label" in predict_texts("sst", "")


def test_predict_file_reads_one_text_per_line(mixed_run):
    predictions = list(
        Predictor(mixed_run).predict_file(write_file("in.txt", "good, very good\n\nbad\n"), "sst")
    )
    assert [row["id"] for row in predictions] == ["0", "2"]


def test_predict_escapes_formulas_in_csv_but_not_jsonl(mixed_run):
    write_file("in.csv", "id,question,context\n=1+1,who?,@\n-5,who?,+\n")
    for output in ("out.csv", "out.jsonl"):
        run_cli("predict", mixed_run, "--task", "qa", "--input", "in.csv", "--output", output)
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [(row["id"], row["answer"]) for row in rows] == [("'=1+1", "'@"), ("-5", "'+")]
    assert [(row["id"], row["answer"]) for row in read_jsonl("out.jsonl")] == [
        ("=1+1", "@"),
        ("-5", "+"),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "a", "--columns", "b"], "--columns requires --input"),
        (["--task", "nil", "--text", "a"], "did you mean 'nli'"),
        (["--task", "sts", "--text", "a"], "takes two texts"),
        (["--task", "sst", "--input", "a.csv", "--output", "a.csv"], "would replace"),
        (["--task", "sst", "--input", "a.csv", "--output", "b.csv"], "a.csv: No such file"),
    ],
)
def test_predict_rejects_invalid_arguments(mixed_run, flags, message):
    assert message in get_error_message(run_cli, "predict", mixed_run, *flags)
    assert not list(Path().iterdir())


def test_predict_preserves_lone_surrogate(mixed_run):
    write_file("in.jsonl", json.dumps({"id": "\ud83d", "text": "a good film \ud83d"}))
    run_cli("predict", mixed_run, "--task", "sst", "--input", "in.jsonl", "--output", "out.jsonl")
    assert read_jsonl("out.jsonl")[0]["id"] == "\ud83d"


def test_predict_logs_truncation(mixed_run, capsys):
    write_file("in.jsonl", json.dumps({"question": "who " * 100, "context": "a film \ud83d"}))
    run_cli("predict", mixed_run, "--task", "qa", "--input", "in.jsonl", "--output", "out.jsonl")
    assert "1 input(s) were truncated" in capsys.readouterr().err


def test_output_flags_reject_overwriting_data_or_run_files(mixed_run):
    assert "end in .json" in get_error_message(
        run_cli, "evaluate", mixed_run, "--output", "mine.csv"
    )
    assert "would replace" in get_error_message(
        run_cli, "evaluate", mixed_run, "--output", mixed_run / "metrics.json"
    )
    assert "would replace" in get_error_message(
        run_cli, "evaluate", mixed_run, "--task", "qa", "--input", "q.json", "--output", "q.json"
    )
    assert "end in .html" in get_error_message(run_cli, "compare", mixed_run, "--html", "mine.csv")


@pytest.mark.parametrize("inputs", ["text", None, [float("nan")], [["a", 1]]])
def test_predictor_rejects_non_text_inputs(mixed_run, inputs):
    with pytest.raises(UserError, match=r"list|give a text"):
        Predictor(mixed_run).predict(inputs, "qa")


def test_evaluate_rejects_unused_or_invalid_arguments(mixed_run):
    assert "only one" in get_error_message(
        run_cli, "evaluate", mixed_run, "--task", "qa", "--tasks", "sst"
    )
    assert "not scored" in get_error_message(
        run_cli, "evaluate", mixed_run, "--task", "qa", "--sst_dev", "a.csv"
    )
    write_file("long.toml", "[tasks.sst]\nmax_length = 100000")
    assert "exceeds the encoder's" in get_error_message(
        run_cli, "evaluate", mixed_run, "--tasks", "long.toml"
    )


def test_evaluate_accepts_other_files(mixed_run):
    def count_evaluated_examples(*flags):
        run_cli("evaluate", mixed_run, *flags, "--output", "scores.json")
        scores = json.loads(Path("scores.json").read_text())["dev"]
        return {name: task_scores["examples"] for name, task_scores in scores.items()}

    sst_path = SAMPLE / "ids-sst-train.csv"
    assert count_evaluated_examples("--tasks", "sst", "--sst_dev", sst_path) == {"sst": 300}
    nli_path = EXAMPLES / "data/nli.jsonl"
    assert count_evaluated_examples("--task", "nli", "--input", nli_path) == {"nli": 150}
    dev_count = read_metrics(mixed_run)["dev"]["nli"]["examples"]
    assert count_evaluated_examples("--tasks", EXAMPLES / "nli.toml") == {"nli": dev_count}


def test_ensemble_averages_member_predictions(tiny_checkpoint, mixed_run):
    other_run = run_training(tiny_checkpoint, "--tasks", EXAMPLES / "mixed.toml", "--max_steps", 6)
    first, second, ensemble = (
        Predictor(*runs) for runs in ([mixed_run], [other_run], [mixed_run, other_run])
    )
    scores = [
        member.predict([("a", "the")], "sts")[0]["score"] for member in (first, second, ensemble)
    ]
    probabilities = [
        member.predict(["a"], "sst")[0]["probabilities"]["2"]
        for member in (first, second, ensemble)
    ]
    assert [scores[2], probabilities[2]] == pytest.approx(
        [np.mean(scores[:2]), np.mean(probabilities[:2])], abs=1e-6
    )
    duplicate_ensemble = Predictor(mixed_run, mixed_run)
    for task, inputs in (("entities", ["Ada sings"]), ("qa", [("who?", "a man sings")])):
        assert_close(duplicate_ensemble.predict(inputs, task), first.predict(inputs, task))


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
@pytest.mark.parametrize(
    "head",
    ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"],
)
def test_predictor_loads_hf_head_with_encoder(tmp_path, family, head):
    overrides = {"type_vocab_size": 1, "pad_token_id": 0} if family == "Roberta" else {}
    directory = make_checkpoint(tmp_path / "pretrained", family + head, **overrides)
    hf_predictor = Predictor(directory, device="cpu", precision="fp32")
    task = hf_predictor.get_task()
    model = hf_predictor.models[0]
    texts_by_head = {"ForQuestionAnswering": ["who", "the film"], "ForMaskedLM": ["the [MASK] is"]}
    texts = texts_by_head.get(head, ["the film is"])
    batch = task.batch(task.encode([task.example(texts)]), np.arange(1))
    inputs = {"token_type_ids": batch.tokens.token_type_ids[None]} if family == "Bert" else {}
    hf_outputs = getattr(transformers, family + head).from_pretrained(directory)(
        batch.tokens.ids[None], **inputs
    )
    outputs = model.forward_task(task.name, batch)
    if head == "ForQuestionAnswering":
        expected = torch.cat([hf_outputs.start_logits, hf_outputs.end_logits]).T
    elif head == "ForMaskedLM":
        outputs = outputs.token_logits
        expected = hf_outputs.logits[:, 2]
    elif batch.output_indices is None:
        expected = hf_outputs.logits
    else:
        expected = hf_outputs.logits[0, batch.output_indices]
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "google-bert/bert-base-chinese", "dslim/bert-base-NER"]
)
def test_pair_tokenization_matches_transformers(public_data_directory, name):
    tokenizer = Tokenizer.load(download_checkpoint(name))
    pair = ["Is the Café open?", "苹果 sells iPhones,  doesn't it 😀"]
    ids, spans = tokenizer.encode(pair)
    expected_ids = transformers.AutoTokenizer.from_pretrained(name)(*pair).input_ids
    assert pack_sequences(ids, spans[None], tokenizer).ids.tolist() == expected_ids


def test_embed_writes_sentence_and_token_vectors(tiny_checkpoint, capsys):
    texts = ["the film is very good", "a film"]
    write_file("in.txt", "\n".join(texts))
    run_cli(
        "embed", tiny_checkpoint, "--input", "in.txt", "--output", "s.npy", "--precision", "fp32"
    )
    run_cli(
        "embed",
        tiny_checkpoint,
        "--input",
        "in.txt",
        "--output",
        "t.npy",
        "--tokens",
        "--precision",
        "fp32",
    )
    ids = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained(tiny_checkpoint)(texts[1]).input_ids]
    )
    states = (
        transformers.AutoModel.from_pretrained(tiny_checkpoint)(ids)
        .last_hidden_state[0]
        .detach()
        .numpy()
    )
    np.testing.assert_allclose(np.load("s.npy")[1], states.mean(0), atol=1e-5)
    np.testing.assert_allclose(np.load("t.npy")[5:], states[1:-1], atol=1e-5)
    np.testing.assert_allclose(
        Embedder(tiny_checkpoint, precision="fp32").words(texts, "Film")[1], states[2], atol=1e-5
    )
    assert read_jsonl("t.tokens.jsonl")[1]["tokens"] == ["a", "film"]
    capsys.readouterr()
    run_cli("embed", tiny_checkpoint, "--text", *texts, "--word", "film")
    assert capsys.readouterr().out.split()[0] == "1.00"
    assert "not a word" in get_error_message(
        run_cli, "embed", tiny_checkpoint, "--text", *texts, "--word", "fil"
    )


def test_run_encoding_applies_only_to_its_own_files(tiny_checkpoint):
    table = "sentence,sentiment\nthe film is a café,1\nthe dog,2\n"
    training_file = write_file("own.csv", table, "utf-16-be")
    other_file = write_file("new.csv", table)
    flags = "--sst_train", training_file, "--sst_dev", training_file, "--encoding", "utf-16-be"
    predictor = Predictor(run_training(tiny_checkpoint, "--tasks", "sst", *flags), precision="fp32")
    assert predictor.evaluate() == predictor.evaluate(other_file)
    assert len(list(predictor.predict_file(other_file))) == 2


def test_embedder_accepts_numpy_array_of_texts(tiny_checkpoint):
    embedder = Embedder(tiny_checkpoint)
    texts = ["A fine film.", "It rains."]
    np.testing.assert_array_equal(embedder.sentences(np.array(texts)), embedder.sentences(texts))
