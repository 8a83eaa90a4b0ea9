"""The course's conventions: its file names, its log lines and its prediction files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datasets import Example
from multitask_bert.config import Settings
from multitask_bert.errors import UserError
from multitask_bert.files import escape_csv_formula
from multitask_bert.tasks.base import Prediction
from multitask_bert.tasks.spec import SPLITS, TaskSpec


class CourseTask(NamedTuple):
    file_prefix: str  # of its data files
    log_name: str
    prediction_header: str


TASKS = {
    "sst": CourseTask("ids-sst", "sentiment acc", "Predicted_Sentiment"),
    "para": CourseTask("quora", "paraphrase acc", "Predicted_Is_Paraphrase"),
    "sts": CourseTask("sts", "sts corr", "Predicted_Similiary"),  # the graders' spelling
}
FILE_FLAGS = [f"{task}_{suffix}" for task in TASKS for suffix in (*SPLITS, "dev_out", "test_out")]
SAMPLE_NOTICE = (
    "SAMPLE RUN: these are small, model-labelled samples, not the course data. "
    "To fetch that into data/, use the `download` command."
)


def get_file_name(task: str, split: str) -> str:
    suffix = "test-student" if split == "test" else split
    return f"{TASKS[task].file_prefix}-{suffix}.csv"


def get_output_name(task: str, split: str) -> str:
    return f"{task}-{split}-output.csv"


def get_sample_directory() -> Path:
    package_directory = Path(__file__).resolve().parent
    if (package_directory / "sample").is_dir():  # installed from a wheel
        return package_directory / "sample"
    return package_directory.parent / "data" / "sample"


def resolve_data_paths(specs: list[TaskSpec], settings: Settings) -> list[TaskSpec]:
    """Return `specs` with the built-in tasks' paths, from the file flags or the data directory."""
    task_names = {spec.name for spec in specs}
    built_in_names = {spec.name for spec in specs if spec.name in TASKS and not spec.train}
    for flag in settings.files:
        task_name = flag.split("_")[0]
        if task_name not in task_names:
            raise UserError(
                f"--{flag} is for task {task_name}, which is not in --tasks; add the task or remove the flag"
            )
    data_directory = Path(settings.data_dir or "data")
    has_input_flags = settings.data_dir or any(not flag.endswith("_out") for flag in settings.files)
    has_course_files = any(
        (data_directory / get_file_name(task, split)).exists() for task in TASKS for split in SPLITS
    )
    has_spec_files = any(spec.dev or spec.test for spec in specs if spec.name in built_in_names)
    if not (has_input_flags or has_course_files or has_spec_files):
        data_directory = get_sample_directory()
    resolved_specs = []
    missing_files = []
    for spec in specs:
        for split in SPLITS:
            if flag_path := settings.files.get(f"{spec.name}_{split}", ""):
                spec = replace(spec, **{split: (flag_path,)})  # type: ignore[arg-type]
            elif spec.name in built_in_names and not getattr(spec, split):
                path = data_directory / get_file_name(spec.name, split)
                if path.exists():
                    spec = replace(spec, **{split: (str(path),)})  # type: ignore[arg-type]
                elif split != "test" or f"{spec.name}_train" not in settings.files:
                    missing_files.append(path.name)
        resolved_specs.append(spec)
    if missing_files:
        raise UserError(
            f"{data_directory} lacks {', '.join(missing_files)}; add them (the `download` command "
            "fetches the course's), set their paths with flags such as --sst_dev, or select fewer --tasks"
        )
    return resolved_specs


def get_output_paths(files: Mapping[str, str]) -> dict[str, Path]:
    """Return the paths of the output flags among the file flags `files`."""
    return {flag: Path(file) for flag, file in files.items() if flag.endswith("_out")}


def is_sample(spec: TaskSpec) -> bool:
    return any(
        Path(file).resolve().parent == get_sample_directory()
        for file in spec.train + spec.dev + spec.test
    )


def format_prediction_csv(
    task: str, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> str:
    lines = [f"id \t {TASKS[task].prediction_header} \n"]
    for example, prediction in zip(examples, predictions, strict=True):
        predicted_value = next(iter(prediction.values()))
        lines.append(f"{format_cell(example.id)} , {format_cell(predicted_value)} \n")
    return "".join(lines)


def format_cell(value: object) -> str:
    text = str(value)
    if isinstance(value, float) or text.isalnum():  # nearly every cell, which needs no escaping
        return text
    text = " ".join(text.split())
    if isinstance(value, str):
        text = escape_csv_formula(text)
    if "," in text or '"' in text:
        return '"' + text.replace('"', '""') + '"'
    return text
