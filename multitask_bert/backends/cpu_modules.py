"""Replace a model's modules with their CPU implementations."""

import torch
from torch import nn

from bert import BertEmbeddings
from bert import Linear as PlainLinear
from multitask_bert.backends.buffers import BufferedEmbedding
from multitask_bert.backends.cpu_attention import CpuDropout
from multitask_bert.backends.cpu_linear import CpuLinear
from multitask_bert.backends.cpu_memory import configure_allocator, release_memory
from multitask_bert.encoders import NATIVE_EMBEDDINGS, NATIVE_LAYERS


def replace_cpu_modules(model: nn.Module, dtype: torch.dtype, int8: bool) -> None:
    """Replace the modules in place. The parameters and their names are unchanged."""
    configure_allocator()
    for parent in list(model.modules()):
        # int8 quantization error dominates, so fp32 hidden states would add no accuracy.
        if int8 and isinstance(parent, BertEmbeddings):
            parent.register_forward_hook(lambda _module, _tokens, states: states.to(dtype))
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, CpuDropout(child.p).train(child.training))
            elif isinstance(parent, NATIVE_EMBEDDINGS) and isinstance(child, nn.Embedding):
                setattr(parent, name, BufferedEmbedding(child))
            elif isinstance(parent, NATIVE_LAYERS) and type(child) is PlainLinear:
                is_gelu = repr(child.activation) == repr(nn.GELU())
                if is_gelu or type(child.activation) is nn.Identity:
                    setattr(parent, name, CpuLinear(child, dtype, int8, is_gelu))
            elif isinstance(child, nn.Linear) and getattr(child, "is_large", False):
                setattr(parent, name, CpuLinear(child, torch.float32, int8=False, gelu=False))


def prepack_linear_layers(model: nn.Module) -> None:
    """Keep only each linear layer's prepacked weights. The model then supports only inference."""
    for layer in [module for module in model.modules() if isinstance(module, NATIVE_LAYERS)]:
        for name, child in layer.named_children():
            if isinstance(child, CpuLinear) and child.use_onednn:
                setattr(layer, name, child.get_prepacked_module())
        release_memory()
