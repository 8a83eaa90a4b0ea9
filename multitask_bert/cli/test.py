"""What the script's `test_multitask` does: a finished run's dev scores and prediction files."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from multitask_bert import course
from multitask_bert.cli.arguments import get_explicit_settings
from multitask_bert.cli.predictor_arguments import list_data_files
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.files import write_text
from multitask_bert.inference.predictor import Predictor
from multitask_bert.log import configure_logging
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.outputs import check_course_outputs
from multitask_bert.runs.summary import format_course_lines
from multitask_bert.tasks.base import Scores
from multitask_bert.tasks.examples import read_task_examples
from multitask_bert.tasks.splits import encode_inputs, load_dev_split

log = logging.getLogger(__name__)


@translate_input_errors()
def test(args: argparse.Namespace, model_class: type[CourseModel]) -> dict[str, Scores]:
    """Read the run's own files unless a flag such as `sst_test` names another.

    Predictions are written where a flag such as `sst_test_out` says. The run already has its own.
    """
    overrides = get_explicit_settings(args)
    if "run_dir" not in overrides:
        raise UserError("test_multitask needs args.run_dir; set it, or call train_multitask first")
    run = RunDirectory.open(overrides["run_dir"])
    files = overrides.get("files", {})
    options = {n: overrides[n] for n in ("device", "precision", "pair_orders") if n in overrides}
    encoding = overrides.get("encoding", run.settings.encoding)
    with configure_logging():
        predictor = Predictor(run.path, model_class=model_class, encoding=encoding, **options)
        input_files = [file for flag, file in files.items() if not flag.endswith("_out")]
        check_course_outputs(
            course.get_output_paths(files), input_files + list_data_files(predictor)
        )
        dev_scores = {}
        for name, task in predictor.tasks.items():
            dev_files = [files[f"{name}_dev"]] if f"{name}_dev" in files else task.spec.dev
            if test_file := files.get(f"{name}_test"):
                task.spec = replace(task.spec, test=(test_file,))
            max_examples = overrides.get("max_dev_examples")
            splits = {
                "dev": load_dev_split(task, dev_files, max_examples, predictor.tasks.values())
            }
            if f"{name}_test_out" in files:
                if not task.spec.test:
                    raise UserError(
                        f"{name}_test_out is set, but there is no test file; set {name}_test"
                    )
                examples = read_task_examples(task, task.spec.test, require_labels=False)
                splits["test"] = encode_inputs(task, examples)
            for split_name, split in splits.items():
                predictions = predictor.predict_split(split, task)
                if split_name == "dev":
                    dev_scores[name] = task.compute_scores(predictions, split.examples)
                if output_file := files.get(f"{name}_{split_name}_out"):
                    text = course.format_prediction_csv(name, split.examples, predictions)
                    write_text(Path(output_file), text)
        for line in format_course_lines(list(predictor.tasks.values()), dev_scores):
            log.info(line)
    return dev_scores
