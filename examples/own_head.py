"""A head and a loss of your own for `sst`: ordinal regression over its five ordered classes.

python3 examples/own_head.py --option finetune --tasks sst
python3 examples/own_head.py predict RUN --text "A fine film."
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the checkout

import torch
import torch.nn.functional as F
from torch import nn

from multitask_bert.__main__ import main
from multitask_bert.tasks import KINDS, pooling
from multitask_bert.tasks.base import Head
from multitask_bert.tasks.classification import Classification
from multitask_bert.tasks.spec import BUILT_IN, TaskSpec


class OrdinalHead(Head):
    """One score on a line. A class's logit falls with the distance from its place."""

    storable = True  # with --option pretrain, compute `features` once

    def __init__(self, hidden, classes):
        super().__init__()
        self.output = nn.Linear(hidden, 1)
        self.places = nn.Parameter(torch.linspace(-2, 2, classes))

    def features(self, states, batch):
        return pooling.mean(states[-1], batch.tokens)

    def forward(self, features):
        return -(self.output(features) - self.places).square()


class Ordinal(Classification):
    def make_head(self, encoder):
        return OrdinalHead(encoder.config.hidden_size, self.outputs)

    def loss(self, outputs, batch):
        """The earth mover's distance, squared: a near miss costs less than a far one."""
        gap = outputs.softmax(1) - F.one_hot(batch.targets, self.outputs)
        return gap.cumsum(1).square().sum(), len(outputs)


KINDS["ordinal"] = Ordinal
BUILT_IN["sst"] = TaskSpec(**vars(BUILT_IN["sst"]) | {"kind": "ordinal"})

if __name__ == "__main__":
    main()
