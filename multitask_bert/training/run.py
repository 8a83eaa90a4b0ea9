"""One run, end to end: read the data, build the model, train, predict and write the results."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from bert import Encoder
from multitask_bert import course
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.distributed import DistributedContext
from multitask_bert.errors import UserError
from multitask_bert.inference.batches import predict_split
from multitask_bert.log import configure_logging
from multitask_bert.model import ModelConfig, MultitaskModel, copy_weights
from multitask_bert.runs.config_file import format_config
from multitask_bert.runs.directory import CONFIG, LOG, RunDirectory
from multitask_bert.runs.flags import Flags
from multitask_bert.runs.loading import ModelSource
from multitask_bert.runs.manifest import (
    build_manifest,
    create_run_directory,
    initialize_run,
    resolve_spec_paths,
    serialize_spec,
)
from multitask_bert.runs.outputs import check_course_outputs
from multitask_bert.runs.saved_data import SavedData
from multitask_bert.runs.summary import format_summary
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.spec import SPLITS, TaskSpec
from multitask_bert.training.checkpoint_writer import CheckpointWriter
from multitask_bert.training.feature_cache import attach_feature_caches, fill_feature_caches
from multitask_bert.training.inputs import SharedInputs, load_inputs
from multitask_bert.training.methods.distillation import add_teacher_targets
from multitask_bert.training.metrics_logger import Callback
from multitask_bert.training.progress import Progress
from multitask_bert.training.results import Predictions, get_caps, get_csv_paths, write_results
from multitask_bert.training.sampler import MultitaskSampler, resolve_data_defaults
from multitask_bert.training.signals import SignalHandler
from multitask_bert.training.tensorboard_logger import require_tensorboard
from multitask_bert.training.timer import PhaseTimer
from multitask_bert.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRequest:
    """A run's inputs other than its settings."""

    model_class: type[CourseModel]
    source_hash: str
    callback: Callback | None = None
    program_name: str | None = None  # for the logged --resume command; None in `train`
    specs: Sequence[TaskSpec] = ()  # of a new run, without the paths of the course's files
    saved_data: SavedData = field(default_factory=SavedData)
    grid_point: Flags | None = None  # the values of the axes, for a member of a grid
    shared_inputs: SharedInputs | None = None

    def resolve_specs(self, settings: Settings) -> list[TaskSpec]:
        return course.resolve_data_paths(list(self.specs), settings)


def train_run(
    settings: Settings, request: RunRequest, resumed_run: RunDirectory | None = None
) -> Path:
    """Return the finished run's directory."""
    if settings.tensorboard:
        require_tensorboard()
    timer = PhaseTimer()
    with timer.measure("initialize_device"):
        runtime = Runtime.from_settings(settings)
        distributed = DistributedContext.initialize(runtime.device)
    with configure_logging(quiet=not distributed.is_main_process) as log_handler:
        # All input is read and validated before anything is trained or written.
        specs = resumed_run.specs if resumed_run else request.resolve_specs(settings)
        is_sample = any(map(course.is_sample, specs))
        if is_sample:
            log.info(course.SAMPLE_NOTICE)
        copies_predictions = not (request.grid_point or is_sample or get_caps(settings))
        if resumed_run:
            copies_predictions = resumed_run.manifest["copies_predictions"]
        csv_paths = get_csv_paths(settings, specs, copies_predictions)
        data_files = [file for spec in specs for file in spec.files]
        check_course_outputs(csv_paths, data_files, settings.run_dir)
        settings, source, data = load_inputs(
            settings, specs, timer, request.shared_inputs, resumed_run
        )
        tasks = [task_data.task for task_data in data]
        with timer.measure("load_data"):
            data = add_teacher_targets(data, request.model_class, runtime, distributed)
            settings = resolve_data_defaults(settings, data)
            sampler = MultitaskSampler(data, settings)
        with timer.measure("load_model"):
            model = build_model(request.model_class, settings, source, tasks)
            model.set_runtime(runtime)
            manifest = build_manifest(model, data, is_sample, request.source_hash)
            manifest |= {"copies_predictions": copies_predictions, "grid": request.grid_point}
            if settings.frozen:
                model.optimize_for_inference()

        run = create_run_directory(settings, resumed_run, distributed)
        with run.acquire_lock(require_empty=not resumed_run):
            if not resumed_run:
                manifest["tasks"] = [
                    serialize_spec(request.saved_data.relocate_spec(task.spec, run.path))
                    for task in tasks
                ]
                request.saved_data.copy_files(run)
                run.write_text(CONFIG, format_run_config(settings, specs, request))
            initialize_run(run, model, manifest, is_resumed=bool(resumed_run))
            log_handler.path = run.path / LOG if run.is_writable else None
            log.info(
                f"{settings.option}: {settings.model} on {runtime}, {sampler.step_count:,} steps "
                f"of {settings.batch_size} examples at lr {settings.lr:g}; saving to {run.path}"
            )
            attach_feature_caches(model, data, manifest["fingerprints"]["encoder"], distributed)
            try:
                trainer, dev_predictions, test_predictions = train_and_predict(
                    model, sampler, run, distributed, timer, request.callback
                )
            except KeyboardInterrupt:
                log.info(f"Stopped. To continue: {format_resume_command(request, run.path)}")
                raise

            metrics = write_results(
                run, trainer, dev_predictions, test_predictions, is_sample, csv_paths
            )
            if not (copies_predictions or is_sample) and course.TASKS.keys() & model.tasks.keys():
                log.info("predictions/ is unchanged: only an uncapped single run writes there")
            for line in ["", *format_summary(tasks, metrics), f"The run is in {run.path}"]:
                log.info(line)
            if is_sample:
                log.info(course.SAMPLE_NOTICE)
    distributed.barrier()  # the run is complete when any rank returns
    return run.path


def format_resume_command(request: RunRequest, directory: Path) -> str:
    if request.program_name:
        return f"{request.program_name} --resume {shlex.quote(str(directory))}"
    return f"train(resume={str(directory)!r})"


def format_run_config(
    settings: Settings, resolved_specs: Sequence[TaskSpec], request: RunRequest
) -> str:
    """Paths are absolute, except those of the run's own copies of in-memory data."""
    specs = []
    for spec, resolved_spec in zip(request.specs, resolved_specs, strict=True):
        for split in SPLITS:
            files = getattr(resolved_spec, split)
            if files != getattr(spec, split) and f"{spec.name}_{split}" not in settings.files:
                settings = replace(settings, data_dir=str(Path(files[0]).parent))
        specs.append(request.saved_data.relocate_spec(resolve_spec_paths(spec)))
    return format_config(settings, specs)


def build_model(
    model_class: type[CourseModel], settings: Settings, source: ModelSource, tasks: list[Task]
) -> CourseModel:
    """Return the model, with those heads and added layers of `source` that match it."""
    torch.manual_seed(settings.seed)
    encoder_shapes = {name: tensor.shape for name, tensor in source.encoder.state_dict().items()}
    model = model_class(ModelConfig(settings, source.encoder, tasks)).train()
    for message in model.edit_messages:
        log.info(message)
    if unused_edits := [name for name in source.edited_methods if name not in model.output_edits]:
        log.info(f"warning: {settings.model} was trained with an edited {', '.join(unused_edits)}")
    check_encoder(model, encoder_shapes)
    saved_constructor = source.edited_methods.get("__init__")
    if saved_constructor and saved_constructor == model.output_edits.get("__init__"):
        source.restore_encoder(model)
    if model.bert is not source.encoder and not has_same_weights(model.bert, source.encoder):
        raise UserError(
            f"__init__ replaces self.bert with other weights than those of --model {settings.model}; "
            "remove that assignment, and select the encoder with --model"
        )
    load_heads(model, source)
    return model


def has_same_weights(encoder: Encoder, expected: Encoder) -> bool:
    state = encoder.state_dict()
    return all(torch.equal(state[name], tensor) for name, tensor in expected.state_dict().items())


def train_and_predict(
    model: MultitaskModel,
    sampler: MultitaskSampler,
    run: RunDirectory,
    distributed: DistributedContext,
    timer: PhaseTimer,
    callback: Callback | None,
) -> tuple[Trainer, Predictions, Predictions]:
    """Return the finished trainer, and the dev and test predictions of the best weights."""
    with (
        SignalHandler(distributed) as signals,
        Progress(sampler, distributed, signals) as progress,
        CheckpointWriter(run) as writer,
    ):
        progress.set_description("encoding")
        with timer.measure("encode_features"):  # a frozen encoder encodes each item once, here
            fill_feature_caches(model, sampler.data, distributed, progress.on_encode_batch)
        trainer = Trainer(model, sampler, writer, progress, distributed, timer, callback)
        dev_predictions = trainer.train()

        progress.set_description("predicting test")
        test_predictions = {}
        with timer.measure("predict_test"):
            for data in sampler.data:
                if data.test:
                    test_predictions[data.task.name] = predict_split(
                        model, data.task, data.test, distributed, progress.on_eval_batch
                    )
        with timer.measure("checkpoint"):
            writer.wait()
    return trainer, dev_predictions, test_predictions


def check_encoder(model: MultitaskModel, expected_shapes: dict[str, torch.Size]) -> None:
    """Reject a constructor's changes to the encoder that the saved run could not reproduce."""
    shapes = {name: tensor.shape for name, tensor in model.bert.state_dict().items()}
    for name, shape in expected_shapes.items():
        if shapes.get(name) != shape:
            raise UserError(
                f"__init__ removes or reshapes bert.{name} of --model {model.settings.model}; keep the "
                "encoder's layers, or select another encoder with --model"
            )
    trainable_names = [
        name for name, parameter in model.bert.named_parameters() if parameter.requires_grad
    ]
    if model.settings.frozen and trainable_names:
        raise UserError(
            f"the model makes bert.{trainable_names[0]} trainable, but --option pretrain saves no "
            "encoder; use --option finetune, and freeze the other parameters"
        )


def load_heads(model: MultitaskModel, source: ModelSource) -> None:
    settings = model.settings
    added_tensors = {
        name: tensor
        for name, tensor in model.get_added_tensors().items()
        if name in source.tensors and source.tensors[name].shape == tensor.shape
    }
    if added_tensors and not source.is_hf_checkpoint:
        copy_weights(source.tensors, added_tensors)
        log.info(f"starting {len(added_tensors)} added tensor(s) from {settings.model}")
    for task in model.tasks.values():
        if settings.frozen and task.spec.weight != 1:
            log.info(
                f"{task.name}: frozen heads share no weights, so weight={task.spec.weight} has no effect"
            )
        if source.load_head(model, task):
            log.info(f"{task.name}: starting from the head in {settings.model}")
        elif source.find_head_specs(task):
            log.info(
                f"{task.name}: the head in {settings.model} does not fit the task; initializing a new head"
            )
