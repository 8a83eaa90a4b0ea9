"""Device and precision selection, and batch transfer to the device."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import nn

from bert import BertConfig, PackedSequences
from multitask_bert.backends import cpu_attention, cpu_linear, cuda
from multitask_bert.backends.cpu_modules import replace_cpu_modules
from multitask_bert.backends.row_attention import RowPackedSequences
from multitask_bert.backends.transfer import copy_to_device
from multitask_bert.config import Settings
from multitask_bert.data.batching import AnyBatch, Batch, get_lengths
from multitask_bert.distributed import get_local_rank
from multitask_bert.errors import UserError

BatchType = TypeVar("BatchType", bound=AnyBatch)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "fp32"
    use_triton: bool = False
    cuda_graphs: bool = False  # training pads its batches to static shapes and captures its step

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        device = select_device(settings)
        is_cuda = device.type == "cuda"
        # A T4 reports bf16 support but emulates it, so check the compute capability.
        is_sm80_or_newer = is_cuda and torch.cuda.get_device_capability(device)[0] >= 8
        # The supported precisions, with the default first.
        if is_cuda:
            torch.cuda.set_device(device)
            precisions = ["bf16", "fp16", "fp32"] if is_sm80_or_newer else ["fp16", "fp32"]
        elif device.type == "mps":
            precisions = ["fp32", "fp16", "bf16"]
        else:
            precisions = ["bf16", "fp32"] if cpu_linear.has_bf16() else ["fp32", "bf16"]
            if cpu_linear.has_int8():
                precisions.append("int8")
        if settings.precision == "int8" and not settings.frozen:
            raise UserError("--precision int8 cannot train the encoder; remove it to fine-tune")
        precision = precisions[0] if settings.precision == "auto" else settings.precision
        if precision == "int8" and precision not in precisions:
            raise UserError(
                f"--precision int8 requires --device cpu with AVX-512 VNNI, but device {device} has none; "
                "remove --precision int8"
            )
        if precision not in precisions:
            raise UserError(
                f"--precision {precision} is not supported on {device}; use {precisions[0]}"
            )
        use_triton = is_sm80_or_newer and precision != "fp32" and cuda.has_triton()
        return cls(device, precision, use_triton, cuda_graphs=is_cuda and settings.cuda_graphs)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)} in {self.precision}"
        return f"{self.device} in {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        if self.precision == "int8":  # the dtype outside the int8 matrix multiplications
            return torch.bfloat16 if cpu_linear.has_bf16() else torch.float32
        return DTYPES[self.precision]

    @property
    def max_inference_tokens(self) -> int:
        """The maximum number of tokens in an inference batch."""
        return {"cpu": 2048, "cuda": 16384}.get(self.device.type, 8192)

    @property
    def use_cuda_modules(self) -> bool:
        """The tests also run CUDA's modules on a CPU, by setting `cuda_graphs` there."""
        return self.device.type == "cuda" or self.cuda_graphs

    @property
    def use_cpu_kernels(self) -> bool:
        return self.device.type == "cpu" and not self.use_cuda_modules

    def adapt_to_encoder(self, config: BertConfig) -> Self:
        if self.precision == "int8" and config.hf_config:
            raise UserError(
                f"--precision int8 supports BERT's layers, not {config.model_type}'s; remove it, or "
                "use `export --format onnx --int8`"
            )
        if config.uses_auto_model:  # transformers' layers may read values on the host
            return replace(self, use_triton=False, cuda_graphs=False)
        head_size = config.hidden_size // config.num_attention_heads
        return replace(self, use_triton=self.use_triton and head_size in cuda.TRITON_HEAD_SIZES)

    def replace_modules(self, model: nn.Module) -> None:
        if self.use_cpu_kernels:
            replace_cpu_modules(model, self.dtype, int8=self.precision == "int8")
        elif self.use_cuda_modules:
            cuda.replace_cuda_modules(model, self.dtype, self.use_triton)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def seed_generators(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def lay_out_attention(
        self, tokens: PackedSequences, lengths: np.ndarray, is_training: bool
    ) -> PackedSequences:
        """Return host `tokens`, with sequence `lengths`, as the class with the fastest `attend`."""
        if self.use_triton:
            from multitask_bert.backends.triton_attention import VarlenSequences

            return VarlenSequences.from_packed(tokens, lengths)
        if self.use_cpu_kernels:
            return cpu_attention.LengthBucketedSequences.from_packed(tokens, lengths)
        # Inference sorts by length, which leaves little padding to save.
        return RowPackedSequences.from_packed(tokens, lengths) if is_training else tokens

    def prepare_batch(self, batch: BatchType) -> BatchType:
        """Return one task's batch on the device, for inference."""
        prepared: Any = batch
        if isinstance(batch, Batch):
            lengths = get_lengths(batch.tokens)
            tokens = self.lay_out_attention(batch.tokens, lengths, is_training=False)
            prepared = replace(prepared, tokens=tokens)
        return copy_to_device(prepared, self.device)


def select_device(settings: Settings) -> torch.device:
    name = settings.device
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"--device cannot be {name!r}; use auto, cpu, mps, cuda or cuda:N")
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.mps.is_available():
            name = "mps"
        else:
            name = "cpu"
    if name == "cpu" and settings.use_gpu:
        raise UserError(
            f"--use_gpu is set, but --device {settings.device} selects no GPU; "
            "remove --use_gpu to run on the CPU"
        )
    if name == "cuda":
        name = f"cuda:{get_local_rank()}"
    device = torch.device(name)
    device_counters = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if device.type in device_counters and (device.index or 0) >= device_counters[device.type]():
        raise UserError(f"torch finds no device {name}; use --device auto or cpu")
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """MPS raises a plain RuntimeError, where CUDA raises `torch.OutOfMemoryError`."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)
