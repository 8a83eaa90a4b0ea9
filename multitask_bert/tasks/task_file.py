"""--tasks to task specifications: built-in names, and users' TOML files."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictStr

from datasets import fold_label, normalize_label, open_text
from multitask_bert.config import Pooling, Settings
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.losses import LOSSES
from multitask_bert.tasks.sentence import SentenceTask
from multitask_bert.tasks.spec import BUILT_IN, SPLITS, TaskSpec
from multitask_bert.validation import validate_value


def wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def normalize_labels(labels: tuple[Any, ...]) -> tuple[str, ...]:
    names = tuple(map(normalize_label, labels))
    if len(set(map(fold_label, names))) < len(names):
        raise ValueError("a label is repeated")
    return names


def check_increasing(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the bounds are not increasing")
    return bounds


OneOrMore = BeforeValidator(wrap_in_list)
Number = Annotated[float, Field(strict=True, gt=-1e30, lt=1e30)]
Weight = Annotated[float, Field(strict=True, gt=0, lt=1e30)]
Position = Annotated[int, Field(strict=True, ge=0)]
Column = Annotated[StrictStr | Position, Field(description="a column name, or a position from 0")]
Paths = Annotated[
    tuple[StrictStr, ...], Field(min_length=1, description="a path or a list of paths"), OneOrMore
]
KEY_TYPES: dict[str, Any] = {
    "kind": StrictStr,
    "train": Paths,
    "dev": Paths,
    "test": Paths,
    "unlabeled": Paths,
    "text": Annotated[
        tuple[StrictStr, ...] | tuple[Position, ...],
        Field(
            min_length=1, max_length=2, description="one or two column names, or positions from 0"
        ),
        OneOrMore,
    ],
    "label": Column,
    "labels": Annotated[
        tuple[Any, ...],
        Field(
            min_length=2,
            description="two or more different classes, ignoring case (the column is `label`)",
        ),
        AfterValidator(normalize_labels),
    ],
    "range": Annotated[
        tuple[Number, Number],
        Field(description="[lowest, highest]"),
        AfterValidator(check_increasing),
    ],
    "weight": Annotated[Weight, Field(description="a number above 0")],
    "class_weights": Annotated[
        dict[str, Weight] | Literal["balanced"],
        Field(description='a table of numbers above 0, or "balanced"'),
    ],
    "metric": StrictStr,
    "dev_fraction": Annotated[
        float, Field(strict=True, gt=0, lt=1, description="a number above 0 and below 1")
    ],
    "group": Column,
    "max_length": Annotated[
        int, Field(strict=True, ge=16, description="an integer of at least 16")
    ],
    "symmetric": StrictBool,
    "pair_encoding": Settings.__annotations__["pair_encoding"],
    "pooling": Pooling,
}
SENTENCE_KEYS = {"pair_encoding", "pooling"}  # for a `SentenceTask`, or if in `Task.keys`
KIND_SPECIFIC_KEYS = {"label", "labels", "class_weights", "range", "symmetric"}  # see `Task.keys`


def load_task_specs(tasks: str) -> list[TaskSpec]:
    """Return the specifications that --tasks names."""
    specs = []
    for entry in filter(None, map(str.strip, tasks.split(","))):
        if entry.lower().endswith(".toml"):
            specs += read_task_file(Path(entry))
        elif entry in BUILT_IN:
            specs.append(BUILT_IN[entry])
        else:
            hint = format_suggestion(entry, BUILT_IN)
            raise UserError(f"--tasks: {entry!r} is not built in or a .toml file; {hint}")
    if not specs or len({spec.name.casefold() for spec in specs}) < len(specs):
        raise UserError(f"--tasks {tasks!r} must name one or more tasks, each once")
    return specs


def read_task_file(path: Path) -> list[TaskSpec]:
    try:
        with open_text(path) as file:
            document = tomllib.loads(file.read())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}; correct it, and write paths with /"
        ) from None
    tables = document.get("tasks")
    if set(document) != {"tasks"} or not isinstance(tables, dict):
        raise UserError(
            f"{path} must hold only [tasks.NAME] tables, but has {list(document)!s:.80}; "
            "see docs/tasks.md, or pass a file of flags with --config"
        )
    return [parse_task(path, name, table) for name, table in tables.items()]


def get_key_types(kind: str | None) -> dict[str, Any]:
    """Return the type of each key that a task of `kind` may have."""
    if kind is None:
        return KEY_TYPES
    task_class = KINDS[kind]
    unused_keys = KIND_SPECIFIC_KEYS - set(task_class.keys)
    if not issubclass(task_class, SentenceTask):
        unused_keys |= SENTENCE_KEYS - set(task_class.keys)
    key_types = {key: value for key, value in KEY_TYPES.items() if key not in unused_keys}
    if loss_names := tuple(LOSSES.get(task_class.target_type, ())):
        key_types["loss"] = Literal[loss_names]
    return key_types | task_class.options


def parse_task(path: Path, name: str, table: Any) -> TaskSpec:
    location = f"{path}, [tasks.{name}]"
    if not re.fullmatch(r"[\w-]{1,64}", name) or not isinstance(table, dict):
        raise UserError(f"{location}: a task is a table, named with letters, digits, _ and -")
    kind = table.get("kind", BUILT_IN[name].kind if name in BUILT_IN else None)
    if kind is not None and str(kind) not in KINDS:
        raise UserError(
            f"{location}: kind {kind!r} is unknown; {format_suggestion(str(kind), KINDS)}"
        )
    key_types = get_key_types(kind)
    values: dict[str, Any] = {"options": {}}
    for key, raw_value in table.items():
        if key not in key_types:
            raise UserError(f"{location}: unknown key {key!r}; {format_suggestion(key, key_types)}")
        if any(isinstance(item, str) and not item.strip() for item in wrap_in_list(raw_value)):
            raise UserError(
                f"{location}: {key} cannot be {raw_value!r:.80}; replace or remove the empty string"
            )
        value = validate_value(f"{location}: {key}", raw_value, key_types[key])
        if key in SPLITS:
            value = tuple(str(path.parent / Path(file).expanduser()) for file in value)
        elif key == "unlabeled":
            value = tuple(str((path.parent / Path(file).expanduser()).resolve()) for file in value)
        elif isinstance(value, Path):
            value = str((path.parent / value.expanduser()).resolve())
        if key in KEY_TYPES:
            values[key] = value
        else:
            values["options"][key] = value
    if name in BUILT_IN and not {"kind", "train"} <= values.keys():
        return replace(BUILT_IN[name], **values)
    if "kind" not in values or not values.keys() & {"train", "dev"}:
        raise UserError(f"{location}: add `{'train' if 'kind' in values else 'kind'}`")
    return TaskSpec(name=name, **values)
