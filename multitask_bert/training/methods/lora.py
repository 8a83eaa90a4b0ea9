"""LoRA (Hu et al., 2022): in the encoder, train only low-rank query and value updates."""

import torch
from torch import Tensor, nn

from multitask_bert.model import MultitaskModel

LR_MULTIPLIER = 20.0  # times --lr


class Adapter(nn.Module):
    """ΔW = BA, for queries and for values. B starts at zero, and the paper's α is the rank."""

    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(2, rank, hidden_size) * hidden_size**-0.5)
        self.b = nn.Parameter(torch.zeros(2, hidden_size, rank))

    def forward(self, hidden_states: Tensor) -> Tensor:
        query, value = (
            hidden_states @ self.a.mT.to(hidden_states.dtype) @ self.b.mT.to(hidden_states.dtype)
        )
        return torch.cat([query, torch.zeros_like(query), value], dim=1)

    def add_to_output(self, _module: nn.Module, inputs: tuple[Tensor], qkv: Tensor) -> Tensor:
        return qkv + self(inputs[0]).to(qkv.dtype)


class LoRA:
    def __init__(self, model: MultitaskModel, rank: int) -> None:
        self.model = model
        self.adapters = nn.ModuleList()
        self.hooks = []
        model.bert.requires_grad_(False)
        for layer in model.bert.layers:
            adapter = Adapter(model.bert.config.hidden_size, rank).to(model.runtime.device)
            self.adapters.append(adapter)
            self.hooks.append(
                layer.get_submodule("qkv").register_forward_hook(adapter.add_to_output)
            )

    @torch.no_grad()
    def get_merged_weights(self) -> dict[str, Tensor]:
        """Return the encoder's weights plus ΔW, so that the saved run loads without adapters."""
        weights: dict[str, Tensor] = dict(self.model.bert.named_parameters("bert"))
        identity = torch.eye(self.model.bert.config.hidden_size, device=self.model.runtime.device)
        for layer_index, adapter in enumerate(self.adapters):
            name = f"bert.layers.{layer_index}.qkv.weight"
            weights[name] = weights[name] + adapter(identity).T
        return weights

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.model.bert.requires_grad_(True)
