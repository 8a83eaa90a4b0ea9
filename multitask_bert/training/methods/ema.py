"""An exponential moving average of the weights. Evaluation and the saved model use the average."""

from torch import Tensor


class ExponentialMovingAverage:
    def __init__(self, weights: Tensor, decay: float) -> None:
        self.weights = weights
        self.decay = decay
        self.average = weights.clone()

    def get_update_weight(self, step: int) -> float:
        """Bias-corrected as in Adam, so that the initial weights do not contribute."""
        return (1 - self.decay) / (1 - self.decay ** (step + 1))

    def update(self, update_weight: Tensor) -> None:
        self.average.lerp_(self.weights, update_weight)

    def swap(self) -> None:
        previous_weights = self.weights.clone()
        self.weights.copy_(self.average)
        self.average.copy_(previous_weights)
