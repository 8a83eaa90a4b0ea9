"""Loads a model from a Hugging Face checkpoint or from an earlier run."""

import difflib
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from base_bert import Checkpoint, CheckpointError
from bert import BertConfig, Encoder
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.data.tokenizer import TOKENIZER_FILE, Tokenizer
from multitask_bert.encoders import build_encoder, build_scratch_config, load_encoder
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.errors import UserError
from multitask_bert.method_edits import OUTPUT_METHODS
from multitask_bert.model import ModelConfig, MultitaskModel, copy_weights
from multitask_bert.runs.directory import MANIFEST, WEIGHTS, RunDirectory
from multitask_bert.runs.saved_data import identify_files
from multitask_bert.tasks import KINDS, make_task
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.heads import ScaledLinear
from multitask_bert.tasks.sentence import SentenceTask
from multitask_bert.tasks.spec import TaskSpec

log = logging.getLogger(__name__)
IDENTITY_SCALING = {"scale": 1.0, "shift": 0.0}  # for a ScaledLinear loaded from a plain layer


@dataclass
class ModelSource:
    encoder: Encoder
    tokenizer: Tokenizer
    settings: Settings  # the settings that its heads were built with
    specs: list[TaskSpec]  # the tasks that it has heads for
    tensors: dict[str, Tensor] = field(default_factory=dict)  # of those heads, and of added layers
    is_hf_checkpoint: bool = True
    edited_methods: dict[str, str] = field(default_factory=dict)  # that its predictions depend on
    encoder_weights: Mapping[str, Tensor] | None = None  # a fine-tuned run's model.safetensors
    dev_directory: Path | None = None  # a finished run's predictions for whole dev sets

    def restore_encoder(self, model: MultitaskModel) -> None:
        """Reload a fine-tuned encoder, which an edited constructor may replace, extend or reset."""
        if self.encoder_weights is not None:
            copy_weights(
                self.encoder_weights, model.bert.state_dict(prefix="bert.", keep_vars=True)
            )

    def make_task(self, spec: TaskSpec, settings: Settings) -> Task:
        task = make_task(spec, settings, self.tokenizer, self.encoder.config.max_length)
        train_files = identify_files(spec.train)
        for saved_spec in self.specs:
            has_same_data = identify_files(saved_spec.train) == train_files
            if self.dev_directory and has_same_data and not saved_spec.dev:
                path = self.dev_directory / f"{saved_spec.name}.jsonl"
                if path.exists() and (saved_spec.name == spec.name or not task.held_out_file):
                    task.held_out_file = path
        return task

    def find_head_specs(self, task: Task) -> list[TaskSpec]:
        """Match a run's heads by task name, and a Hugging Face checkpoint's head by kind."""
        name = task.spec.kind if self.is_hf_checkpoint else task.name
        return [spec for spec in self.specs if spec.name == name]

    def list_inherited_specs(self, tasks: Sequence[Task]) -> list[TaskSpec]:
        """Return the specs that `tasks` continue. A Hugging Face checkpoint passes on no classes."""
        if not self.is_hf_checkpoint:
            return self.specs
        return [
            replace(spec, name=task.name, labels=())
            for task in tasks
            for spec in self.find_head_specs(task)
        ]

    def load_head(self, model: MultitaskModel, task: Task) -> bool:
        """Load the task's head if its kind, labels, pooling and shapes match. Return whether so."""
        expected = (task.spec.kind, task.spec.labels)
        specs = [
            spec for spec in self.find_head_specs(task) if (spec.kind, spec.labels) == expected
        ]
        if not specs:
            return False
        if isinstance(task, SentenceTask) and task.pooling != (
            specs[0].pooling or self.settings.pooling
        ):
            return False
        head = model.get_head(task.name)
        target_state = select_head_tensors(model.get_saved_tensors(), task.name)
        if self.is_hf_checkpoint:
            source_state = self.get_hf_head_tensors(head, target_state)
        else:
            source_state = select_head_tensors(self.tensors, task.name)
        for key in source_state.keys() ^ target_state.keys():
            if not key.startswith(head.optional_prefixes):
                return False
        shared_state = {key: tensor for key, tensor in source_state.items() if key in target_state}
        if any(tensor.shape != target_state[key].shape for key, tensor in shared_state.items()):
            return False
        head.load_state_dict(shared_state, strict=False)
        return True

    def get_hf_head_tensors(self, head: Any, target_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the checkpoint's tensor for each key of `target_state` that it has."""
        hf_names = head.get_hf_names(self.encoder.config.family)
        source_state = {}
        for key in target_state:
            module_name, _, tensor_name = key.rpartition(".")
            hf_name = hf_names.get(key) or f"{hf_names.get(module_name)}.{tensor_name}"
            if hf_name in self.tensors:
                source_state[key] = self.tensors[hf_name]
            elif (
                isinstance(head.get_submodule(module_name), ScaledLinear)
                and tensor_name in IDENTITY_SCALING
            ):
                source_state[key] = torch.tensor(IDENTITY_SCALING[tensor_name])
        return source_state


def select_head_tensors(tensors: dict[str, Tensor], task_name: str) -> dict[str, Tensor]:
    """Return the tensors of a task's head, keyed relative to the head."""
    prefix = f"heads.task_{task_name}."
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def open_source(name: str | Path, base_model: str | Path | None = None) -> ModelSource:
    """`base_model` is the current location of a frozen run's encoder, if it has moved."""
    path = Path(name)
    if (path / MANIFEST).exists():
        return load_run_source(RunDirectory.open(name), base_model)
    is_export_or_grid = (path / "model.onnx").exists() or any(path.glob(f"*/{MANIFEST}"))
    if is_export_or_grid and not (path / "config.json").exists():
        raise UserError(f"{name} is a grid or an ONNX export; name a single run or a checkpoint")
    try:
        return load_hf_source(str(name))
    except CheckpointError:
        run_names = [str(file.parent) for file in path.parent.glob(f"*/{MANIFEST}")]
        matches = difflib.get_close_matches(str(path), run_names, n=1)
        is_local_path = matches or (len(path.parts) > 1 and Path(path.parts[0]).is_dir())
        if path.exists() or not is_local_path:
            raise
        hint = f"did you mean {matches[0]}?" if matches else "check the path"
        raise UserError(f"{name} is not a directory; {hint}") from None


def open_source_for_encoding(name: str | Path, base_model: str | Path | None = None) -> ModelSource:
    """Open a model to train or embed with. No published head constrains its tokenizer's casing."""
    source = open_source(name, base_model)
    if source.is_hf_checkpoint:
        source.tokenizer.lowercase_if_uncased()
    return source


def load_resumed_model(settings: Settings, run: RunDirectory) -> ModelSource:
    """Load --model with the configuration and the tokenizer that `run` started with."""
    source = load_initial_model(settings)
    config = BertConfig(**run.manifest["encoder"])
    if source.encoder.config != config and not settings.scratch:
        source.encoder = load_base_encoder(settings.model, config)
    if (run.path / TOKENIZER_FILE).exists():
        source.tokenizer = Tokenizer.load(run.path)
    return source


def load_initial_model(settings: Settings) -> ModelSource:
    """Load --model. With --scratch, pair its tokenizer with a randomly initialized encoder."""
    return apply_scratch(open_source_for_encoding(settings.model), settings)


def apply_scratch(source: ModelSource, settings: Settings) -> ModelSource:
    if not settings.scratch:
        if settings.lora_rank and source.encoder.config.uses_auto_model:
            raise UserError(
                f"--lora_rank {settings.lora_rank} needs a native encoder, but {settings.model} runs "
                "through transformers' AutoModel; leave it out"
            )
        return source
    config = build_scratch_config(*settings.scratch_shape, source.tokenizer)
    torch.manual_seed(settings.seed)
    return ModelSource(build_encoder(config).init_weights(), source.tokenizer, settings, [])


def load_hf_source(name: str) -> ModelSource:
    checkpoint = Checkpoint.open(name)
    encoder = load_encoder(checkpoint)
    tokenizer = Tokenizer.load(checkpoint.directory)
    pooling: Any = checkpoint.hf_config.get("classifier_pooling")
    if pooling not in checkpoint.family.poolings:  # such as EuroBERT's "late"
        pooling = "cls"
    settings = Settings(option="finetune", model=name, pooling=pooling)
    settings = resolve_encoder_defaults(settings, encoder.config)
    if not checkpoint.family.sequence_head_names:  # the family has no record, so no known heads
        return ModelSource(encoder, tokenizer, settings, [])
    specs = [
        TaskSpec(name=kind, kind=kind, **spec_fields)
        for kind, task_class in KINDS.items()
        if (spec_fields := task_class.infer_spec_from_hf(checkpoint)) is not None
    ]
    encoder_prefixes = ("embeddings.", checkpoint.family.layer_prefix)
    head_tensors = {
        key: checkpoint.tensors[key]
        for key in checkpoint.tensors
        if not key.startswith(encoder_prefixes)
    }
    return ModelSource(encoder, tokenizer, settings, specs, head_tensors)


def load_run_source(run: RunDirectory, base_model: str | Path | None) -> ModelSource:
    manifest = run.manifest
    weights = run.open_weights()
    with run.translate_read_errors(MANIFEST):
        settings = run.settings
        encoder_config = BertConfig(**manifest["encoder"])
        expected_hash = manifest["fingerprints"]["encoder"]
    if settings.frozen:
        base_model = base_model or manifest["base_model"]
        try:
            encoder = load_base_encoder(base_model, encoder_config)
        except (UserError, CheckpointError) as error:
            raise UserError(
                f"{run.path} is frozen and needs the encoder that it was trained on, which --model "
                f"can name: {error}"
            ) from None
        if (actual_hash := hash_state_dict(encoder)) != expected_hash:
            raise UserError(
                f"{base_model} is not the encoder that {run.path} was trained on (hash {actual_hash}, "
                f"expected {expected_hash}); restore it, or name the right one with --model"
            )
    else:
        encoder = build_encoder(encoder_config).eval()
        with run.translate_read_errors(WEIGHTS):
            state = {name: weights[f"bert.{name}"].clone() for name in encoder.state_dict()}
        encoder.load_state_dict(state, assign=True)
    head_tensors = {key: weights[key] for key in weights if not key.startswith("bert.")}
    settings = replace(settings, model=str(run.path))
    return ModelSource(
        encoder,
        Tokenizer.load(run.path),
        settings,
        run.specs,
        head_tensors,
        is_hf_checkpoint=False,
        edited_methods={
            method: code_hash
            for method, code_hash in manifest["edited_methods"].items()
            if method in OUTPUT_METHODS
        },
        encoder_weights=None if settings.frozen else weights,
        dev_directory=None if settings.max_dev_examples else run.path / "dev",
    )


def load_base_encoder(name: str | Path, config: BertConfig) -> Encoder:
    """Load a run's base model with the run's own `config`, without importing transformers."""
    if Path(name, MANIFEST).exists():
        encoder = open_source(name).encoder
        check_architecture(name, asdict(encoder.config), config)
        return encoder
    checkpoint = Checkpoint.open(name)
    check_architecture(name, checkpoint.family.from_hf_config(checkpoint.raw_config), config)
    return load_encoder(checkpoint, config)


def check_architecture(name: str | Path, actual: dict[str, Any], expected: BertConfig) -> None:
    """Reject the changes that alter an encoder's outputs, but may leave its weights' hash equal."""
    for key in ("model_type", "num_hidden_layers", "num_attention_heads", "layer_norm_eps"):
        if actual.get(key, getattr(expected, key)) != getattr(expected, key):
            raise UserError(
                f"{name} has changed: {key} is {actual[key]}, expected "
                f"{getattr(expected, key)}; restore it"
            )


def hash_state_dict(encoder: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def load_model(
    name: str | Path,
    model_class: type[CourseModel],
    encoding: str | None = None,
    pair_orders: str | None = None,
    base_model: str | Path | None = None,
) -> CourseModel:
    """Return a run's or a checkpoint's encoder and heads, as plain torch modules on the CPU."""
    source = open_source(name, base_model)
    overrides: dict[str, Any] = {"pair_orders": pair_orders or source.settings.pair_orders}
    settings = replace(source.settings, encoding=encoding, **overrides)
    tasks = [source.make_task(spec, settings) for spec in source.specs]
    if not tasks:
        raise UserError(f"{name} has no task head; train one with --model {name}")
    model = model_class(ModelConfig(source.settings, source.encoder, tasks))
    check_edited_methods(name, source.edited_methods, model.output_edits)
    for task in tasks:
        if not source.load_head(model, task):
            raise UserError(
                f"{name}: the saved weights do not match the head of task {task.name}; "
                "use the code that saved them"
            )
    if model.padded_tasks:
        copy_weights(source.tensors, model.get_added_tensors())
        source.restore_encoder(model)
    return model.eval()


def check_edited_methods(
    name: str | Path, saved_hashes: dict[str, str], current_hashes: dict[str, str]
) -> None:
    """A run holds no code, so compare the hashes of the edited methods that it was trained with."""
    if missing_methods := [method for method in saved_hashes if method not in current_hashes]:
        raise UserError(
            f"{name} was trained with an edited {', '.join(missing_methods)}; restore that edit, or "
            "open the run through the script or the `model_class` that has it"
        )
    if changed_methods := [
        method for method in current_hashes if current_hashes[method] != saved_hashes.get(method)
    ]:
        log.warning(
            f"warning: using {', '.join(changed_methods)} as edited since {name} was trained"
        )
