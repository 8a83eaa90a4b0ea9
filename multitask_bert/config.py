"""Every setting of a run, declared once. Flags, help and checks are derived from this."""

import codecs
import re
from dataclasses import Field as DataclassField
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, FiniteFloat

from multitask_bert.errors import UserError
from multitask_bert.validation import validate_value

# Settings that are None, unless given, until the run has read its data or its encoder.
DATA_DEPENDENT = ("batch_size", "epochs")
ENCODER_DEPENDENT = ("lr", "layer_decay", "pooling")  # when fine-tuning with the default recipe
FINE_TUNE_MODES = {"last-linear-layer": "pretrain", "full-model": "finetune"}  # 2024's --option
# The flags that describe a data file in --tasks. A run stores them as tasks, and not as settings.
COLUMN_FLAGS = {
    "text_column": ("NAME", "a data file's text column, or two for a pair; a+b joins two columns"),
    "label_column": ("NAME", "its label columns, one task each; NAME:KIND sets the task's kind"),
    "dev": ("FILE", "its dev data (default: a tenth of it is held out)"),
    "test": ("FILE", "its test data, which is predicted"),
}
CUSTOM_SETTINGS: dict[str, DataclassField[Any]] = {}  # see `add_setting`

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]
Coefficient = Annotated[float, Field(ge=0, lt=1000)]
Pooling = Literal["mean_cls", "mean", "cls"]
LrSchedule = Literal["linear", "cosine", "constant"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


class ByOption(NamedTuple):
    """A default that depends on --option."""

    pretrain: Any
    finetune: Any


def declare_setting(
    default: Any,
    group: str,
    help: str,
    *,
    grid: bool | None = None,
    resumable: bool = False,
    affects_scores: bool = True,
    **defaults: Any,
) -> Any:
    """Declare a setting. Its annotation says which values are valid.

    Args:
        grid: Several values make a grid. By default, those of a scalar that affects the scores.
        resumable: It may change on --resume, as it changes no more than rounding and dropout masks.
        affects_scores: `compare` lists it as a difference. False where a fingerprint covers it.
        defaults: `baseline` and `scratch`, its defaults under those flags.
    """
    if grid is None:
        grid = affects_scores and default != ()
    metadata = {"default": default, "group": group, "help": help, "grid": grid, **defaults}
    metadata |= {"resumable": resumable, "affects_scores": affects_scores}
    is_conditional = isinstance(default, ByOption) or bool(defaults)
    return field(default=None if is_conditional else default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    # fmt: off
    option: Literal["pretrain", "finetune"] = declare_setting("pretrain", "model",
        "pretrain freezes the pretrained encoder and trains only the heads; finetune trains "
        "everything, and is also the option for self-supervised pre-training")
    model: str = declare_setting("bert-base-uncased", "model",
        "hub name, local directory or earlier run")
    scratch: str | None = declare_setting(None, "model",
        "start from random weights, keeping only --model's tokenizer: bert-LAYERSxHIDDEN, such as "
        "bert-4x256, or elmo-2x512")
    recipe: Literal["default", "baseline"] = declare_setting("default", "model",
        "baseline is the course's reference model: pooled outputs into one linear layer, at a "
        "constant learning rate")
    pair_encoding: Literal["joint", "concat"] = declare_setting("joint", "model",
        "joint reads a pair as one input; concat encodes each text alone", baseline="concat")
    pooling: Pooling = declare_setting(ByOption("mean", None), "model",
        "a fine-tuned head's sentence vector: the layer-normalized sum of the token mean and a "
        "sixteenth of [CLS], the mean, or [CLS]; transformers can load mean_cls and cls (default: "
        "follows the encoder)", baseline="cls")
    pair_orders: Literal["one", "both"] = declare_setting(ByOption("one", "both"), "model",
        "both predicts a symmetric pair as the mean over its two orders; one reads it as given, in "
        "half the time", baseline="one")
    hidden_dropout_prob: Fraction = declare_setting(ByOption(0.3, 0.1), "model",
        "dropout in the heads; the encoder keeps its checkpoint's", baseline=0.3)

    tasks: str = declare_setting("sst,para,sts", "data",
        "built-in tasks, .toml task files or a data file, with commas", affects_scores=False)
    data_dir: str | None = declare_setting(None, "data",
        "directory with the course's file names (default: data, or else the bundled sample)",
        affects_scores=False)
    encoding: str | None = declare_setting(None, "data",
        "encoding of the files (default: detected)", affects_scores=False)
    max_train_examples: Count | None = declare_setting(None, "data", "per task, a seeded sample")
    max_dev_examples: Count | None = declare_setting(None, "data",
        "per task, a seeded sample; test files are then not predicted", affects_scores=False)
    max_length: Annotated[int, Field(ge=16)] | None = declare_setting(None, "data",
        "truncate texts to this many tokens, in tasks without their own max_length (default: read "
        "all of a text, in windows)")
    files: dict[str, str] = field(default_factory=dict)  # the course's file flags, such as sst_dev
    # These have no flag. The other values reproduce the data of a format 1 run.
    dev_split: Literal["per_run", "per_task"] = "per_run"
    exclude_overlap: bool = True  # leave dev and test examples out of training
    use_windows: bool = True  # read a long text in windows, and do not truncate it
    best_per_head: bool = True  # in a frozen run, each head keeps its own best checkpoint
    custom: dict[str, Any] = field(default_factory=dict)  # the values of `add_setting`'s settings

    epochs: Count | None = declare_setting(None, "training",
        "an epoch has as many examples as all training sets together (default: 10 for pretrain, 3 "
        "for finetune, and up to 20 to fine-tune on a small set)")
    lr: Annotated[float, Field(gt=0, lt=10)] = declare_setting(ByOption(2e-4, None), "training",
        "peak learning rate (default: 0.0002 for pretrain; follows the encoder for finetune)",
        baseline=ByOption(1e-3, 1e-5), scratch=1e-3)
    schedule: LrSchedule = declare_setting("linear", "training",
        "the learning rate after the warm-up: a decay to 0, or constant", baseline="constant")
    warmup_ratio: Fraction = declare_setting(0.08, "training",
        "fraction of the steps in which the learning rate rises to its peak", baseline=0.0)
    batch_size: Count | None = declare_setting(None, "training",
        "examples per step, over all processes (default: 64 for pretrain, 32 for finetune, and "
        "up to 128 to fine-tune on a large set of short texts)")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = declare_setting(11711, "training",
        "random seed", grid=True, affects_scores=False)
    max_steps: Count | None = declare_setting(None, "training", "limit on the number of steps")
    grad_accum: Count = declare_setting(1, "training",
        "split each batch into this many micro-batches, to save memory", resumable=True)
    eval_every: Count | None = declare_setting(None, "training",
        "evaluate on dev every N steps and at the end (default: after each epoch)")
    patience: Count | None = declare_setting(None, "training",
        "stop after N dev evaluations without a new best (in a frozen run, of any head)")
    weight_decay: Coefficient = declare_setting(0.01, "training",
        "AdamW's decay; none on biases and norms", baseline=0.0)
    max_grad_norm: Coefficient = declare_setting(1.0, "training",
        "clip the gradient to this norm; 0 disables clipping")
    label_smoothing: Fraction = declare_setting(0.0, "training",
        "fraction of each class label's probability that is spread evenly over the classes")
    frozen_layers: Annotated[int, Field(ge=0)] = declare_setting(0, "training",
        "fine-tune without training the lowest N layers and the embeddings")

    sampling: str = declare_setting(ByOption("proportional", "late_annealed"), "methods",
        "how tasks share the examples: proportional (by size), temperature (by its square root), "
        "annealed (from by size to nearly evenly), late_annealed (evenly only toward the end), "
        "round_robin (evenly), or a script's own sampler",
        baseline=ByOption("proportional", "temperature"))
    task_batches: Literal["mixed", "single"] = declare_setting(ByOption("single", "mixed"), "methods",
        "mixed batches hold every task, in one encoder pass; single ones hold one task",
        baseline="single")
    layer_decay: Annotated[float, Field(gt=0, lt=2)] = declare_setting(ByOption(0.9, None),
        "methods", "each layer's learning rate over that of the layer above (default: follows the "
        "encoder)", baseline=1.0, scratch=1.0)
    loss_weights: Literal["fixed", "uncertainty"] = declare_setting("fixed", "methods",
        "each task's `weight`, or that times a learned one")
    pcgrad: bool = declare_setting(False, "methods",
        "take a batch of every task in each step, and project conflicting gradients apart")
    smart: Coefficient = declare_setting(0.0, "methods", "weight of SMART's regularizer")
    lora_rank: Annotated[int, Field(ge=0, lt=4096)] = declare_setting(0, "methods",
        "train changes of this rank in place of the encoder's weights")
    weight_average: Fraction = declare_setting(0.0, "methods",
        "evaluate and save a moving average of the weights with this decay")
    teacher: tuple[str, ...] = declare_setting((), "methods",
        "distill these finished runs, or their ensemble, into --model")

    run_dir: str | None = declare_setting(None, "run",
        "the run's directory (default: a new one under runs)", affects_scores=False)
    name: str | None = declare_setting(None, "run",
        "the run's label in comparisons", affects_scores=False)
    tensorboard: bool = declare_setting(False, "run",
        "also log to the run's tensorboard directory", affects_scores=False)
    save_minutes: NonNegative = declare_setting(10.0, "run",
        "time between checkpoints for --resume", resumable=True, affects_scores=False)
    cache_gb: NonNegative = declare_setting(20.0, "run",
        "disk space for the frozen features and token ids that later runs reuse", resumable=True,
        affects_scores=False)

    device: str = declare_setting("auto", "hardware",
        "auto, cpu, mps, cuda or cuda:N", resumable=True, affects_scores=False)
    use_gpu: bool = declare_setting(False, "hardware",
        "make a missing GPU an error", resumable=True, affects_scores=False)
    precision: Precision = declare_setting("auto", "hardware",
        "dtype of the encoder's matrix multiplications; int8 is for prediction and frozen encoders",
        resumable=True)
    cuda_graphs: bool = declare_setting(True, "hardware",
        "on CUDA, replay the training step as CUDA graphs", resumable=True, affects_scores=False)
    # fmt: on

    def __post_init__(self) -> None:
        if self.pcgrad:
            if self.task_batches == "mixed":
                raise UserError(
                    "--pcgrad needs each task's gradient; leave out --task_batches mixed"
                )
            object.__setattr__(self, "task_batches", "single")
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is None:
                value = self.get_default(setting.metadata)
            if value is not None:
                value = validate_value(f"--{setting.name}", value, setting.type)
            object.__setattr__(self, setting.name, value)
        custom_defaults = {name: setting.default for name, setting in CUSTOM_SETTINGS.items()}
        object.__setattr__(self, "custom", custom_defaults | self.custom)
        self.check_combinations()

    def get_default(self, metadata: Any) -> Any:
        default = metadata["default"]
        if self.baseline:
            default = metadata.get("baseline", default)
        elif self.scratch:
            default = metadata.get("scratch", default)
        return getattr(default, self.option) if isinstance(default, ByOption) else default

    def check_combinations(self) -> None:
        if self.baseline and (self.pair_encoding, self.pooling) != ("concat", "cls"):
            raise UserError(
                f"--recipe baseline cannot have --pair_encoding {self.pair_encoding} with "
                f"--pooling {self.pooling}; leave both out"
            )
        for name in ("scratch", "smart", "lora_rank"):
            if getattr(self, name) and self.frozen:
                raise UserError(
                    f"--{name} trains the encoder, which --option pretrain freezes; use --option finetune"
                )
        if self.frozen and self.pair_orders == "both":
            raise UserError(
                "--pair_orders both is for --option finetune; a frozen run encodes one order"
            )
        if self.frozen and (self.pcgrad or self.loss_weights != "fixed"):
            raise UserError(
                "--pcgrad and --loss_weights balance a shared encoder; use --option finetune"
            )
        if self.scratch and (self.scratch_shape[2] % 64 or self.lora_rank):
            raise UserError(
                f"--scratch {self.scratch} needs a hidden size that is a multiple of 64, and no --lora_rank"
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown; try utf-8 or cp1252") from None

    @property
    def scratch_shape(self) -> tuple[str, int, int]:
        if not (
            match := re.fullmatch(r"(bert|elmo)-([1-9]\d?)x([1-9]\d{1,3})", self.scratch or "")
        ):
            raise UserError(
                f"--scratch cannot be {self.scratch!r}; give one such as bert-4x256 or elmo-2x512"
            )
        return match[1], int(match[2]), int(match[3])

    @property
    def frozen(self) -> bool:
        return self.option == "pretrain"

    @property
    def baseline(self) -> bool:
        return self.recipe == "baseline"


def get_setting_fields() -> dict[str, DataclassField[Any]]:
    """Return the settings that have a flag, including a script's own."""
    declared = {setting.name: setting for setting in fields(Settings) if setting.metadata}
    return declared | CUSTOM_SETTINGS


def add_setting(name: str, default: bool | float | str, help: str = "") -> None:
    """Add the training flag `--name`, of the type of `default`. Read it as `settings.custom[name]`.

    Like any setting, it is stored with the run, shown by `compare`, and can make a grid.
    """
    reserved_names = {setting.name for setting in fields(Settings)} | COLUMN_FLAGS.keys()
    reserved_names |= {"config", "resume", "fine_tune_mode", "help", "callback", "model_class"}
    if not str(name).isidentifier() or name in reserved_names:
        raise UserError(f"a setting cannot be named {name!r}; use an identifier that no flag has")
    if type(default) not in (bool, int, float, str):
        raise UserError(
            f"the default of {name} cannot be {default!r:.60}; use a bool, int, float or str"
        )
    setting = declare_setting(default, "the script's own", help.replace("%", "%%"))
    setting.name = name
    setting.type = FiniteFloat if type(default) is float else type(default)
    CUSTOM_SETTINGS[name] = setting


def select_settings(**metadata: Any) -> set[str]:
    """Return the names of the settings that were declared with these values."""
    return {s.name for s in fields(Settings) if metadata.items() <= s.metadata.items()}
