"""run.json: its contents and fingerprints, and the checks before a run resumes."""

import hashlib
import inspect
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from bert import BertModel
from multitask_bert import course
from multitask_bert.config import DATA_DEPENDENT, ENCODER_DEPENDENT, Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.distributed import DistributedContext
from multitask_bert.errors import UserError
from multitask_bert.files import resolve_paths
from multitask_bert.model import MultitaskModel
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.loading import hash_state_dict
from multitask_bert.runs.provenance import get_provenance
from multitask_bert.tasks import KINDS, is_built_in
from multitask_bert.tasks.spec import SPLITS, TaskSpec
from multitask_bert.tasks.splits import TaskData

log = logging.getLogger(__name__)
TOP_LEVEL_MODULES = [
    "base_bert",
    "bert",
    "datasets",
    "evaluation",
    "optimizer",
    "multitask_classifier",
]


def build_manifest(
    model: CourseModel, data: Sequence[TaskData], is_sample: bool, source_hash: str
) -> dict[str, Any]:
    model_name = model.settings.model
    tasks = [task_data.task for task_data in data]
    output_paths = course.get_output_paths(model.settings.files)
    return {
        "settings": asdict(model.settings),
        "tasks": [serialize_spec(task.spec) for task in tasks],
        "outputs": {flag: str(path.resolve()) for flag, path in output_paths.items()},
        "encoder": asdict(model.bert.config),
        "base_model": str(Path(model_name).resolve()) if Path(model_name).is_dir() else model_name,
        "edited_methods": model.output_edits | model.loss_edits,
        "base_kinds": {task.name: find_base_kind(type(task)) for task in tasks},
        "sample": is_sample,
        "precision": model.runtime.precision,
        "hardware": str(model.runtime),
        "torch": str(torch.__version__),
        **get_provenance(),
        "fingerprints": {
            "encoder": hash_state_dict(model.bert),
            "source": source_hash,
            "data": {task_data.task.name: get_split_fingerprints(task_data) for task_data in data},
        },
    }


def resolve_spec_paths(spec: TaskSpec) -> TaskSpec:
    """Paths become absolute, so that the run resumes from any working directory."""
    paths: dict[str, Any] = {split: tuple(resolve_paths(getattr(spec, split))) for split in SPLITS}
    return replace(spec, **paths)


def serialize_spec(spec: TaskSpec) -> dict[str, Any]:
    return asdict(resolve_spec_paths(spec))


def get_split_fingerprints(data: TaskData) -> dict[str, str]:
    return {split_name: split.fingerprint for split_name, split in data.splits.items()}


def find_base_kind(task_class: type) -> str | None:
    """Return the built-in kind that a user's kind derives from, for reports that lack its script."""
    built_in_kinds = {
        built_in_class: kind
        for kind, built_in_class in KINDS.items()
        if is_built_in(built_in_class)
    }
    return next(
        (
            built_in_kinds[built_in_class]
            for built_in_class in task_class.__mro__
            if built_in_class in built_in_kinds
        ),
        None,
    )


def hash_source_code(model_class: type) -> str:
    """Hash the project's code, and any other file that defines the model or a task kind."""
    top_level_directory = Path(inspect.getfile(BertModel)).parent
    package_directory = Path(__file__).parents[1]
    files = {top_level_directory / f"{name}.py" for name in TOP_LEVEL_MODULES}
    files.update(package_directory.rglob("*.py"))
    for module in map(inspect.getmodule, [model_class, *KINDS.values()]):
        if Path(getattr(module, "__file__", "")).is_file():
            files.add(Path(inspect.getfile(module)))  # type: ignore[arg-type]
    files = {file.resolve() for file in files}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()[:16]


def create_run_directory(
    settings: Settings, resumed_run: RunDirectory | None, distributed: DistributedContext
) -> RunDirectory:
    directory = resumed_run.path if resumed_run else None
    if distributed.is_main_process and not directory:
        directory = RunDirectory.create_directory(settings.run_dir, settings.option)
    directory = Path(distributed.all_gather_object(directory)[0] or "")
    if not all(distributed.all_gather_object(directory.is_dir())):
        raise UserError(
            f"{directory} does not exist on every machine; put --run_dir on a shared file system"
        )
    return RunDirectory(directory, distributed.is_main_process)


def initialize_run(
    run: RunDirectory, model: MultitaskModel, current_manifest: dict[str, Any], is_resumed: bool
) -> None:
    """Write run.json and the tokenizer. A resumed run lists each precision and source hash used."""
    run.check_space(model.get_saved_tensors())
    if is_resumed:
        check_unchanged(run, current_manifest)
        saved_manifest = run.manifest | {"base_model": current_manifest["base_model"]}
        append_distinct_value(saved_manifest, current_manifest, "precision")
        append_distinct_value(
            saved_manifest["fingerprints"], current_manifest["fingerprints"], "source"
        )
        run.write_manifest(saved_manifest)
    else:
        run.write_manifest(current_manifest)
    tokenizer = next(iter(model.tasks.values())).tokenizer
    for file_name, text in tokenizer.serialize().items():
        run.write_text(file_name, text)


def append_distinct_value(saved: dict[str, Any], current: dict[str, Any], key: str) -> None:
    """Add `current[key]` to the "+"-separated `saved[key]`, as in "fp32+bf16"."""
    if current[key] not in saved[key].split("+"):
        saved[key] += f"+{current[key]}"


def check_unchanged(run: RunDirectory, current_manifest: dict[str, Any]) -> None:
    """Reject a resume with different data, edited methods or initial weights."""
    saved_manifest = run.manifest
    saved_hashes = saved_manifest["fingerprints"]
    current_hashes = current_manifest["fingerprints"]
    changes = []
    for spec in saved_manifest["tasks"]:
        name = spec["name"]
        for split_name in ("train", "dev"):
            if saved_hashes["data"][name][split_name] != current_hashes["data"][name][split_name]:
                files = ", ".join(spec[split_name] or spec["train"])
                changes.append(f"the {split_name} data of {name} ({files})")
    for name in DATA_DEPENDENT + ENCODER_DEPENDENT:
        if saved_manifest["settings"][name] != current_manifest["settings"][name]:
            changes.append(f"--{name}")
    saved_methods = saved_manifest["edited_methods"]
    if saved_methods.keys() != current_manifest["edited_methods"].keys():
        changes.append(f"the set of edited methods ({', '.join(saved_methods) or 'none'})")
    if saved_hashes["encoder"] != current_hashes["encoder"]:
        changes.append(f"the model {saved_manifest['base_model']}")
    if changes:
        raise UserError(
            f"cannot resume {run.path}: {changes[0]} has changed; restore it or start a new run"
        )
    if saved_hashes["source"] != current_hashes["source"]:
        log.info("note: the source code has changed since this run started")
