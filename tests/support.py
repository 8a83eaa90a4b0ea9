"""Shared test helpers."""

import json
import re
import signal
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.course import resolve_data_paths
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.model import ModelConfig, MultitaskModel
from multitask_bert.runs.loading import load_initial_model
from multitask_bert.tasks.splits import load_run_data
from multitask_bert.tasks.task_file import load_task_specs
from multitask_bert.training.sampler import TaskBatchIndices, resolve_data_defaults
from multitask_bert.training.step import TrainStep
from multitask_classifier import main

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "data" / "sample"
EXAMPLES = ROOT / "examples"
SCRIPT = ROOT / "multitask_classifier.py"
# For each kind: --tasks, and the name of a task of that kind.
KIND_TASKS = {
    "classification": ("sst", "sst"),
    "binary": ("para", "para"),
    "regression": ("sts", "sts"),
    "multi_label": (str(EXAMPLES / "multi_label.toml"), "topics"),
    "tagging": (str(EXAMPLES / "tagging.toml"), "entities"),
    "question_answering": (str(EXAMPLES / "question_answering.toml"), "qa"),
    "masked_lm": (str(EXAMPLES / "masked_lm.toml"), "text"),
}

# For each variant of a model: the name of its task, and its settings.
FINETUNE_CASES = {kind: (name, {"tasks": tasks}) for kind, (tasks, name) in KIND_TASKS.items()}
FINETUNE_CASES |= {
    "language_model": ("text", {"tasks": str(EXAMPLES / "elmo.toml"), "scratch": "elmo-2x64"}),
    "embedding": ("cosine", {"tasks": str(EXAMPLES / "embedding.toml")}),
    "two towers": ("sts", {"tasks": "sts", "pair_encoding": "concat"}),
    "standard head": ("sst", {"tasks": "sst", "pooling": "cls"}),
    "baseline": ("para", {"tasks": "para", "recipe": "baseline"}),
}
FROZEN_CASES = {
    f"frozen {kind}": (name, settings | {"option": "pretrain"})
    for kind, (name, settings) in FINETUNE_CASES.items()
    if name not in ("text", "cosine") and "pooling" not in settings
}
ALL_CASES = FINETUNE_CASES | FROZEN_CASES
# Every kind that a BERT encoder can train, in one run.
MIXED_TASKS = ",".join(tasks for tasks, _ in KIND_TASKS.values())


@cache
def build_vocabulary():
    paths = sorted([*SAMPLE.glob("*.csv"), *(EXAMPLES / "data").iterdir()])
    text = " ".join(path.read_text(encoding="utf-8") for path in paths).lower()
    words = [word for word, _ in Counter(re.findall(r"[a-z]{2,}", text)).most_common(2500)]
    characters = sorted({character for character in text if not character.isspace()} | set("[]"))
    subwords = [
        f"##{character}" for character in characters if character.isascii() and character.isalnum()
    ]
    return ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *subwords, *words]


def make_checkpoint(directory, architecture="BertForPreTraining", dropout=0.0, **overrides):
    """Save a small, randomly initialized transformers model and its vocabulary to `directory`."""
    import transformers

    model_class = getattr(transformers, architecture)
    config_values = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if architecture.startswith("Distil"):
        config_values |= {"hidden_dim": 64, "dropout": dropout, "attention_dropout": dropout}
    elif architecture.startswith("Modern"):
        config_values |= {"intermediate_size": 48, "local_attention": 8, "num_hidden_layers": 3}
        config_values |= {"mlp_dropout": dropout, "max_position_embeddings": 512, "pad_token_id": 0}
        config_values |= dict.fromkeys(f"{name}_token_id" for name in ("bos", "eos", "cls", "sep"))
    else:
        config_values |= {"intermediate_size": 64, "hidden_dropout_prob": dropout}
        config_values |= {"attention_probs_dropout_prob": dropout}
    config_values |= {"vocab_size": len(build_vocabulary()), "initializer_range": 0.1}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config_values | overrides))
    with torch.no_grad():  # zero biases and unit norm weights would hide swapped tensors
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(directory)
    Path(directory, "vocab.txt").write_text("\n".join(build_vocabulary()) + "\n", encoding="utf-8")
    if not architecture.startswith(("Bert", "Distil", "Roberta")):
        names = ["input_ids", "attention_mask"]
        if getattr(model.config, "type_vocab_size", 0) > 1:
            names.append("token_type_ids")
        tokenizer_config = {"tokenizer_class": "BertTokenizer", "model_input_names": names}
        for name in ("cls", "sep", "pad", "unk", "mask"):
            tokenizer_config[f"{name}_token"] = f"[{name.upper()}]"
        Path(directory, "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        wordpiece = tokenizers.BertWordPieceTokenizer(str(Path(directory, "vocab.txt")))
        wordpiece.save(str(Path(directory, "tokenizer.json")))
    return Path(directory)


def make_roberta_checkpoint(directory, architecture="RobertaModel", **overrides):
    """Save a small RoBERTa with a byte-level vocabulary in vocab.json and merges.txt."""
    make_checkpoint(directory, architecture, **overrides)
    Path(directory, "vocab.txt").unlink()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [" ".join(build_vocabulary()[5:])],
        vocab_size=600,
        show_progress=False,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
    )
    tokenizer.save_model(str(directory))
    return Path(directory)


def make_padded_inputs(lengths, pad_token_id=0):
    torch.manual_seed(0)
    lengths = torch.tensor(lengths)[:, None]
    columns = torch.arange(int(lengths.max()))
    mask = (columns < lengths).long()
    ids = torch.randint(5, 200, mask.shape).masked_fill(mask == 0, pad_token_id)
    return ids, mask, (columns >= lengths // 2) * mask


def build_model_and_data(model, runtime=None, **overrides):
    """Return a model (by default fp32, CPU, no head dropout) and its TaskData by task name."""
    defaults = {"option": "finetune", "device": "cpu", "precision": "fp32"}
    defaults["hidden_dropout_prob"] = 0.0
    settings = Settings(model=model, **defaults | overrides)
    source = load_initial_model(settings)
    settings = resolve_encoder_defaults(settings, source.encoder.config)
    specs = resolve_data_paths(load_task_specs(settings.tasks), settings)
    data = load_run_data([source.make_task(spec, settings) for spec in specs])
    tasks = [task_data.task for task_data in data]
    settings = resolve_data_defaults(settings, data)
    torch.manual_seed(0)
    multitask_model = MultitaskModel(ModelConfig(settings, source.encoder, tasks))
    for task in tasks:
        source.load_head(multitask_model, task)
    multitask_model.set_runtime(runtime or Runtime.from_settings(settings))
    return multitask_model, {task_data.task.name: task_data for task_data in data}


def make_batch_indices(data, size, start=0):
    indices = np.arange(start, start + size) % len(data.train.items)
    return TaskBatchIndices(data, indices, indices + 100)


def compute_gradients(train_step, *batches, step=0):
    """Return the gradient of the batch's mean loss, by parameter name."""
    train_step.compute_gradients(step, list(batches))
    return get_gradients(train_step)


def get_gradients(train_step):
    state = train_step.state
    gradients = state.flat.view_by_name(state.flat.gradients / state.loss_scale)
    return {name: value.to("cpu", copy=True) for name, value in gradients.items()}


def get_loss(result):
    """Return the sum and the count of a step's first loss."""
    return result.totals[0].values[0]


def compute_relative_error(actual, expected):
    """Return the relative L2 error of two dicts of tensors, which must have the same keys."""
    assert actual.keys() == expected.keys()
    actual_values = torch.cat([actual[name].detach().flatten().float() for name in actual])
    expected_values = torch.cat([expected[name].detach().flatten().float() for name in actual])
    return float((actual_values - expected_values).norm() / expected_values.norm())


def select_by_prefix(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def run_training(model, *arguments, directory="run"):
    """Train for one epoch in fp32 on the CPU, unless `arguments` override those flags."""
    default_flags = "--epochs", 1, "--device", "cpu", "--precision", "fp32"
    run_cli("--model", model, "--run_dir", directory, *default_flags, *arguments)
    return Path(directory)


def raise_signal_at_step(monkeypatch, step, signal_number=signal.SIGINT):
    run_step = TrainStep.run_step

    def run_step_with_signal(self, step_index, batches):
        if step_index + 1 == step:
            signal.raise_signal(signal_number)
        return run_step(self, step_index, batches)

    monkeypatch.setattr(TrainStep, "run_step", run_step_with_signal)


def run_until_signal(monkeypatch, step, model, *flags, signal_number=signal.SIGINT):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        raise_signal_at_step(patch, step, signal_number)
        run_training(model, *flags, directory="stopped")
    assert exit_info.value.code == 130
    return Path("stopped")


def get_error_message(function, *arguments, **options):
    """Call `function` and return the one-line error message of its SystemExit."""
    with pytest.raises(SystemExit) as exit_info:
        function(*arguments, **options)
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert "\n" not in message
    return message


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text(encoding="utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_train_history(directory):
    """Return the history's records of training steps, without those of evaluations."""
    return [row for row in read_jsonl(Path(directory, "history.jsonl")) if "lr" in row]


def write_file(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def assert_close(actual, expected, tolerance=1e-5):
    """Compare nested predictions: numbers within the tolerance, all else exactly."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        assert_close(list(actual.values()), [expected[key] for key in actual], tolerance)
    elif isinstance(actual, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item, tolerance)
    else:
        assert actual == (
            pytest.approx(expected, abs=tolerance) if isinstance(actual, float) else expected
        )


def write_task_variants():
    """Write a task file with weights, span masking and next_sentence, and return its path."""
    text = f"""
        [tasks.weighted]
        kind = "classification"
        train = '{SAMPLE / "ids-sst-train.csv"}'
        weight = 2.5
        class_weights = {{1 = 3, 4 = 0.5}}
        [tasks.spans]
        kind = "masked_lm"
        train = '{EXAMPLES / "data" / "corpus.en.txt"}'
        dev = '{EXAMPLES / "data" / "corpus.en.txt"}'
        masking = "span"
        next_sentence = true
        max_length = 32
    """
    return str(write_file("variants.toml", text))
