"""The device tensors that a step modifies: weights, gradients, moments, step counts, loss scale."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from multitask_bert.backends.cpu_memory import release_memory
from multitask_bert.backends.flat_parameters import FlatParameters
from multitask_bert.model import MultitaskModel, copy_weights
from multitask_bert.tasks.heads import ScaledLinear
from multitask_bert.training.methods import lora, uncertainty
from multitask_bert.training.methods.ema import ExponentialMovingAverage
from optimizer import AdamW

HEAD_LR_MULTIPLIER = 5.0  # of a new output layer, relative to the pretrained top layer
INITIAL_FP16_LOSS_SCALE = 2.0**14  # fp16 gradients underflow unless the loss is scaled up


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that share a learning rate, a weight decay and a step count."""

    owner: str  # a module that can be idle in a step, such as a head
    lr: float
    weight_decay: float


def group_model_parameters(model: MultitaskModel) -> Iterator[tuple[str, Tensor, str, float]]:
    """Yield each parameter's name, tensor, owner and peak learning rate.

    The learning rate decays by `layer_decay` per layer, from the top (Howard and Ruder, 2018).
    """
    settings = model.settings
    encoder = model.bert
    lr_factors: dict[nn.Module, float] = {}
    for depth, module in enumerate(reversed([encoder.embeddings, *encoder.layers])):
        lr_factors |= dict.fromkeys(module.modules(), settings.layer_decay**depth)
    if not (settings.frozen or settings.baseline or settings.scratch):
        for name, module in model.heads.named_modules():
            if isinstance(module, ScaledLinear) or name.endswith(".output"):
                lr_factors |= dict.fromkeys(module.modules(), HEAD_LR_MULTIPLIER)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            module = model.get_submodule(name.rpartition(".")[0])
            owner = ".".join(name.split(".")[:2])
            yield name, parameter, owner, settings.lr * lr_factors.get(module, 1.0)


class TrainingState:
    def __init__(self, model: MultitaskModel) -> None:
        self.model = model
        settings = model.settings
        runtime = model.runtime
        if settings.frozen_layers:  # autograd then ends the backward pass above them
            for module in [model.bert.embeddings, *model.bert.layers[: settings.frozen_layers]]:
                module.requires_grad_(False)
        self.lora = lora.LoRA(model, settings.lora_rank) if settings.lora_rank else None
        self.log_variances: dict[str, Tensor] = {}
        if settings.loss_weights == "uncertainty":
            for task in model.tasks:
                self.log_variances[task] = torch.zeros((), device=runtime.device).requires_grad_()

        self.groups: dict[ParameterGroup, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter, owner, lr in self.iterate_parameters():
            weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            self.groups[ParameterGroup(owner, lr, weight_decay)][name] = parameter
        has_cast_copy = runtime.use_cuda_modules and runtime.dtype != torch.float32
        self.flat = FlatParameters(
            list(self.groups.values()), runtime.dtype if has_cast_copy else None
        )

        self.peak_lrs = torch.tensor([group.lr for group in self.groups], device=runtime.device)
        self.lrs = self.peak_lrs.clone()
        self.step_counts = torch.zeros_like(self.lrs)
        self.moments = {key: torch.zeros_like(self.flat.weights) for key in ("m", "v")}
        self.optimizer = self.build_optimizer()
        initial_scale = INITIAL_FP16_LOSS_SCALE if runtime.precision == "fp16" else 1.0
        self.loss_scale = torch.full((), initial_scale, device=runtime.device)
        self.ema = None
        if settings.weight_average:
            self.ema = ExponentialMovingAverage(self.flat.weights, settings.weight_average)

    def iterate_parameters(self) -> Iterator[tuple[str, Tensor, str, float]]:
        yield from group_model_parameters(self.model)
        for task, log_variance in self.log_variances.items():
            yield f"log_variances.{task}", log_variance, f"log_variances.{task}", uncertainty.LR
        if self.lora:
            for name, parameter in self.lora.adapters.named_parameters("lora"):
                yield name, parameter, "lora", self.model.settings.lr * lora.LR_MULTIPLIER

    def build_optimizer(self) -> AdamW:
        optimizer_class = AdamW
        if self.model.runtime.use_triton:
            from multitask_bert.backends.triton_adamw import TritonAdamW

            optimizer_class = TritonAdamW
        segments = self.flat.segments
        optimizer = optimizer_class(
            {"params": [segment], "lr": lr, "weight_decay": group.weight_decay}
            for segment, lr, group in zip(segments, self.lrs, self.groups, strict=True)
        )
        for index, segment in enumerate(segments):
            optimizer.state[segment]["t"] = self.step_counts[index]
            for key, moment in self.moments.items():
                optimizer.state[segment][key] = moment.split(self.flat.segment_sizes)[index]
        return optimizer

    def exclude_idle_heads(self, idle_tasks: Iterable[str]) -> None:
        idle_owners = {f"heads.task_{task}" for task in idle_tasks}
        self.flat.select_groups([group.owner not in idle_owners for group in self.groups])

    def get_updated_tensors(self) -> list[Tensor]:
        """Return the buffers that an optimizer step changes. torch's kernel unscales `gradients`."""
        tensors = [self.flat.weights, *self.moments.values(), self.step_counts, self.loss_scale]
        if not self.model.runtime.use_triton:
            tensors.append(self.flat.gradients)
        if self.flat.cast_weights is not None:
            tensors.append(self.flat.cast_weights)
        if self.ema:
            tensors.append(self.ema.average)
        return tensors

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Swap in the weights that are evaluated and saved: the EMA's, if there is one."""
        self.swap_ema_weights()
        try:
            yield
        finally:
            self.swap_ema_weights()

    def swap_ema_weights(self) -> None:
        if self.ema:
            self.ema.swap()
            self.flat.mark_modified()

    def get_model_weights(self) -> dict[str, Tensor]:
        """Return the contents of model.safetensors."""
        weights = self.model.get_saved_tensors()
        if not self.model.settings.frozen:  # also the encoder's parameters that were left frozen
            weights |= self.model.bert.state_dict(prefix="bert.")
        return weights | (self.lora.get_merged_weights() if self.lora else {})

    def finish_training(self) -> None:
        """Free the optimizer's memory and detach the adapters."""
        for tensor in self.moments.values():
            tensor.untyped_storage().resize_(0)
        self.flat.release_buffers()
        release_memory()
        if self.lora:
            self.lora.remove()

    def get_weight_tensors(self) -> dict[str, Tensor]:
        averages = self.flat.view_by_name(self.ema.average) if self.ema else {}
        tensors = self.model.get_saved_tensors() | self.flat.parameters
        return tensors | {f"mean/{name}": average for name, average in averages.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state that the next step depends on, keyed by parameter and not by flat offset."""
        state = self.get_weight_tensors()
        state[f"loss_scale/{self.model.runtime.precision}"] = self.loss_scale
        for key, moment in self.moments.items():
            for name, view in self.flat.view_by_name(moment).items():
                state[f"{key}/{name}"] = view
        for step_count, parameters in zip(self.step_counts, self.groups.values(), strict=True):
            state |= {f"t/{name}": step_count.clone() for name in parameters}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A parameter that never had a gradient may have no moments in `state`."""
        copy_weights(state, self.get_weight_tensors())
        self.flat.mark_modified()
        scale_key = f"loss_scale/{self.model.runtime.precision}"
        self.loss_scale.copy_(state.get(scale_key, self.loss_scale))
        for key, moment in self.moments.items():
            for name, view in self.flat.view_by_name(moment).items():
                view.copy_(state.get(f"{key}/{name}", view))
        for index, parameters in enumerate(self.groups.values()):
            self.step_counts[index] = max(float(state.get(f"t/{name}", 0)) for name in parameters)
