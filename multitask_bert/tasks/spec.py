"""`TaskSpec`, and the specs of the three built-in tasks."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from datasets import QUORA, SST, STS, Column, Schema

SPLITS = ("train", "dev", "test")


@dataclass(frozen=True, kw_only=True)
class TaskSpec(Schema):
    name: str
    kind: str
    train: tuple[str, ...] = ()
    dev: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    unlabeled: tuple[str, ...] = ()  # files that --teacher labels
    weight: float = 1.0
    class_weights: dict[str, float] | Literal["balanced"] = field(default_factory=dict)
    metric: str | None = None  # selects the best checkpoint; None means the kind's `Task.score`
    dev_fraction: float | None = None  # held out if `dev` is empty; None means `DEV_FRACTION`
    group: Column | None = None  # rows with equal values in this column stay in one split
    max_length: int | None = None
    pair_encoding: str | None = None  # None follows the setting, as for `pooling`
    pooling: str | None = None
    symmetric: bool = False  # the label does not depend on the order of a pair's texts
    options: dict[str, Any] = field(default_factory=dict)  # kind-specific keys
    learned: dict[str, Any] = field(default_factory=dict)  # label statistics from `Task.fit`

    @property
    def files(self) -> tuple[str, ...]:
        return self.train + self.dev + self.test + self.unlabeled

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TaskSpec":
        tuple_fields: dict[str, Any] = {
            key: tuple(value) for key, value in values.items() if isinstance(value, list)
        }
        return cls(**values | tuple_fields)


BUILT_IN = {
    "sst": TaskSpec(name="sst", kind="classification", **asdict(SST)),
    "para": TaskSpec(name="para", kind="binary", symmetric=True, **asdict(QUORA)),
    "sts": TaskSpec(name="sts", kind="regression", symmetric=True, **asdict(STS)),
}
