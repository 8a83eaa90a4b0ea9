import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_error_message,
    get_loss,
    make_batch_indices,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from bert import PackedSequences
from multitask_bert.data.corpus import WORD_START
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.tasks.pretraining import masking
from multitask_bert.tasks.pretraining.masking import sample_sentence_pair
from multitask_bert.training.step import TrainStep

CORPUS = (EXAMPLES / "data" / "corpus.en.txt").as_posix()


def write_task_file(*extra_lines, corpus=CORPUS):
    lines = ["[tasks.t]", 'kind = "masked_lm"', f'train = "{corpus}"', f'dev = "{corpus}"']
    return str(write_file("t.toml", "\n".join([*lines, *extra_lines])))


def load_corpus(tiny_checkpoint, text, *extra_lines, name="c.txt"):
    tasks = write_task_file(*extra_lines, corpus=write_file(name, text))
    data = build_model_and_data(tiny_checkpoint, tasks=tasks)[1]["t"]
    return data.task.tokenizer, data.train.items.metadata["corpus"]


def test_masked_lm_and_next_sentence_losses_match_transformers(tiny_checkpoint):
    model, data = build_model_and_data(
        tiny_checkpoint, tasks=write_task_file("next_sentence = true")
    )
    task = data["t"].task
    batch = task.batch(data["t"].train.items, np.arange(8), np.arange(8))
    outputs = model.forward_task("t", batch)
    tokens = batch.tokens
    not_next = batch.extras["not_next"]
    labels = torch.full_like(tokens.ids, -100).index_put(
        (batch.output_indices[: len(batch.targets)],), batch.targets
    )
    hf_outputs = transformers.BertForPreTraining.from_pretrained(tiny_checkpoint)(
        tokens.pad(tokens.ids),
        tokens.mask,
        tokens.pad(tokens.token_type_ids),
        labels=tokens.pad(labels).masked_fill(~tokens.mask, -100),
        next_sentence_label=not_next,
    )
    total, count = task.loss(outputs._replace(next_sentence=None), batch)
    next_sentence_loss = F.cross_entropy(outputs.next_sentence, not_next)
    assert next_sentence_loss.item() == pytest.approx(
        F.cross_entropy(hf_outputs.seq_relationship_logits, not_next).item(), abs=1e-4
    )
    assert (total / count + next_sentence_loss).item() == pytest.approx(
        hf_outputs.loss.item(), abs=1e-4
    )
    assert len(outputs.token_logits) == count < len(tokens.ids) / 5


@pytest.mark.parametrize("scheme", ["token", "word", "span"])
def test_masking_selects_15_percent_in_whole_units_and_replaces_80_10_10(tiny_checkpoint, scheme):
    rng = np.random.default_rng(0)
    tokenizer = Tokenizer.load(Path(tiny_checkpoint))
    selected_count = masked_count = kept_count = 0
    for _ in range(1500):
        ids = np.full(128, 50)
        word_starts = rng.random(128) < 0.8
        maskable = ~np.isin(np.arange(128), [0, 60, 127])
        spans = masking.sample_mask_spans(maskable, word_starts, scheme, rng)
        masking.apply_masking(ids, spans, tokenizer, rng)
        selected_indices = np.concatenate([np.arange(*span) for span in spans])
        assert maskable[selected_indices].all()
        assert len(set(selected_indices)) == len(selected_indices)
        assert (np.delete(ids, selected_indices) == 50).all()
        boundaries = word_starts | ~maskable | ~np.roll(maskable, 1)
        assert scheme == "token" or boundaries[spans].all()
        selected_count += len(selected_indices)
        masked_count += (ids == tokenizer.mask_token_id).sum()
        kept_count += (ids[selected_indices] == 50).sum()
    assert selected_count / 1500 / 125 == pytest.approx(0.15, abs=0.004)
    assert [masked_count / selected_count, kept_count / selected_count] == pytest.approx(
        [0.8, 0.1], abs=0.015
    )


def test_span_lengths_are_geometric_and_at_most_ten():
    rng = np.random.default_rng(0)
    all_true = np.ones(510, bool)
    lengths = np.concatenate(
        [
            np.diff(masking.sample_mask_spans(all_true, all_true, "span", rng))[:, 0]
            for _ in range(500)
        ]
    )
    expected = 0.2 * 0.8 ** np.arange(10) / (1 - 0.8**10)
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize("scheme", ["token", "word", "span"])
def test_masked_lm_loss_is_finite_for_one_word(tiny_checkpoint, scheme):
    model, data = build_model_and_data(
        tiny_checkpoint,
        tasks=write_task_file(f"masking = '{scheme}'", corpus=write_file("c.txt", "film")),
    )
    total, count = get_loss(TrainStep(model, 1).run_step(0, [make_batch_indices(data["t"], 1)]))
    assert total.isfinite()
    assert count == 1


def test_masks_vary_in_training_and_are_fixed_in_evaluation(tiny_checkpoint):
    data = build_model_and_data(tiny_checkpoint, tasks=write_task_file())[1]["t"]
    indices = np.arange(4)
    ids = [
        data.task.batch(data.train.items, indices, seeds).tokens.ids
        for seeds in (None, None, indices, indices + 1)
    ]
    assert ids[0].equal(ids[1])
    assert not ids[2].equal(ids[3])
    assert data.task.batch(data.train.items, indices).tokens.mask.sum(1).tolist() == [128] * 4


def test_not_next_sentence_comes_from_another_document(tiny_checkpoint):
    data = build_model_and_data(tiny_checkpoint, tasks=write_task_file("next_sentence = true"))[1][
        "t"
    ]
    corpus = data.train.items.metadata["corpus"]
    rng = np.random.default_rng(0)
    labels = []
    for start, end in data.train.items.spans[:, 0].tolist() * 20:
        (first_span, second_span), not_next = sample_sentence_pair(corpus, start, end, rng)
        documents = np.searchsorted(
            corpus.ends,
            [first_span[0], first_span[1] - 1, second_span[0], second_span[1] - 1],
            "right",
        )
        assert documents[0] == documents[1]
        assert documents[2] == documents[3]
        assert documents[0] != documents[2] if not_next else first_span[1] == second_span[0]
        labels.append(not_next)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.06)


def test_bert_base_fills_masks_and_predicts_next_sentence(public_data_directory, capsys):
    def predict_texts(*texts):
        run_cli(
            "predict",
            "bert-base-uncased",
            *(argument for text in texts for argument in ("--text", text)),
        )
        return json.loads(capsys.readouterr().out)

    assert predict_texts("Paris is the [MASK] of France.")["fillers"][0][0]["token"] == "capital"
    assert predict_texts("He went to the shop.", "He bought some milk.")["next_sentence"] > 0.9


def test_span_boundary_head_and_tied_embeddings_receive_gradients(tiny_checkpoint):
    model, data = build_model_and_data(tiny_checkpoint, tasks=write_task_file("masking = 'span'"))
    gradients = compute_gradients(TrainStep(model, 1), make_batch_indices(data["t"], 2))
    assert gradients["heads.task_t.boundary.0.dense.weight"].any()
    assert gradients["bert.embeddings.word_embeddings.weight"].any(1).all()


def test_word_masking_treats_chinese_words_and_phrases_as_units(tiny_checkpoint):
    write_file("phrases.txt", "Very Good\n")
    tokenizer, corpus = load_corpus(
        tiny_checkpoint,
        "a very good film 我们的服务",
        "masking = 'word'",
        "phrases = 'phrases.txt'",
    )
    starts = [
        tokenizer.backend.id_to_token(token_id)
        for token_id in corpus.tokens["id"][corpus.tokens["boundary_flags"] & WORD_START > 0]
    ]
    assert starts == ["a", "very", "film", "我", "的", "服", "[SEP]"]


def test_corpus_splits_documents_at_blank_lines_or_wikitext_titles(tiny_checkpoint):
    def count_documents(text, name="c.txt"):
        _, corpus = load_corpus(tiny_checkpoint, text, name=name)
        return len(corpus.ends)

    assert count_documents("a\nb\n\n\nc\n") == 2
    wikitext = " \n = A = \n \n a \n \n = = Part = = \n \n b \n = c = \n \n = B = \n \n d \n"
    assert count_documents(wikitext) == 2
    assert count_documents((SAMPLE / "sts-dev.csv").read_text("utf-8"), name="c.csv") == 70


def test_masked_lm_rejects_frozen_encoder_with_hint(tiny_checkpoint):
    assert "use --option finetune" in get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file()
    )


def test_elmo_directions_do_not_see_predicted_token(tiny_checkpoint):
    model, data = build_model_and_data(
        tiny_checkpoint, tasks=str(EXAMPLES / "elmo.toml"), scratch="elmo-2x64"
    )
    batch = data["text"].task.batch(
        data["text"].train.items, np.array([0, len(data["text"].train.items) - 1])
    )
    before = model.eval().forward_task("text", batch)
    ids = batch.tokens.ids.clone()
    ids[5] += 1  # the fifth predicted token
    batch.tokens = PackedSequences(**vars(batch.tokens) | {"ids": ids})
    is_changed = (model.forward_task("text", batch) != before).any(2)
    assert not is_changed[:5, 0].any()
    assert not is_changed[4:, 1].any()
    assert is_changed[5, 0]
    assert is_changed[3, 1]


@pytest.mark.parametrize(("file", "scratch"), [("masked_lm", "bert-1x64"), ("elmo", "elmo-2x64")])
def test_pretrained_run_supports_other_tasks_and_embed(tiny_checkpoint, file, scratch):
    pretrained_run = run_training(
        tiny_checkpoint,
        "--tasks",
        EXAMPLES / f"{file}.toml",
        "--option",
        "finetune",
        "--scratch",
        scratch,
    )
    frozen_run = run_training(
        pretrained_run, "--tasks", f"sst,sts,{EXAMPLES / 'tagging.toml'}", directory="frozen"
    )
    assert len(read_metrics(frozen_run)["dev"]) == 4
    run_cli("embed", pretrained_run, "--text", "a film", "--output", "v.npy")
    assert np.load("v.npy").shape == (1, 64)
    state_dicts = [
        build_model_and_data(str(path), tasks="sst")[0].bert.state_dict()
        for path in (pretrained_run, frozen_run)
    ]
    assert compute_relative_error(*state_dicts) == 0


def test_evaluate_uses_same_masks_for_checkpoint_and_run(tiny_checkpoint):
    tasks = write_task_file("masking = 'word'")
    run_cli(
        "evaluate",
        tiny_checkpoint,
        "--tasks",
        tasks,
        "--precision",
        "fp32",
        "--output",
        "before.json",
    )
    run_metrics = read_metrics(
        run_training(tiny_checkpoint, "--tasks", tasks, "--option", "finetune", "--lr", 1e-12)
    )
    assert_close(json.loads(Path("before.json").read_text())["dev"]["t"], run_metrics["dev"]["t"])
