"""The registry of task kinds. To add a kind, write its module and add it to `KINDS`."""

from multitask_bert.config import Settings
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.classification import Binary, Classification, MultiLabel
from multitask_bert.tasks.embedding import Embedding
from multitask_bert.tasks.losses import SEPARABLE_LOSSES, get_loss_function
from multitask_bert.tasks.pretraining.language_model import LanguageModel
from multitask_bert.tasks.pretraining.masked_lm import MaskedLM
from multitask_bert.tasks.question_answering import QuestionAnswering
from multitask_bert.tasks.regression import Regression
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.tagging import Tagging

KINDS: dict[str, type[Task]] = {
    "classification": Classification,
    "binary": Binary,
    "multi_label": MultiLabel,
    "regression": Regression,
    "embedding": Embedding,
    "tagging": Tagging,
    "question_answering": QuestionAnswering,
    "masked_lm": MaskedLM,
    "language_model": LanguageModel,
}
# The `loss` methods that add no dependence between items to that of their entry in `LOSSES`.
SEPARABLE_LOSS_METHODS = {
    *(Classification.loss, MultiLabel.loss, Regression.loss, Embedding.loss),
    *(Tagging.loss, QuestionAnswering.loss, MaskedLM.loss, LanguageModel.loss),
}


def make_task(
    spec: TaskSpec, settings: Settings, tokenizer: Tokenizer, model_max_length: int
) -> Task:
    if spec.kind not in KINDS:
        raise UserError(
            f"task {spec.name}: kind {spec.kind!r} is unknown (a custom kind requires the script "
            f"that defines it); {format_suggestion(spec.kind, KINDS)}"
        )
    return KINDS[spec.kind](spec, settings, tokenizer, model_max_length)


def is_built_in(definition: object) -> bool:
    """Return whether a class or a function is defined in this package, and not in a user's script."""
    return getattr(definition, "__module__", "").startswith(f"{__name__}.")


def is_loss_separable(task: Task) -> bool:
    """Return whether the task's loss is known to be a sum of independent terms, one per item."""
    if task.has_separable_loss is not None:
        return task.has_separable_loss
    if getattr(task.loss, "__func__", None) not in SEPARABLE_LOSS_METHODS:
        return False
    return not task.target_type or get_loss_function(task) in SEPARABLE_LOSSES
