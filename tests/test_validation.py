"""An invalid task-file value or setting gives one line that names the key and the value."""

import tomllib
from pathlib import Path

import pytest
from support import get_error_message, run_training, write_file

from multitask_bert.config import Settings
from multitask_bert.errors import UserError
from multitask_bert.tasks.task_file import load_task_specs


def write_task_file(kind, *extra_lines):
    lines = ["[tasks.t]", f"kind = '{kind}'", "train = 'train.csv'", *extra_lines]
    return str(write_file("t.toml", "\n".join(lines)))


@pytest.mark.parametrize(
    ("kind", "line", "hint"),
    [
        ("classification", "weight = true", "a number above 0"),
        ("classification", "weight = '2'", "a number above 0"),
        ("classification", "weight = 0", "a number above 0"),
        ("classification", "weight = nan", "a number above 0"),
        ("classification", "weight = inf", "a number above 0"),
        ("classification", "max_length = 16.5", "an integer of at least 16"),
        ("classification", "max_length = 15", "an integer of at least 16"),
        ("classification", "max_length = '32'", "an integer of at least 16"),
        ("classification", "labels = ['a', 'b', 'a']", "different classes"),
        ("classification", "labels = [1, '1']", "different classes"),
        ("classification", "labels = ['a']", "two or more"),
        ("classification", "labels = 'sentiment'", "the column is `label`"),
        ("classification", "label = -1", "a column name"),
        ("classification", "label = true", "a column name"),
        ("classification", "text = ['a', 1]", "one or two column names"),
        ("classification", "text = []", "one or two column names"),
        ("classification", "dev = 3", "a path or a list of paths"),
        ("classification", "dev = []", "a path or a list of paths"),
        ("classification", "symmetric = 1", "boolean"),
        ("classification", "class_weights = [1, 2]", "a table of numbers above 0"),
        ("classification", "class_weights = {a = 0}", "a table of numbers above 0"),
        ("classification", "loss = 3", "choose from cross_entropy, focal"),
        ("regression", "range = [2, 1]", "[lowest, highest]"),
        ("regression", "range = [1, 1]", "[lowest, highest]"),
        ("regression", "range = [0, 1, 2]", "[lowest, highest]"),
        ("regression", "range = [0, '5']", "[lowest, highest]"),
        ("masked_lm", "phrases = 3", "path"),
        ("masked_lm", "masking = 'words'", "did you mean 'word'?"),
        ("masked_lm", "next_sentence = 'yes'", "boolean"),
    ],
)
def test_task_file_error_names_key_and_value(tiny_checkpoint, kind, line, hint):
    ((key, value),) = tomllib.loads(line).items()
    tasks = write_task_file(kind, line)
    message = get_error_message(
        run_training, tiny_checkpoint, "--option", "finetune", "--tasks", tasks
    )
    prefix = f"error: t.toml, [tasks.t]: {key} cannot be {value!r}; "
    assert message.startswith(prefix)
    assert hint in message.removeprefix(prefix)
    assert not Path("run").exists()


def test_task_file_error_truncates_long_multiline_value(tiny_checkpoint):
    tasks = write_task_file("classification", "weight = '''" + "text\n" * 1000 + "'''")
    message = get_error_message(run_training, tiny_checkpoint, "--tasks", tasks)
    assert r"weight cannot be 'text\ntext" in message
    assert len(message) < 200


def test_task_file_converts_valid_values():
    lines = "weight = 2", "range = [0, 5]", "text = 'review'", "max_length = 16"
    (spec,) = load_task_specs(write_task_file("regression", *lines))
    assert spec.train == ("train.csv",)
    assert (spec.weight, spec.range, spec.text, spec.max_length) == (2.0, (0, 5), ("review",), 16)
    (spec,) = load_task_specs(write_task_file("classification", "labels = [0, 1]"))
    assert spec.labels == ("0", "1")


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("epochs", 0, "at least 1"),
        ("epochs", 1.5, "integer"),
        ("epochs", "many", "integer"),
        ("lr", 0, "more than 0"),
        ("lr", "fast", "number"),
        ("lr", [1e-3], "number"),
        ("lr", float("inf"), "less than 10"),
        ("seed", -1, "at least 0"),
        ("seed", 2**32, "less than 4294967296"),
        ("weight_average", 1, "less than 1"),
        ("pooling", "clss", "did you mean 'cls'?"),
        ("pooling", 3, "choose from mean_cls, mean, cls"),
        ("model", 3, "string"),
        ("tensorboard", "sometimes", "boolean"),
    ],
)
def test_settings_error_names_flag_and_value(name, value, hint):
    with pytest.raises(UserError) as error_info:
        Settings(**{name: value})
    message = str(error_info.value)
    prefix = f"--{name} cannot be {value!r}; "
    assert message.startswith(prefix)
    assert hint in message.removeprefix(prefix)
    assert "\n" not in message


def test_settings_accept_values_at_inclusive_bounds():
    settings = Settings(epochs=1, seed=0, hidden_dropout_prob=0, cache_gb=0)
    assert (settings.epochs, settings.seed) == (1, 0)
    assert (settings.hidden_dropout_prob, settings.cache_gb) == (0, 0)
