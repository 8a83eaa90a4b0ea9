"""The check of every output path that a user names: no output replaces data, a run or a model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from multitask_bert import course
from multitask_bert.data.tokenizer import FORMAT_FILE, TOKENIZER_FILE
from multitask_bert.errors import UserError
from multitask_bert.runs.directory import (
    CONFIG,
    HISTORY,
    LOCK,
    LOG,
    MANIFEST,
    METRICS,
    STATE,
    WEIGHTS,
)
from multitask_bert.tasks.spec import SPLITS

RUN_FILES = (
    CONFIG,
    MANIFEST,
    WEIGHTS,
    STATE,
    HISTORY,
    METRICS,
    LOG,
    LOCK,
    TOKENIZER_FILE,
    FORMAT_FILE,
)
RUN_FILE_PATTERN = re.compile(
    "|".join([*map(re.escape, RUN_FILES), r"(dev|test|data)(/.*)?", r"\w+-(dev|test)-output\.csv"]),
    re.IGNORECASE,
)
MODEL_FILE_PATTERN = re.compile(
    r".*(config|tokenizer|tokens|vocab|merges|index|modules).*\.(json|txt)|.*\.(safetensors|bin)"
)
COURSE_FILES = {course.get_file_name(task, split) for task in course.TASKS for split in SPLITS}
InputPaths = Iterable[str | Path | None]


def check_output_path(
    path: Path | None,
    suffixes: Sequence[str] = (),
    input_paths: InputPaths = (),
    new_run_directory: str | None = None,
) -> None:
    """Reject a `path` with none of `suffixes`, or one that is an input or part of a run or model."""
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"the output {path} must end in {' or '.join(suffixes)}")
    resolved_path = path.resolve()
    input_files = [Path(file).resolve() for file in input_paths if file]
    description = "a data file" if resolved_path in input_files else None
    for directory in resolved_path.parents[:2]:
        is_new_run = new_run_directory and directory == Path(new_run_directory).resolve()
        relative_path = resolved_path.relative_to(directory).as_posix()
        is_run = is_new_run or (directory / MANIFEST).exists()
        if is_run and RUN_FILE_PATTERN.fullmatch(relative_path):
            description = "a run's file"
    directory = resolved_path.parent
    has_weights = any(directory.glob("*.safetensors")) or any(directory.glob("*.bin"))
    is_model = has_weights and (directory / "config.json").exists()
    if is_model and MODEL_FILE_PATTERN.fullmatch(resolved_path.name):
        description = "a model's file"
    if path.is_file() and (
        resolved_path.name in COURSE_FILES
        or any(map(path.samefile, filter(Path.exists, input_files)))
    ):
        description = "a data file"
    if description:
        raise UserError(f"the output would replace {path}, {description}; choose another path")


def raise_unknown_file_error(path: Path) -> NoReturn:
    raise UserError(
        f"the output would replace {path}, which does not look like an earlier output of "
        "this command; delete it or choose another path"
    )


def is_replaceable(path: Path, output_pattern: bytes) -> bool:
    """Return whether `path` is missing, is empty, or starts with a match of `output_pattern`."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        prefix = file.read(1000)
    return not prefix or bool(re.match(output_pattern, prefix))


def check_course_outputs(
    paths: Mapping[str, Path], input_paths: InputPaths, new_run_directory: str | None = None
) -> None:
    """Check the `paths` of flags such as `sst_dev_out`, which may replace only prediction files."""
    input_paths = list(input_paths)
    flags_by_path: dict[Path, str] = {}
    for flag, path in paths.items():
        check_output_path(path, (), input_paths, new_run_directory)
        if (other_flag := flags_by_path.setdefault(path.resolve(), flag)) != flag:
            raise UserError(f"--{other_flag} and --{flag} both write {path}; use two paths")
        if not is_replaceable(path, rb"id\W+Predicted_"):
            raise UserError(
                f"--{flag} would replace {path}, which is not a prediction file; use another path"
            )
