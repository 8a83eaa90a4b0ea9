"""Optional logging to TensorBoard."""

from importlib.util import find_spec

from multitask_bert.errors import UserError
from multitask_bert.runs.directory import RunDirectory


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise UserError(
            "--tensorboard requires the tensorboard package; run `pip install tensorboard`"
        )


class TensorBoardLogger:
    def __init__(self, run: RunDirectory, enabled: bool, step: int) -> None:
        self.writer = None
        if enabled and run.is_writable:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(run.path / "tensorboard", purge_step=step + 1)

    def add_scalars(self, metrics: dict[str, float], step: int) -> None:
        if self.writer:
            for name, value in metrics.items():
                self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            self.writer = None
