"""Train one BERT on several tasks, score the dev sets and predict the test sets.

With no flags: sentiment (SST-5), paraphrase (Quora) and similarity (STS-B), on a frozen encoder.

Other commands, each with its own --help:
  download    fetch the course data into data/
  evaluate    score a run on dev files
  predict     label a file or a text
  embed       turn texts into vectors
  search      find a text's nearest rows in a file, or its duplicates
  compare     put runs side by side
  export      write a Hugging Face, sentence-transformers or ONNX model
  submit      write the course's prediction files and an archive of the source
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from multitask_bert import cli
from multitask_bert.course_model import CourseModel


class MultitaskBERT(CourseModel):
    """The course's model. Edit or override a method below: training, dev scores and `predict` use it.

    Unedited methods run as faster equivalents on packed tokens. docs/students.md has worked edits.
    Inputs are padded [B, L] tensors, and each text is `[CLS] text [SEP] [PAD] ...`.
    """

    def __init__(self, config: Any) -> None:
        """`config` has the flags as attributes, and `hidden_size`. Layers added here are trained."""
        super().__init__(config)  # sets self.bert
        # With --option finetune, each head is Linear, tanh, Dropout, Linear. See tasks/heads.py.
        self.sentiment_head: nn.Module = self.get_default_head("sst")  # to 5 logits
        self.paraphrase_head: nn.Module = self.get_default_head("para")  # to 1 logit
        self.similarity_head: nn.Module = self.get_default_head("sts")  # to 1 score

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return one embedding per sequence, [B, hidden_size]."""
        outputs = self.bert(input_ids, attention_mask, self.get_token_type_ids(input_ids))
        hidden_states = outputs["last_hidden_state"]  # [B, L, hidden_size], zero at padding
        if self.settings.recipe == "baseline":
            return outputs["pooler_output"]
        if self.settings.pooling == "cls":
            return hidden_states[:, 0]
        mean = hidden_states.sum(1) / attention_mask.sum(1, keepdim=True)
        if self.settings.pooling == "mean":
            return mean
        # mean_cls, the default: a variant of the mean that can be exported to transformers.
        return F.layer_norm(mean + hidden_states[:, 0] / 16, mean.shape[1:], eps=1e-12)

    def predict_sentiment(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the logits of the five classes, [B, 5]."""
        features = self.embed_texts(self.sentiment_head, input_ids, attention_mask)
        return self.sentiment_head(features)

    def predict_paraphrase(
        self,
        input_ids_1: Tensor,
        attention_mask_1: Tensor,
        input_ids_2: Tensor,
        attention_mask_2: Tensor,
    ) -> Tensor:
        """Return the logit of being paraphrases, [B, 1] or [B]."""
        inputs = input_ids_1, attention_mask_1, input_ids_2, attention_mask_2
        return self.paraphrase_head(self.embed_texts(self.paraphrase_head, *inputs))

    def predict_similarity(
        self,
        input_ids_1: Tensor,
        attention_mask_1: Tensor,
        input_ids_2: Tensor,
        attention_mask_2: Tensor,
    ) -> Tensor:
        """Return the similarity from 0 to 5, [B, 1] or [B]."""
        inputs = input_ids_1, attention_mask_1, input_ids_2, attention_mask_2
        return self.similarity_head(self.embed_texts(self.similarity_head, *inputs))

    def embed_texts(self, head: nn.Module, *inputs: Tensor) -> Tensor:
        """Return the input of `head`, from the ids and the mask of one text or of two."""
        if self.has_own_pooling(head):  # a frozen run's default head reads several layers
            return self.extract_head_features(head, *inputs)
        if len(inputs) == 2:
            return self.forward(*inputs)
        if self.settings.pair_encoding == "joint":  # [CLS] first [SEP] second [SEP]
            return self.forward(*self.join_pair(*inputs))
        first = self.forward(*inputs[:2])
        second = self.forward(*inputs[2:])
        if self.settings.recipe == "baseline":
            return torch.cat([first, second], dim=1)
        return torch.cat([first, second, (first - second).abs(), first * second], dim=1)

    def compute_sentiment_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss, for logits [B, 5] and integer labels [B]."""
        return F.cross_entropy(logits, labels)

    def compute_paraphrase_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss, for logits [B] and labels [B] of 0 or 1."""
        return F.binary_cross_entropy_with_logits(logits, labels.float())

    def compute_similarity_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss, for scores [B] and labels [B] from 0 to 5."""
        return F.mse_loss(scores, labels) / self.get_label_variance("sts")


def get_args(arguments: Sequence[str] | None = None) -> Namespace:
    """Parse the training flags. The result has only those that were given."""
    return cli.load_command("train").parse_arguments(arguments, description=__doc__)


def train_multitask(
    args: Namespace,
    model_class: type[CourseModel] | None = None,
    callback: Callable[[dict[str, float], int], object] | None = None,
) -> None:
    """Train, keep the best weights, and predict dev and test. Sets `args.run_dir` to the run.

    `callback` receives the logged metrics and their step.
    """
    cli.load_command("train").train(args, model_class or MultitaskBERT, callback)


def test_multitask(args: Namespace, model_class: type[CourseModel] | None = None) -> dict[str, Any]:
    """Load the run in `args.run_dir`, write its dev and test predictions, and return its dev scores."""
    return cli.load_command("test").test(args, model_class or MultitaskBERT)


def main(
    arguments: Sequence[str] | None = None, model_class: type[CourseModel] | None = None
) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with cli.exit_on_error():
        if arguments and arguments[0] in cli.COMMANDS:
            cli.load_command(arguments[0]).main(arguments[1:], model_class or MultitaskBERT)
        else:
            train_multitask(get_args(arguments), model_class)


if __name__ == "__main__":
    main()
