"""The course's six prediction files, from the stored predictions of one run or of several."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from multitask_bert import course
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.runs.directory import CONFIG, MANIFEST, METRICS, RunDirectory
from multitask_bert.runs.predictions import iterate_predictions, pause_garbage_collection
from multitask_bert.tasks import make_task
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.spec import TaskSpec

PREDICTED_SPLITS = ("dev", "test")


@dataclass
class TaskSubmission:
    files: dict[str, str]  # the contents, by file name
    metric_name: str
    dev_score: float | None


def get_spec(run: RunDirectory, task_name: str) -> TaskSpec | None:
    return next((spec for spec in run.specs if spec.name == task_name), None)


def select_members(runs: Sequence[RunDirectory], task_name: str) -> list[RunDirectory]:
    """Return the runs that have the task. They must have predicted the same dev and test examples."""
    members = [run for run in runs if get_spec(run, task_name)]
    if not members:
        raise UserError(
            f"a submission needs task {task_name}, but it is not in "
            f"{', '.join(str(run.path) for run in runs)}; add a run with --tasks {task_name}"
        )
    for run in members:
        if run.read_json(METRICS)["caps"].get("max_dev_examples"):
            raise UserError(
                f"{run.path} has no test predictions, because of --max_dev_examples; train without it"
            )
        if not (run.path / course.get_output_name(task_name, "test")).exists():
            raise UserError(
                f"{run.path} has no test predictions for {task_name}; train with --{task_name}_test"
            )
        first_identity = get_task_identity(members[0], task_name)
        for name, value in get_task_identity(run, task_name).items():
            if value != first_identity[name]:
                raise UserError(
                    f"task {task_name} has different {name} in {run.path} than in "
                    f"{members[0].path}; remove one of these runs"
                )
    return members


def get_task_identity(run: RunDirectory, task_name: str) -> dict[str, object]:
    """Return the values that all members of an ensemble must share, by description."""
    spec = get_spec(run, task_name)
    assert spec
    with run.translate_read_errors(MANIFEST):
        fingerprints = run.manifest["fingerprints"]["data"][task_name]
        identity = {f"{split} data": fingerprints[split] for split in PREDICTED_SPLITS}
    return identity | {"labels or a different kind": (spec.kind, spec.labels)}


def build_task_submission(members: Sequence[RunDirectory], task_name: str) -> TaskSubmission:
    if len(members) > 1:
        return combine_predictions(members, task_name)
    run = members[0]
    files = {}
    for split in PREDICTED_SPLITS:
        file_name = course.get_output_name(task_name, split)
        with run.translate_read_errors(file_name) as path:
            files[file_name] = path.read_bytes().decode()
    metrics = run.read_json(METRICS)
    metric_name = metrics["scored_by"][task_name]
    return TaskSubmission(files, metric_name, metrics["dev"][task_name][metric_name])


@pause_garbage_collection()
def combine_predictions(members: Sequence[RunDirectory], task_name: str) -> TaskSubmission:
    """Combine as `Predictor` does, but without loading a model."""
    task = load_task(members[0], task_name)
    submission = TaskSubmission({}, members[0].read_json(METRICS)["scored_by"][task_name], None)
    for split in PREDICTED_SPLITS:
        predictions = []
        examples = []
        member_rows = [iterate_predictions(run, split, task_name) for run in members]
        try:
            for rows in zip(*member_rows, strict=True):
                predictions.append(task.combine([prediction for prediction, _ in rows]))
                examples.append(rows[0][1])
        except ValueError:
            raise UserError(
                f"the runs' {split}/{task_name}.jsonl files differ in length; restore the truncated one"
            ) from None
        text = course.format_prediction_csv(task_name, examples, predictions)
        submission.files[course.get_output_name(task_name, split)] = text
        if split == "dev":
            submission.dev_score = task.metrics(predictions, examples)[submission.metric_name]
    return submission


def load_task(run: RunDirectory, task_name: str) -> Task:
    spec = get_spec(run, task_name)
    assert spec
    return make_task(spec, run.settings, Tokenizer.load(run.path), sys.maxsize)  # encodes nothing


def read_run_configs(runs: Sequence[RunDirectory]) -> dict[str, bytes]:
    """Return each run's config.toml, by its name in the archive. A 0.1.0 run has none."""
    return {
        f"configs/{number}-{run.path.resolve().name}.toml": (run.path / CONFIG).read_bytes()
        for number, run in enumerate(runs, 1)
        if (run.path / CONFIG).is_file()
    }


def iterate_warnings(runs: Sequence[RunDirectory], source_hash: str) -> Iterator[str]:
    for run in runs:
        metrics = run.read_json(METRICS)
        if metrics["sample"]:
            yield (
                f"{run.path} used the bundled sample, so it did not predict the course's examples; "
                "`download` the course data and train again"
            )
        if metrics["caps"]:
            flags = " ".join(f"--{name} {value}" for name, value in metrics["caps"].items())
            yield f"{run.path} was limited by {flags}"
        if (script := run.manifest.get("script")) and not Path(script).exists():
            yield f"{run.path} was trained by {script}, which has moved; check that the archive has it"
        if run.manifest["fingerprints"]["source"] != source_hash:
            yield (
                f"{run.path} was trained with other source code than this command's; the archive "
                "has the files as they are now"
            )
