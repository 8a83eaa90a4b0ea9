"""The `submit` command."""

import logging
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from multitask_bert import course
from multitask_bert.cli.arguments import build_parser
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.export.source_files import find_user_scripts, read_source_files, reject_secrets
from multitask_bert.export.submission import (
    PREDICTED_SPLITS,
    build_task_submission,
    iterate_warnings,
    read_run_configs,
    select_members,
)
from multitask_bert.files import write_atomically, write_text
from multitask_bert.log import configure_logging
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.ensemble import expand_grid_directories
from multitask_bert.runs.manifest import hash_source_code
from multitask_bert.runs.outputs import check_output_path
from multitask_bert.runs.summary import format_score
from multitask_bert.tasks import KINDS

log = logging.getLogger(__name__)
ARCHIVE_NAME = "cs224n_default_final_project_submission.zip"


def main(arguments: Sequence[str], model_class: type[CourseModel]) -> None:
    """Write the course's six prediction files, and an archive with them and the source code."""
    parser = build_parser(main)
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run or a grid; each task is predicted by the ensemble of the runs that have it",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("submission"),
        metavar="DIR",
        help="the directory for the seven files (default: submission)",
    )
    args = parser.parse_strictly(arguments)
    with configure_logging():
        runs = list(map(RunDirectory.open, expand_grid_directories(args.runs)))
        task_members = {task: select_members(runs, task) for task in course.TASKS}
        for run in runs:
            if not any(run in members for members in task_members.values()):
                raise UserError(
                    f"{run.path} has none of {', '.join(course.TASKS)}; remove this run"
                )
        for task in course.TASKS:
            for split in PREDICTED_SPLITS:
                check_output_path(args.output / course.get_output_name(task, split))
        scripts = [script for run in runs if (script := run.manifest.get("script"))]
        user_scripts = find_user_scripts([model_class, *KINDS.values()], scripts)
        archive_files = read_source_files(user_scripts) | read_run_configs(runs)
        reject_secrets(archive_files)

        prediction_files: dict[str, str] = {}
        for task, members in task_members.items():
            submission = build_task_submission(members, task)
            prediction_files |= submission.files
            source = members[0].path if len(members) == 1 else f"an ensemble of {len(members)} runs"
            score = format_score(submission.dev_score)
            log.info(f"{task}: dev {submission.metric_name} {score}, from {source}")
        source_count = len(archive_files)
        for name, text in prediction_files.items():
            archive_files[f"predictions/{name}"] = text.encode()
        write_archive(args.output / ARCHIVE_NAME, archive_files)
        for name, text in prediction_files.items():
            write_text(args.output / name, text)
            log.info(f"wrote {args.output / name}")
        log.info(f"wrote {args.output / ARCHIVE_NAME}, with those and {source_count} source files")
        for warning in iterate_warnings(runs, hash_source_code(model_class)):
            log.warning(f"warning: {warning}")


def write_archive(path: Path, files: dict[str, bytes]) -> None:
    """Entries have a fixed date, so the same files give the same archive."""
    with write_atomically(path) as temporary_path, ZipFile(temporary_path, "w") as archive:
        for name, content in files.items():
            entry = ZipInfo(name)
            entry.external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
            archive.writestr(entry, content, ZIP_DEFLATED)
