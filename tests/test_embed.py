"""Sentence vectors against sentence-transformers: checkpoints, runs, columns and the export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import SAMPLE, get_error_message, run_cli, run_training, write_file

from multitask_bert import Embedder
from multitask_bert.errors import UserError
from multitask_bert.tasks.sentence_pooling import POOLING_MODES

TEXTS = ["A fine film.", "", "the film is very good " * 120, "Is it Zoë? 北京", "A fine film."]


def save_sentence_model(checkpoint, pooling="cls", extra_modules=(), **options):
    transformer = modules.Transformer(checkpoint, max_seq_length=16)
    layers = [transformer, modules.Pooling(32, pooling), *extra_modules]
    SentenceTransformer(modules=layers, device="cpu", **options).save(
        "model", create_model_card=False
    )
    return "model"


def embed_texts(model, texts=TEXTS, **options):
    return Embedder(model, "cpu", "fp32", **options).sentences(texts)


def assert_same_vectors(model, reference_model):
    expected = SentenceTransformer(str(reference_model), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed_texts(model), expected, atol=2e-5)


def export_model(model):
    run_cli("export", model, "--format", "sentence-transformers", "--output", "exported")
    return "exported"


@pytest.mark.parametrize("pooling", [*POOLING_MODES, ("mean", "cls")], ids=str)
def test_pooling_and_length_limit_match_sentence_transformers(tiny_checkpoint, pooling):
    model = save_sentence_model(tiny_checkpoint, pooling)
    assert_same_vectors(model, model)


@pytest.mark.parametrize("pooling", ["lasttoken", ("cls", "max"), ("max", "cls")], ids=str)
def test_export_gives_our_vectors_in_both_libraries(tiny_checkpoint, pooling):
    model = save_sentence_model(tiny_checkpoint, pooling, [modules.Normalize()])
    assert_same_vectors(model, export_model(model))
    assert_same_vectors("exported", model)


def test_plain_checkpoint_exports_with_mean_pooling(tiny_checkpoint):
    assert_same_vectors(tiny_checkpoint, export_model(tiny_checkpoint))
    assert_same_vectors("exported", tiny_checkpoint)


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_run_keeps_the_modules_of_its_model(tiny_checkpoint, option):
    model = save_sentence_model(tiny_checkpoint, "cls", [modules.Normalize()])
    run = run_training(model, "--tasks", "sst", "--option", option, "--max_train_examples", 16)
    vector_config = Embedder(run).vector_config
    assert vector_config == Embedder(model).vector_config
    assert (vector_config.pooling, vector_config.normalize) == ("cls", True)
    assert_same_vectors(run, export_model(run))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"extra_modules": [modules.Dense(32, 8)]}, "the modules Transformer, Pooling, Dense"),
        ({"prompts": {"query": "q: "}, "default_prompt_name": "query"}, "default prompt 'q: '"),
        ({"truncate_dim": 8}, "truncate_dim=8"),
    ],
)
def test_unsupported_step_is_refused_unless_pooling_is_set(tiny_checkpoint, options, expected):
    model = save_sentence_model(tiny_checkpoint, **options)
    assert expected in get_error_message(run_cli, "embed", model, "--text", "a film")
    assert expected in get_error_message(export_model, model)
    np.testing.assert_array_equal(embed_texts(model, pooling="mean"), embed_texts(tiny_checkpoint))
    assert Embedder(model).tokens(["a film"])[0].shape == (2, 32)


def test_unreadable_modules_block_embed_but_not_training(tiny_checkpoint):
    model = save_sentence_model(tiny_checkpoint)
    shutil.rmtree("model/1_Pooling")
    run = run_training(model, "--tasks", "sst", "--max_train_examples", 16)
    with pytest.raises(UserError, match="unreadable sentence-transformers files"):
        embed_texts(run)


@pytest.mark.parametrize("is_uncased", [True, False])
def test_do_lower_case_requires_an_uncased_tokenizer(tiny_checkpoint, is_uncased):
    model = save_sentence_model(tiny_checkpoint)
    write_file("model/sentence_bert_config.json", '{"do_lower_case": true}')
    path = Path("model/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"do_lower_case": is_uncased}))
    if is_uncased:
        assert_same_vectors(model, model)
    else:
        with pytest.raises(UserError, match="do_lower_case"):
            embed_texts(model)


def test_embed_reads_the_named_column_and_defaults_to_the_runs(tiny_checkpoint):
    rows = [f"film {index},a {word} film,{word}" for index, word in enumerate(["good", "bad"] * 8)]
    write_file("tickets.csv", "\n".join(["text,body,queue", *rows]))
    task = 'kind = "classification"\ntrain = "tickets.csv"\ndev = "tickets.csv"\ntext = "body"'
    write_file("tasks.toml", f'[tasks.queue]\n{task}\nlabel = "queue"')
    run = run_training(tiny_checkpoint, "--tasks", "tasks.toml")
    table = pd.read_csv("tickets.csv")
    for model, flags, column in [
        (run, [], "body"),
        (run, ["--text_column", "queue"], "queue"),
        (tiny_checkpoint, [], "text"),
    ]:
        flags += ["--output", "v.npy", "--precision", "fp32", "--device", "cpu"]
        run_cli("embed", model, "--input", "tickets.csv", *flags)
        np.testing.assert_array_equal(np.load("v.npy"), embed_texts(model, table[column]))
    run_cli("embed", run, "--input", SAMPLE / "ids-sst-dev.csv", "--output", "v.npy")
    flags = "--input", "tickets.csv", "--output", "v.npy", "--text_column", "title"
    assert "no column 'title'" in get_error_message(run_cli, "embed", run, *flags)


@pytest.mark.parametrize("texts", ["a film", ["a film", None], pd.DataFrame({"text": ["a"]}), 3])
def test_embedder_rejects_anything_but_strings(tiny_checkpoint, texts):
    with pytest.raises(UserError, match="string"):
        embed_texts(tiny_checkpoint, texts)


@pytest.mark.usefixtures("public_data_directory")
@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2", "all-mpnet-base-v2"]
)
def test_published_model_matches_sentence_transformers(name):
    model = f"sentence-transformers/{name}"
    assert_same_vectors(model, model)
    assert_same_vectors(model, export_model(model))
