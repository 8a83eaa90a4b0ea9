"""A from-scratch BERT that trains on many tasks at once."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multitask_bert.cli import load_command
from multitask_bert.config import add_setting
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.inference import predictor, search
from multitask_bert.inference.embedder import Embedder
from multitask_bert.runs.directory import METRICS, RunDirectory
from multitask_bert.runs.flags import TaskTables, parse_flags, to_plain_value
from multitask_bert.runs.saved_data import SavedData

__all__ = ["Embedder", "Predictor", "Run", "SearchIndex", "add_setting", "train"]


def get_model_class(model_class: type[CourseModel] | None) -> type[CourseModel]:
    """The default is the script's `MultitaskBERT`, with any edits to it."""
    from multitask_classifier import MultitaskBERT  # which imports this package

    return model_class or MultitaskBERT


class Predictor(predictor.Predictor):
    """`Predictor("runs/mine").predict(["A fine film."], task="sst")`. Several runs are an ensemble.

    `model_class` defaults to the script's `MultitaskBERT`, with any edits to it.
    """

    def __init__(
        self, *runs: str | Path, model_class: type[CourseModel] | None = None, **options: Any
    ) -> None:
        super().__init__(*runs, model_class=get_model_class(model_class), **options)


class SearchIndex(search.SearchIndex):
    """`SearchIndex("runs/mine", ["A fine film.", ...]).search(["a good movie"])`."""

    def __init__(
        self,
        model: Any,
        corpus: Any,
        *,
        model_class: type[CourseModel] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, corpus, model_class=get_model_class(model_class), **options)


class Run(Predictor):
    """A finished run: a `Predictor` with the run's `path`, `settings` and `metrics`.

    Its weights are loaded on first use, so that a grid's runs do not fill the device's memory.
    """

    def __init__(self, path: str | Path, **options: Any) -> None:
        directory = RunDirectory.open(path)
        self.path = directory.path.resolve()
        self.settings = directory.settings
        self.metrics: dict[str, Any] = directory.read_json(METRICS)
        self.pending_options: dict[str, Any] | None = options  # None once loaded

    def __getattr__(self, name: str) -> Any:
        """Python calls this for the attributes that `Predictor.__init__` has yet to set."""
        if not name.startswith("_") and (options := vars(self).get("pending_options")) is not None:
            vars(self).update(vars(Predictor(self.path, **options)), pending_options=None)
        return object.__getattribute__(self, name)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def train(
    tasks: Any = None,
    *extra_arguments: Any,
    model_class: type[CourseModel] | None = None,
    callback: Callable[[dict[str, float], int], object] | None = None,
    **settings: Any,
) -> Any:
    """Train as the command does. Return the `Run`, or a list of them for a grid.

    Args:
        tasks: What --tasks takes; a DataFrame or a list of dicts; or a dict of task-file tables by
            task name. In those tables, and in `dev` and `test`, such data can replace a path.
        callback: Called with each dict of logged metrics and its step.
        settings: The command's flags, such as `text_column="body"` or `lr=[5e-5, 1e-4]`.
    """
    if extra_arguments:
        raise UserError("train takes only `tasks` by position; name the others, as in dev=rows")
    with TemporaryDirectory() as temporary_directory:
        saved_data = SavedData(Path(temporary_directory).resolve())
        values = settings | {"tasks": tasks}
        values |= {name: saved_data.save(values.get(name)) for name in ("tasks", "dev", "test")}
        if isinstance(values["tasks"], Mapping):
            if not all(isinstance(table, Mapping) for table in tasks.values()):
                raise UserError(
                    "a dict in tasks must have a dict of task-file keys for each task; pass "
                    "columns of data as pandas.DataFrame(columns)"
                )
            values["tasks"] = TaskTables(Path("tasks"), to_plain_value(values["tasks"]))
        flags = parse_flags(values, "")
        model_class = get_model_class(model_class)
        with saved_data.translate_errors():
            directories = load_command("train").train_flags(
                flags, model_class, callback, saved_data=saved_data
            )
    runs = []
    for directory in directories:
        run_settings = RunDirectory.open(directory).settings
        options = {name: getattr(run_settings, name) for name in ("device", "precision")}
        runs.append(Run(directory, model_class=model_class, **options))
    return runs if len(runs) > 1 else runs[0]
