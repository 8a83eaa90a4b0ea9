"""An ONNX export as a model for `Predictor`: the run's own tasks, with onnxruntime for the logits."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.data.batching import AnyBatch, Batch, ChunkedBatch, to_padded_inputs
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.data.windows import forward_windows
from multitask_bert.errors import UserError
from multitask_bert.files import format_json_line, write_json, write_text
from multitask_bert.model import MultitaskModel
from multitask_bert.runs.manifest import serialize_spec
from multitask_bert.runs.migration import FORMAT
from multitask_bert.tasks import make_task
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.holdout import hash_texts
from multitask_bert.tasks.pretraining.heads import Logits
from multitask_bert.tasks.spec import TaskSpec

MODEL_FILE = "model.onnx"
INPUT_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
PREDICTOR_DIRECTORY = "predictor"  # the files that only this module reads
CONFIG_FILE = "settings.json"
# A serialized model that declares more outputs of MODEL_FILE: features and next-sentence logits.
EXTRA_OUTPUTS_FILE = "extra_outputs.pb"


class WindowFeatures(NamedTuple):
    """One chunk's computed values, for `forward_windows`."""

    values: Any
    window_weights: Tensor | None


def list_chunks(batch: AnyBatch) -> list[Any]:
    return list(batch.chunks) if isinstance(batch, ChunkedBatch) else [batch]


def get_head_path(export_directory: Path, task_name: str) -> Path:
    """Return the graph from the task's `features` to its `logits`, for texts of several windows."""
    return export_directory / PREDICTOR_DIRECTORY / f"{task_name}.onnx"


def get_features_name(task_name: str) -> str:
    return f"{task_name}.features"


def is_onnx_export(name: str | Path) -> bool:
    """A Hugging Face checkpoint may have a model.onnx too."""
    return Path(name, MODEL_FILE).is_file() and not Path(name, "config.json").exists()


def open_session(path: Path, patch_path: Path | None = None) -> Any:
    """Protocol Buffers merges concatenated messages, so `patch_path` extends the model."""
    try:
        import onnxruntime
    except ImportError:
        raise UserError(f"{path} requires onnxruntime; run `pip install onnxruntime`") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    try:
        model = path.read_bytes() + patch_path.read_bytes() if patch_path else path
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no common base class
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"onnxruntime cannot load {path} ({reason}); export it again") from None


def write_predictor_files(
    model: MultitaskModel, output_names: dict[str, list[str]], export_directory: Path
) -> None:
    """Write what `OnnxModel` needs. `output_names` has the graph's outputs by exported task."""
    directory = export_directory / PREDICTOR_DIRECTORY
    tasks = list(model.tasks.values())
    config = {
        "format": FORMAT,
        "settings": asdict(model.settings),
        "tasks": [serialize_spec(task.spec) for task in tasks],
        "model_max_length": tasks[0].model_max_length,
        "outputs": output_names,
    }
    write_json(directory / CONFIG_FILE, config)
    for file_name, text in tasks[0].tokenizer.serialize().items():
        write_text(directory / file_name, text)
    for task in tasks:
        if task.held_out_file and task.name in output_names:
            rows = map(json.loads, task.held_out_file.read_bytes().splitlines())
            keys = ({"id": row["id"], "hash": hash_texts(row["texts"])} for row in rows)
            text = "".join(map(format_json_line, keys))
            write_text(directory / "dev" / f"{task.name}.jsonl", text)


class OnnxModel:
    """Has the part of `MultitaskModel`'s interface that `Predictor` uses."""

    runtime = Runtime(torch.device("cpu"))
    padded_tasks: Sequence[str] = ()

    def __init__(
        self, name: str | Path, encoding: str | None = None, pair_orders: str | None = None
    ) -> None:
        directory = Path(name, PREDICTOR_DIRECTORY)
        try:
            config = json.loads((directory / CONFIG_FILE).read_bytes())
            if config["format"] != FORMAT:
                raise ValueError(f"format {config['format']}, expected {FORMAT}")
            self.settings = Settings(**config["settings"])
            self.output_names: dict[str, list[str]] = config["outputs"]
            specs = list(map(TaskSpec.from_json, config["tasks"]))
            model_max_length = config["model_max_length"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(
                f"cannot read {directory / CONFIG_FILE} ({reason}); export the run again"
            ) from None
        overrides: dict[str, Any] = {"pair_orders": pair_orders or self.settings.pair_orders}
        settings = replace(self.settings, encoding=encoding, **overrides)
        tokenizer = Tokenizer.load(directory)
        # The held-out split of an exported task may depend on the run's other tasks.
        self.run_tasks = [make_task(spec, settings, tokenizer, model_max_length) for spec in specs]
        self.tasks = {task.name: task for task in self.run_tasks if task.name in self.output_names}
        for task in self.tasks.values():
            task.to_logits = keep_logits  # type: ignore[method-assign]
            if (path := directory / "dev" / f"{task.name}.jsonl").exists():
                task.held_out_file = path
        self.directory = Path(name)
        self.session = open_session(self.directory / MODEL_FILE)
        self.head_sessions = {
            task: open_session(path)
            for task in self.tasks
            if (path := get_head_path(self.directory, task)).exists()
        }

    def eval(self) -> Self:
        return self

    @cached_property
    def extended_session(self) -> Any:
        patch_path = self.directory / PREDICTOR_DIRECTORY / EXTRA_OUTPUTS_FILE
        return open_session(self.directory / MODEL_FILE, patch_path)

    def forward_heads(self, task_names: Sequence[str], batches: Sequence[Any]) -> list[Any]:
        """Return each task's outputs for `Task.summarize`. All `batches` have equal tokens."""
        if isinstance(batches[0], ChunkedBatch):
            return self.forward_long_texts(task_names, batches)
        names = [name for task in task_names for name in self.output_names[task]]
        tensors = self.compute_outputs(names, batches[0])
        return [
            select_outputs(self.tasks[task], batch, *map(tensors.get, self.output_names[task]))
            for task, batch in zip(task_names, batches, strict=True)
        ]

    def forward_long_texts(self, task_names: Sequence[str], batches: Sequence[Any]) -> list[Any]:
        """Average the windows' features, or the logits of a head whose features are not vectors."""
        names = [
            get_features_name(task) if task in self.head_sessions else self.output_names[task][0]
            for task in task_names
        ]
        chunk_tensors = [self.compute_outputs(names, chunk) for chunk in batches[0].chunks]
        results = []
        for task, name, batch in zip(task_names, names, batches, strict=True):
            windows = [
                WindowFeatures(tensors[name], chunk.window_weights)
                for tensors, chunk in zip(chunk_tensors, batch.chunks, strict=True)
            ]
            values = forward_windows(windows, attrgetter("values"))
            if head_session := self.head_sessions.get(task):
                values = torch.from_numpy(head_session.run(None, {"features": values.numpy()})[0])
            results.append(values)
        return results

    def compute_outputs(self, names: Sequence[str], batch: Batch) -> dict[str, Tensor]:
        inputs = build_inputs(batch, self.run_tasks[0].tokenizer)
        feed = {name: tensor.numpy() for name, tensor in zip(INPUT_NAMES, inputs, strict=True)}
        names = list(set(names))
        has_outputs = {output.name for output in self.session.get_outputs()}.issuperset(names)
        session = self.session if has_outputs else self.extended_session
        return dict(zip(names, map(torch.from_numpy, session.run(names, feed)), strict=True))


def keep_logits(outputs: Tensor) -> Tensor:
    """Replaces `Task.to_logits`, which the graph has already applied."""
    return outputs


def build_inputs(batch: Batch, tokenizer: Tokenizer) -> tuple[Tensor, ...]:
    """Return the tensors of INPUT_NAMES."""
    tokens = batch.tokens
    return *to_padded_inputs(tokens, tokenizer), tokens.pad(tokens.token_type_ids) * tokens.mask


def select_outputs(task: Task, batch: Batch, logits: Any, next_sentence: Any = None) -> Any:
    """Convert the graph's padded outputs to the rows that the task's head would return."""
    if not task.per_token:
        return logits
    indices = batch.tokens.padded_indices
    if batch.output_indices is not None:
        indices = indices[batch.output_indices]
    if task.architecture == "ForMaskedLM":
        masked_indices = indices[: len(batch.extras["offsets"])]
        return Logits(logits.flatten(0, 1)[masked_indices], next_sentence, None)
    return logits.flatten(0, 1)[indices]
