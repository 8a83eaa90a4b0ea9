"""What a user edits in the script, or overrides in a subclass, is what runs."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    EXAMPLES,
    ROOT,
    SAMPLE,
    SCRIPT,
    assert_close,
    compute_relative_error,
    get_error_message,
    raise_signal_at_step,
    read_jsonl,
    read_metrics,
    read_train_history,
    write_file,
)
from torch import nn
from torch.utils.data import DataLoader

import multitask_classifier
from bert import BertLayer, BertModel, Linear
from datasets import load_multitask_data
from evaluation import model_eval_multitask
from multitask_bert import Predictor
from multitask_bert.errors import UserError
from multitask_bert.method_edits import (
    LOSS_METHODS,
    PREDICT_METHODS,
    UNEDITED_HASHES,
    find_edited_methods,
    hash_code,
)
from multitask_bert.runs.loading import load_model
from multitask_bert.tasks import KINDS
from multitask_classifier import MultitaskBERT

FLAGS = "--device cpu --precision fp32 --max_steps 4 --lr 1e-3 --max_dev_examples 20".split()  # noqa: SIM905
PAIR = "A man sings.", "The dog is in the park."
every_option = pytest.mark.parametrize("option", ["pretrain", "finetune"])


def run_main(checkpoint, *flags, main=multitask_classifier.main, directory="run", **options):
    arguments = ["--model", checkpoint, "--run_dir", directory, *FLAGS, *flags]
    main([str(argument) for argument in arguments], **options)
    return Path(directory)


def load_edited_script(method, statement):
    """Return the `main` of a copy of the script, with `statement` first in `method`'s body."""
    source = SCRIPT.read_text("utf-8")
    pattern = rf'(def {method}\(.*?""".*?"""\n)'
    edited_source = re.sub(pattern, rf"\1        {statement}\n", source, count=1, flags=re.S)
    return runpy.run_path(str(write_file("edited.py", edited_source)))["main"]


def make_subclass(method):
    """Return a subclass whose `method` is overridden, but computes the same."""

    def call_parent(self, *args):
        return getattr(MultitaskBERT, method)(self, *args)

    return type("Overridden", (MultitaskBERT,), {method: call_parent})


class AddedLayer(MultitaskBERT):
    def __init__(self, config):
        super().__init__(config)
        self.cosine_scale = nn.Linear(1, 1)
        self.norm = nn.BatchNorm1d(config.hidden_size)

    def predict_similarity(self, ids_1, mask_1, ids_2, mask_2):
        first, second = self.forward(ids_1, mask_1), self.forward(ids_2, mask_2)
        return self.cosine_scale(F.cosine_similarity(self.norm(first), second)[:, None])[:, 0]


def test_unedited_hashes_are_those_of_the_script():
    methods = {name: member for name, member in vars(MultitaskBERT).items() if callable(member)}
    assert {name: hash_code(m.__code__) for name, m in methods.items()} == UNEDITED_HASHES


def test_comments_and_formatting_are_not_edits():
    source = SCRIPT.read_text("utf-8").replace("Return one embedding", "Compute an embedding")
    source = source.replace("(features)\n", "( features )  # a comment\n")
    script = runpy.run_path(str(write_file("commented.py", source)))
    assert find_edited_methods(script["MultitaskBERT"]) == {}


@every_option
def test_unedited_model_stays_on_the_packed_path(tiny_checkpoint, monkeypatch, capsys, option):
    monkeypatch.setattr("bert.Encoder.forward", None)
    Predictor(run_main(tiny_checkpoint, "--option", option)).predict([PAIR], "sts")
    assert "edited" not in capsys.readouterr().out


@every_option
@pytest.mark.parametrize("method", ["forward", *PREDICT_METHODS.values(), *LOSS_METHODS.values()])
def test_raise_in_the_script_stops_training(tiny_checkpoint, method, option):
    main = load_edited_script(method, "raise RuntimeError('edited')")
    with pytest.raises(RuntimeError, match=r"^edited$"):
        run_main(tiny_checkpoint, "--option", option, main=main)


@pytest.mark.parametrize(("task", "method"), [("sst", "forward"), *PREDICT_METHODS.items()])
def test_raise_in_the_script_stops_predict_and_evaluate(tiny_checkpoint, task, method):
    directory = str(run_main(tiny_checkpoint, "--option", "finetune"))
    main = load_edited_script(method, "raise RuntimeError('edited')")
    texts = ["--text", "a film"] * (1 if task == "sst" else 2)
    for command in (["predict", directory, *texts], ["evaluate", directory]):
        with pytest.raises(RuntimeError, match=r"^edited$"):
            main([*command, "--task", task])


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("forward", "--option finetune"),
        ("forward", "--option finetune --pooling cls --grad_accum 3"),
        ("forward", "--option finetune --pair_encoding concat"),
        ("forward", "--option finetune --recipe baseline"),
        ("forward", "--option pretrain --recipe baseline"),
        ("predict_paraphrase", "--option finetune --lora_rank 2"),
        ("predict_similarity", "--option pretrain"),
        ("__init__", "--option pretrain --pair_encoding concat"),
        *[(method, "--option finetune") for method in LOSS_METHODS.values()],
    ],
)
def test_unedited_methods_equal_the_packed_path(tiny_checkpoint, capsys, method, flags):
    flags = *flags.split(), "--hidden_dropout_prob", 0
    packed = run_main(tiny_checkpoint, *flags, directory="packed")
    edited = run_main(tiny_checkpoint, *flags, model_class=make_subclass(method))
    log = capsys.readouterr().out
    assert f"using the edited {method}" in log
    assert ("slower padded path" in log) == (method not in LOSS_METHODS.values())
    assert_close(read_jsonl(edited / "history.jsonl"), read_jsonl(packed / "history.jsonl"), 1e-3)
    for task in PREDICT_METHODS:
        assert_close(*(read_jsonl(run / f"dev/{task}.jsonl") for run in (edited, packed)), 2e-3)


@every_option
def test_edited_forward_determines_dev_scores_and_predictions(tiny_checkpoint, capsys, option):
    main = load_edited_script("forward", "return torch.ones(len(input_ids), 32)")
    directory = run_main(tiny_checkpoint, "--option", option, main=main)
    scores = [row["prediction"]["score"] for row in read_jsonl(directory / "dev/sts.jsonl")]
    assert max(scores) - min(scores) < 1e-5
    capsys.readouterr()
    main(["predict", str(directory), "--task", "sts", "--text", PAIR[0], "--text", PAIR[1]])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(scores[0], abs=1e-5)


def test_edited_loss_is_what_is_minimized(tiny_checkpoint):
    main = load_edited_script("compute_similarity_loss", "return (scores + 7).abs().mean()")
    directory = run_main(tiny_checkpoint, "--tasks", "sts", main=main)
    losses = [row["loss"] for row in read_train_history(directory)]
    assert 12 > losses[0] > 8 and losses[-1] < losses[0] - 0.5


@every_option
def test_added_layer_is_trained_saved_and_reloaded(tiny_checkpoint, option):
    directory = run_main(tiny_checkpoint, "--option", option, model_class=AddedLayer)
    saved = load_file(directory / "model.safetensors")
    assert (saved["norm.weight"] != 1).all() and saved["norm.num_batches_tracked"] > 0
    rows = read_jsonl(directory / "dev/sts.jsonl")
    predictor = Predictor(directory, model_class=AddedLayer, precision="fp32")
    predictions = predictor.predict([row["texts"] for row in rows], "sts")
    assert_close(predictions, [row["prediction"] for row in rows])


def test_added_layer_resumes_and_continues_in_a_later_stage(tiny_checkpoint, monkeypatch):
    flags = "--option", "finetune", "--weight_average", 0.5
    expected = load_file(
        run_main(tiny_checkpoint, *flags, model_class=AddedLayer) / "model.safetensors"
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        raise_signal_at_step(patch, 2)
        run_main(tiny_checkpoint, *flags, model_class=AddedLayer, directory="stopped")
    assert "edited methods" in get_error_message(multitask_classifier.main, ["--resume", "stopped"])
    multitask_classifier.main(["--resume", "stopped"], AddedLayer)
    assert compute_relative_error(load_file("stopped/model.safetensors"), expected) == 0
    later = run_main("run", *flags, "--lr", 1e-9, model_class=AddedLayer, directory="later")
    weight = load_file(later / "model.safetensors")["norm.weight"]
    torch.testing.assert_close(weight, expected["norm.weight"])


def test_partly_frozen_encoder_is_saved_whole(tiny_checkpoint):
    class FrozenEmbeddings(MultitaskBERT):
        def __init__(self, config):
            super().__init__(config)
            self.bert.embeddings.requires_grad_(False)

    directory = run_main(tiny_checkpoint, "--option", "finetune", model_class=FrozenEmbeddings)
    predictor = Predictor(directory, model_class=FrozenEmbeddings, precision="fp32")
    rows = read_jsonl(directory / "dev/sst.jsonl")
    assert_close(predictor.predict([rows[0]["texts"]], "sst"), [rows[0]["prediction"]])


@pytest.mark.parametrize("change", ["replace", "extend", "reset"])
def test_constructors_changes_to_the_encoder_survive_reloading(tiny_checkpoint, change):
    class Changed(MultitaskBERT):
        def __init__(self, config):
            super().__init__(config)
            if change == "replace":  # as the starter code does
                self.bert = BertModel.from_pretrained(tiny_checkpoint)
            elif change == "extend":
                self.bert.extra = nn.Linear(32, 32)
            else:
                self.bert.layers[-1].output_dense.reset_parameters()

        def forward(self, *inputs):
            return getattr(self.bert, "extra", nn.Identity())(super().forward(*inputs))

    flags = "--option", "finetune", "--tasks", "sst"
    directory = run_main(tiny_checkpoint, *flags, model_class=Changed)
    rows = read_jsonl(directory / "dev/sst.jsonl")
    predictor = Predictor(directory, model_class=Changed, precision="fp32")
    assert_close(predictor.predict([r["texts"] for r in rows]), [r["prediction"] for r in rows])
    later = run_main(directory, *flags, "--lr", 1e-9, model_class=Changed, directory="later")
    assert_close(read_jsonl(later / "dev/sst.jsonl"), rows, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"), [("truncate", "removes"), ("swap", "other weights")]
)
def test_unreproducible_encoder_is_rejected(tiny_checkpoint, change, message):
    class Changed(MultitaskBERT):
        def __init__(self, config):
            super().__init__(config)
            if change == "truncate":
                self.bert.layers = self.bert.layers[:1]
            else:
                self.bert = BertModel(self.bert.config).init_weights()

    flags = "--option", "finetune"
    assert message in get_error_message(run_main, tiny_checkpoint, *flags, model_class=Changed)


def test_layer_added_to_the_architecture_is_initialized(tiny_checkpoint, monkeypatch):
    initialize = BertLayer.__init__

    def initialize_with_adapter(self, config):
        initialize(self, config)
        self.adapter = Linear(32, 32)
        nn.init.constant_(self.adapter.weight, torch.nan)

    monkeypatch.setattr(BertLayer, "__init__", initialize_with_adapter)
    weight = BertModel.from_pretrained(tiny_checkpoint).layers[0].adapter.weight
    assert 0 < weight.abs().max() <= 32**-0.5


@every_option
@pytest.mark.parametrize("method", ["join_pair", "get_token_type_ids", "get_label_variance"])
def test_overridden_helper_is_called(tiny_checkpoint, method, option):
    subclass = type("Overridden", (MultitaskBERT,), {method: lambda *_: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        run_main(tiny_checkpoint, "--option", option, model_class=subclass)


def test_edit_is_detected_from_the_imported_source():
    source = SCRIPT.read_text("utf-8")
    edited_source = source.replace("F.cross_entropy(logits, labels)", "logits.sum() * 123")
    script = runpy.run_path(str(write_file("reverted.py", edited_source)))
    write_file("reverted.py", source)
    assert list(find_edited_methods(script["MultitaskBERT"])) == ["compute_sentiment_loss"]


def test_head_without_parameters_is_evaluated_on_a_frozen_encoder(tiny_checkpoint):
    cosine = "F.cosine_similarity(self.forward(input_ids_1, attention_mask_1), self.forward(input_ids_2, attention_mask_2))"  # noqa: E501
    main = load_edited_script("predict_similarity", f"return 5 * {cosine}")
    assert read_metrics(run_main(tiny_checkpoint, main=main))["dev"]["sts"]["pearson"] is not None


def test_compare_separates_models_of_one_script(tiny_checkpoint, capsys):
    for seed, method in enumerate(["predict_similarity", "compute_sentiment_loss"]):
        subclass = make_subclass(method)
        run_main(tiny_checkpoint, "--seed", seed, model_class=subclass, directory=method)
    capsys.readouterr()
    multitask_classifier.main(["compare", "predict_similarity", "compute_sentiment_loss"])
    table = capsys.readouterr().out
    assert "×2" not in table and "predict_similarity=unedited" in table


def test_override_under_a_removed_name_is_rejected():
    with pytest.raises(TypeError, match="rename it to compute_metric_from_statistics"):
        type("Custom", (KINDS["regression"],), {"score_of": staticmethod(sum)})


def test_edited_run_does_not_open_without_its_edit(tiny_checkpoint):
    directory = run_main(
        tiny_checkpoint, "--option", "finetune", model_class=make_subclass("forward")
    )
    with pytest.raises(UserError, match="trained with an edited forward"):
        Predictor(directory)


def test_predictor_uses_the_scripts_class_and_warns_of_later_edits(
    tiny_checkpoint, monkeypatch, caplog
):
    directory = run_main(tiny_checkpoint, "--option", "finetune")
    monkeypatch.setattr(MultitaskBERT, "predict_similarity", lambda _, ids, *__: ids[:, 0] * 0 + 3)
    assert Predictor(directory).predict([PAIR], "sts") == [{"score": 3}]
    assert "predict_similarity as edited since" in caplog.text


def test_edited_and_packed_tasks_train_together(tiny_checkpoint):
    tasks = f"sts,{EXAMPLES / 'tagging.toml'}"
    directory = run_main(
        tiny_checkpoint, "--option", "finetune", "--tasks", tasks, model_class=AddedLayer
    )
    assert {"sts", "entities"} <= {row["task"] for row in read_jsonl(directory / "history.jsonl")}


def test_unsupported_uses_of_an_edit_are_rejected(tiny_checkpoint):
    main = load_edited_script("predict_sentiment", "return torch.zeros(len(input_ids), 4)")
    message = get_error_message(
        run_main, tiny_checkpoint, "--tasks", "sst", main=main, directory="shape"
    )
    assert "predict_sentiment returned shape (64, 4), but (64, 5) is expected" in message
    flags = "--option", "finetune", "--smart", 1
    assert "--smart" in get_error_message(run_main, tiny_checkpoint, *flags, model_class=AddedLayer)
    directory = str(run_main(tiny_checkpoint, "--tasks", "sts", model_class=AddedLayer))
    command = ["export", directory, "--format", "onnx", "--output", "exported"]
    assert "cannot export" in get_error_message(multitask_classifier.main, command, AddedLayer)


def test_student_page_examples_run(tiny_checkpoint):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/students.md").read_text("utf-8"), re.S
    )
    methods = "\n".join(b.partition("\n")[2] for b in blocks if b.startswith("class MultitaskBERT"))
    source = SCRIPT.read_text("utf-8").replace("\n\ndef get_args", f"\n{methods}\n\ndef get_args")
    script = runpy.run_path(str(write_file("student.py", source)))
    directory = run_main(tiny_checkpoint, "--option", "finetune", main=script["main"])
    log = (directory / "log.txt").read_text("utf-8")
    assert "edited __init__, predict_similarity" in log and "edited compute_sentiment_loss" in log


def load_sample(split):
    suffix = "test-student" if split == "test" else split
    paths = [SAMPLE / f"{stem}-{suffix}.csv" for stem in ("ids-sst", "quora", "sts")]
    return load_multitask_data(*paths, split=split)


def test_load_multitask_data_returns_three_lists_of_examples():
    sentiment, paraphrase, similarity = load_sample("train")
    assert list(map(len, (sentiment, paraphrase, similarity))) == [300, 260, 260]
    assert {example.label for example in sentiment} == {0, 1, 2, 3, 4}
    assert {example.label for example in paraphrase} == {0, 1}
    assert len(similarity[0].texts) == 2 and isinstance(similarity[0].label, float)
    assert {example.label for examples in load_sample("test") for example in examples} == {None}


@every_option
def test_course_entry_points_reproduce_the_runs_scores(tiny_checkpoint, option):
    flags = ["--model", tiny_checkpoint, "--option", option, "--pair_orders", "one", *FLAGS[:-2]]
    args = multitask_classifier.get_args(flags)
    multitask_classifier.train_multitask(args)
    metrics = read_metrics(args.run_dir)
    args.sts_test_out = "sts.csv"
    assert_close(multitask_classifier.test_multitask(args), metrics["dev"], 1e-4)
    paths = Path("sts.csv"), Path(args.run_dir, "sts-test-output.csv")
    written = [[line.split(" , ") for line in p.read_text().splitlines()[1:]] for p in paths]
    assert_close(*([(key, float(score)) for key, score in rows] for rows in written), 1e-4)

    model = load_model(args.run_dir, MultitaskBERT)
    loaders = [DataLoader(x, 16, collate_fn=model.collate_examples) for x in load_sample("dev")]
    results = model_eval_multitask(*loaders, model, "cpu")
    expected_scores = [metrics["dev"][task][name] for task, name in metrics["scored_by"].items()]
    assert_close(list(results[::3]), expected_scores, 1e-4)
    rows = read_jsonl(Path(args.run_dir, "dev/sst.jsonl"))
    assert results[1] == [int(row["prediction"]["label"]) for row in rows]
    assert results[2] == [row["id"] for row in rows]


def test_train_multitask_takes_the_courses_namespace(tiny_checkpoint):
    args = SimpleNamespace(
        model=tiny_checkpoint, fine_tune_mode="full-model", lr=1e-3, seed=1, max_steps=1
    )
    multitask_classifier.train_multitask(args)
    assert "bert.pooler.weight" in load_file(Path(args.run_dir, "model.safetensors"))
