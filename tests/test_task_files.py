import json
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import (
    EXAMPLES,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_error_message,
    make_batch_indices,
    read_jsonl,
    read_metrics,
    read_train_history,
    run_cli,
    run_training,
    write_file,
)

from multitask_bert import Predictor
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.spec import BUILT_IN
from multitask_bert.training.step import TrainStep

ROWS = [
    f"the film is {word} {index},{label}\n"
    for index in range(10)
    for word, label in (("good", "Pos"), ("bad", "neg"))
]


def write_task_file(*extra_lines, kind="classification", rows=ROWS):
    write_file("mine/train.csv", "text,label\n" + "".join(rows))
    lines = ["[tasks.t]", f'kind = "{kind}"', 'train = "train.csv"', *extra_lines]
    return str(write_file("mine/t.toml", "\n".join(lines)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lable = 'x'", "unknown key 'lable'; did you mean 'label'?"),
        ("weight = -1", "weight cannot be -1; it must be a number above 0"),
        ("text = ['a', 'b', 'c']", "text cannot be ['a', 'b', 'c']; it must be one or two"),
        ("max_length = 9999", "at most 512"),
        ("pooling = 'max'", "pooling cannot be 'max'"),
        ("masking = 'word'", "unknown key 'masking'"),
        ("label = 'sentiment'", "a column 'sentiment'"),
        ("labels = ['pos', 'other']", "line 3: label 'neg' is unknown"),
        ("class_weights = {negg = 2}", "did you mean 'neg'?"),
        ("dev = 'unseen.csv'", "unseen.csv, line 2: label 'meh' is unknown"),
        ("range = [0, 1]", "unknown key 'range'"),
        ("labels = ['a', 'A']", "labels cannot be ['a', 'A']"),
        ("labels = ['', 'a']", "labels cannot be ['', 'a']"),
        ("oops", "not valid TOML"),
    ],
)
def test_invalid_task_file_exits_with_error(tiny_checkpoint, line, message):
    write_file("mine/unseen.csv", "text,label\nfine,meh\n")
    assert message in get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file(line)
    )


def test_unknown_kind_gets_suggestion(tiny_checkpoint):
    assert "did you mean 'tagging'" in get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file(kind="taging")
    )


def test_labels_are_independent_of_row_order_and_case(tiny_checkpoint):
    for rows in (ROWS, ROWS[::-1], [*ROWS, "the film,POS\n"]):
        _, data = build_model_and_data(tiny_checkpoint, tasks=write_task_file(rows=rows))
        assert data["t"].task.spec.labels == ("neg", "Pos")


def test_labels_are_independent_of_unicode_composition(tiny_checkpoint):
    rows = [*ROWS, "a film,caf\u00e9\n", "one film,caf\u00e9\n", "the film,cafe\u0301\n"]
    _, data = build_model_and_data(tiny_checkpoint, tasks=write_task_file(rows=rows))
    assert data["t"].task.spec.labels == ("caf\u00e9", "neg", "Pos")


def test_dev_split_is_held_out_by_passage_and_logged(tiny_checkpoint, capsys):
    tasks = str(EXAMPLES / "question_answering.toml")
    data = build_model_and_data(tiny_checkpoint, tasks=tasks)[1]["qa"]
    assert not {example.texts[1] for example in data.train.examples} & {
        example.texts[1] for example in data.dev.examples
    }
    reseeded_data = build_model_and_data(tiny_checkpoint, tasks=tasks, seed=5)[1]["qa"]
    assert data.dev.fingerprint == reseeded_data.dev.fingerprint
    run_training(tiny_checkpoint, "--tasks", tasks)
    assert "held out" in capsys.readouterr().out


def test_labeled_test_file_is_scored_alongside_built_in_tasks(tiny_checkpoint):
    task_file = write_task_file("test = 'train.csv'", rows=[*ROWS, "film,-\n"])
    metrics = read_metrics(run_training(tiny_checkpoint, "--tasks", f"sts,{task_file}"))
    assert metrics["test"]["t"]["examples"] == 20
    assert metrics["dev"].keys() == {"sts", "t"}


def compute_task_gradients(checkpoint, *extra_lines, rows=ROWS, size=6, start=0):
    """Return the gradient for `rows[start : start + size]`. With `dev`, no row is held out."""
    tasks = write_task_file("dev = 'train.csv'", *extra_lines, rows=rows)
    model, data = build_model_and_data(checkpoint, tasks=tasks)
    return compute_gradients(TrainStep(model, 1), make_batch_indices(data["t"], size, start))


def test_task_weight_scales_gradient(tiny_checkpoint):
    expected = {
        name: 2 * gradient for name, gradient in compute_task_gradients(tiny_checkpoint).items()
    }
    assert (
        compute_relative_error(compute_task_gradients(tiny_checkpoint, "weight = 2"), expected)
        < 1e-5
    )


def test_class_weights_give_weighted_mean_of_example_gradients(tiny_checkpoint):
    example_weights = [1, 3, 1]  # the labels are Pos, neg, Pos
    expected = {}
    for index, weight in enumerate(example_weights):
        for name, gradient in compute_task_gradients(tiny_checkpoint, size=1, start=index).items():
            expected[name] = expected.get(name, 0) + gradient * weight / sum(example_weights)
    actual = compute_task_gradients(tiny_checkpoint, "class_weights = {neg = 3}", size=3)
    assert compute_relative_error(actual, expected) < 1e-5


def test_max_length_gives_gradient_of_truncated_text(tiny_checkpoint):
    def make_rows(word_count):
        words = ["the", "film", "is", "very"] * 6  # one token each
        return [
            f"{' '.join([first_word, *words][:word_count])},{label}\n"
            for first_word, label in [("good", "Pos"), ("bad", "neg")]
        ]

    actual = compute_task_gradients(tiny_checkpoint, "max_length = 16", rows=make_rows(25), size=2)
    expected = compute_task_gradients(
        tiny_checkpoint, rows=make_rows(14), size=2
    )  # plus [CLS] and [SEP]
    assert compute_relative_error(actual, expected) < 1e-5
    untruncated = compute_task_gradients(tiny_checkpoint, rows=make_rows(25), size=2)
    assert compute_relative_error(actual, untruncated) > 0.05


def test_regression_learns_scores_of_any_scale(tiny_checkpoint):
    rows = [row.replace("Pos", "250000").replace("neg", "100000") for row in ROWS]
    directory = run_training(
        tiny_checkpoint,
        "--tasks",
        write_task_file("dev = 'train.csv'", kind="regression", rows=rows),
        "--epochs",
        60,
        "--lr",
        2e-3,
    )
    assert all(
        abs(row["prediction"]["score"] - row["gold"]) < 40000
        for row in read_jsonl(directory / "dev/t.jsonl")
    )


def test_run_initializes_encoder_and_head_from_earlier_run(tiny_checkpoint):
    flags = "--option", "finetune", "--tasks", "sst,sts", "--max_steps", 4, "--lr", 1e-2
    earlier_run = run_training(tiny_checkpoint, *flags)
    flags = "--option", "finetune", "--tasks", "sts", "--max_steps", 1, "--lr", 1e-9
    later_run = run_training(earlier_run, *flags, directory="later")
    before = load_file(earlier_run / "model.safetensors")
    after = load_file(later_run / "model.safetensors")
    assert compute_relative_error(after, {name: before[name] for name in after}) < 1e-6


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_custom_head_and_loss_are_trained(tiny_checkpoint, monkeypatch, capsys, option):
    monkeypatch.setitem(KINDS, "ordinal", None)
    monkeypatch.setitem(BUILT_IN, "sst", BUILT_IN["sst"])
    runpy.run_path(str(EXAMPLES / "own_head.py"))
    directory = run_training(tiny_checkpoint, "--tasks", "sst", "--option", option, "--lr", 1e-2)
    class_positions = load_file(directory / "model.safetensors")["heads.task_sst.places"]
    assert class_positions.tolist() != [-2, -1, 0, 1, 2]
    final_loss = read_train_history(directory)[-1]["loss"]
    assert final_loss < 1.2  # cross-entropy would be near 1.6
    dev_row = read_jsonl(directory / "dev/sst.jsonl")[0]
    capsys.readouterr()
    run_cli(
        "predict", directory, "--text", *dev_row["texts"], "--device", "cpu", "--precision", "fp32"
    )
    prediction = json.loads(capsys.readouterr().out)
    probabilities = prediction["probabilities"]
    assert list(probabilities) == ["0", "1", "2", "3", "4"]
    assert prediction["label"] == max(probabilities, key=probabilities.get)
    assert_close(probabilities, dev_row["prediction"]["probabilities"], 1e-4)


@pytest.mark.parametrize(
    ("keys", "example_count"),
    [
        ('kind = "classification"\ntrain = "{}/nli/snli_1.0_dev.jsonl"', 9842),
        ('kind = "classification"\ntrain = "{}/nli/SICK_trial.txt"', 500),
        ('kind = "regression"\ntrain = "{}/nli/SICK_trial.txt"', 500),
        ('kind = "binary"\ntrain = "{}/course/ids-cfimdb-dev.csv"', 245),
        ('kind = "regression"\ntrain = "{}/layouts/glue_stsb.head.tsv"', 39),
        ('kind = "tagging"\ntrain = "{}/tagging/emerging.dev.conll"', 1009),
        ('kind = "tagging"\ntrain = "{}/tagging/wnut17train.conll"', 3394),
        ('kind = "tagging"\ntrain = "{}/tagging/en_ewt-ud-dev.conllu"', 2001),
    ],
)
def test_task_file_loads_unmodified_public_files(
    public_data_directory, tiny_checkpoint, keys, example_count
):
    task_file = write_file(
        "t.toml", "[tasks.t]\n" + keys.format(Path(public_data_directory).as_posix())
    )
    data = build_model_and_data(tiny_checkpoint, tasks=str(task_file), exclude_overlap=False)[1][
        "t"
    ]
    assert len(data.train.examples) + len(data.dev.examples) == example_count
    if "ewt" in keys:
        examples = [*data.train.examples, *data.dev.examples]
        assert sum(len(example.texts) for example in examples) == 25147


def test_task_weight_is_preserved_by_gradient_clipping(tiny_checkpoint):
    def compute_first_moment_norm(weight):
        model, data = build_model_and_data(
            tiny_checkpoint, tasks=write_task_file(f"weight = {weight}")
        )
        train_step = TrainStep(model, 1)
        train_step.run_step(0, [make_batch_indices(data["t"], 1)])
        return train_step.state.state_dict()["m/bert.layers.0.qkv.weight"].norm()

    assert compute_first_moment_norm(50) / compute_first_moment_norm(5) == pytest.approx(
        10, rel=1e-3
    )


def test_multi_label_accepts_empty_cells_and_indicator_lists(tiny_checkpoint):
    rows = ['a,"[0, 1, 1]"\n', "the,\n", "film,x|Z\n"]
    tasks = write_task_file(
        "labels = ['x', 'y', 'z']", "dev = 'train.csv'", kind="multi_label", rows=rows
    )
    data = build_model_and_data(tiny_checkpoint, tasks=tasks)[1]["t"]
    assert [example.label for example in data.dev.examples] == [("y", "z"), (), ("x", "z")]
    assert "name its 3 classes" in get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file(kind="multi_label", rows=rows)
    )


def test_task_file_detects_header_read_as_row_and_swapped_columns(tiny_checkpoint):
    assert "looks like a header" in get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file("text = 0", "label = 1")
    )
    assert "nearly every label" in get_error_message(
        run_training,
        tiny_checkpoint,
        "--tasks",
        write_task_file("text = 'label'", "label = 'text'"),
    )


def test_pair_encoding_and_pooling_are_per_task(tiny_checkpoint):
    tasks = write_file("t.toml", "[tasks.sts]\npair_encoding = 'concat'\npooling = 'cls'")
    flags = "--option", "finetune", "--pooling", "mean", "--max_steps", 2
    run = run_training(tiny_checkpoint, "--tasks", f"para,{tasks}", *flags)
    predictor = Predictor(run, precision="fp32")
    choices = {name: (task.two_towers, task.pooling) for name, task in predictor.tasks.items()}
    assert choices == {"para": (False, "mean"), "sts": (True, "cls")}
    expected = read_metrics(run)["dev"]["sts"]["pearson"]
    assert_close(predictor.evaluate(task="sts")["pearson"], expected)
    message = get_error_message(
        run_training, tiny_checkpoint, "--tasks", write_task_file("pooling = 'mean'"),
        "--recipe", "baseline", directory="baseline",
    )  # fmt: skip
    assert "--recipe baseline cannot have" in message


def test_max_length_flag_applies_to_tasks_without_their_own(tiny_checkpoint):
    tasks = f"sst,{write_task_file('max_length = 20')}"
    model, _ = build_model_and_data(tiny_checkpoint, tasks=tasks, max_length=16)
    assert [task.max_length for task in model.tasks.values()] == [16, 20]
