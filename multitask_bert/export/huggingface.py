"""Export a run as a directory that transformers loads without this package."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from base_bert import ModelFamily
from bert import BertConfig, BertLayer, Encoder, Linear
from multitask_bert.encoders.auto_model import AutoModelEncoder
from multitask_bert.encoders.defaults import get_hf_poolings
from multitask_bert.errors import UserError
from multitask_bert.export.tokenizer import write_tokenizer
from multitask_bert.export.verification import verify_encoder, verify_head
from multitask_bert.files import write_json
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.heads import ScaledLinear
from multitask_bert.tasks.pooling import CLS_WEIGHT

log = logging.getLogger(__name__)
# The fields of `BertConfig` that transformers does not have.
OWN_CONFIG_KEYS = {"use_token_type_ids", "uses_auto_model", "hf_config", "unsupported_embedding"}
OWN_CONFIG_KEYS |= {"embedding_pooling", "normalize_embeddings", "embedding_max_length"}


def write_huggingface(model: MultitaskModel, task: Task, directory: Path) -> None:
    """If `model` has no head for `task`, write the encoder alone, with the task's tokenizer."""
    import transformers

    encoder_config = model.bert.config
    family = encoder_config.family
    head_tensors = get_hf_head_tensors(model, task)
    # Of transformers' models with a head, only those with a next-sentence head share this pooler.
    next_sentence_name = family.masked_lm_head_names.get("next_sentence")
    keeps_pooler = not head_tensors or f"{next_sentence_name}.bias" in head_tensors
    tensors = get_hf_encoder_tensors(model.bert, keeps_pooler)
    config = build_hf_config(encoder_config)
    if head_tensors:
        pooling = getattr(model.get_head(task.name), "pooling_mode", None)
        if pooling == "mean_cls":
            tensors |= build_pooling_layer(encoder_config)
            config |= family.to_hf_config(
                {"num_hidden_layers": encoder_config.num_hidden_layers + 1}
            )
        elif pooling == "mean":
            config["classifier_pooling"] = pooling
        prefix = f"{family.base_prefix}."
        tensors = {prefix + name: tensor for name, tensor in tensors.items()}
        for name, tensor in head_tensors.items():
            is_in_base_model = family.has_pooler and name.startswith("pooler.")
            tensors[prefix + name if is_in_base_model else name] = tensor
        if f"{family.decoder_name}.weight" in tensors:  # an untied decoder has its own bias
            tensors[f"{family.decoder_name}.bias"] = tensors[family.masked_lm_head_names["bias"]]
        config |= task.to_hf_config()
        if "id2label" in config:
            config["label2id"] = {label: index for index, label in config["id2label"].items()}
    elif task.name in model.padded_tasks:
        log.info(f"{task.name} uses edited methods, so the export is the encoder alone.")
    elif task.name in model.tasks:
        log.info(
            f"{task.name}'s head has no equivalent in transformers, so the export is the encoder alone. "
            "--format onnx exports any head; --format huggingface exports a standard head that was "
            f"fine-tuned with --pooling {' or '.join(get_hf_poolings(encoder_config))}."
        )
    save_file(
        {name: tensor.detach().clone() for name, tensor in tensors.items()},
        directory / "model.safetensors",
        {"format": "pt"},
    )
    write_json(directory / "config.json", config)
    use_token_type_ids = encoder_config.max_token_type_id > 0
    limits_length = (head_tensors and not task.per_token) or task.name not in model.tasks
    max_length = task.max_length if limits_length else task.model_max_length
    write_tokenizer(task, max_length, use_token_type_ids, directory)

    transformers.logging.disable_progress_bar()
    auto_class = getattr(transformers, "AutoModel" + (task.architecture if head_tensors else ""))
    hf_model = auto_class.from_pretrained(directory)
    write_json(directory / "config.json", config | {"architectures": [type(hf_model).__name__]})
    verify_huggingface(model, task, directory, hf_model, has_head=bool(head_tensors))


def build_hf_config(config: BertConfig) -> dict[str, Any]:
    if config.hf_config:
        return config.hf_config | {"tie_word_embeddings": config.tie_word_embeddings}
    values = {key: value for key, value in asdict(config).items() if key not in OWN_CONFIG_KEYS}
    return config.family.to_hf_config({k: v for k, v in values.items() if v is not None})


def get_hf_encoder_tensors(encoder: Encoder, keeps_pooler: bool) -> dict[str, Tensor]:
    family = encoder.config.family
    if isinstance(encoder, AutoModelEncoder):
        state = encoder.model.state_dict()
        return {k: v for k, v in state.items() if keeps_pooler or not k.startswith("pooler.")}
    state = encoder.state_dict()
    if not (keeps_pooler and family.has_pooler):
        state = {k: v for k, v in state.items() if not k.startswith("pooler.")}
    return rename_tensors(state, family)


def rename_tensors(state: Mapping[str, Tensor], family: ModelFamily) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if not (hf_names := family.to_hf_names(name)):
            raise UserError(f"the encoder has the added tensor {name}, which transformers lacks")
        tensors |= dict(zip(hf_names, tensor.chunk(len(hf_names)), strict=True))
    return tensors


@torch.no_grad()
def build_pooling_layer(config: BertConfig) -> dict[str, Tensor]:
    """Return one more layer, whose output at [CLS] is `pooling.mean_cls` of its input.

    Zero queries and keys attend uniformly, and the feed-forward network adds nothing.
    """
    layer = BertLayer(config)
    for module in layer.modules():
        if isinstance(module, Linear):
            module.weight.zero_()
            module.bias.zero_()
    identity = torch.eye(config.hidden_size)
    layer.qkv.weight[-config.hidden_size :] = identity
    layer.attention_dense.weight.copy_(identity / CLS_WEIGHT)
    state = layer.state_dict(prefix=f"layers.{config.num_hidden_layers}.")
    return rename_tensors(state, config.family)


def verify_huggingface(
    model: MultitaskModel, task: Task, directory: Path, hf_model: Any, has_head: bool
) -> None:
    def run_model(inputs: Mapping[str, Tensor]) -> Tensor:
        outputs = hf_model(**inputs)
        if "start_logits" in outputs:
            return torch.stack([outputs.start_logits, outputs.end_logits], dim=2)
        return outputs[0]

    verify = verify_head if has_head else verify_encoder
    relative_error = verify(model, task, directory, run_model)
    log.info(f"Under transformers the outputs have a relative error of {relative_error:.1e}.")


def get_hf_head_tensors(model: MultitaskModel, task: Task) -> dict[str, Tensor]:
    """Return the head's tensors by their transformers names, or {} if it has no equivalent."""
    if task.name not in model.tasks or task.name in model.padded_tasks:
        return {}
    head = model.get_head(task.name)
    hf_names = head.get_hf_names(model.bert.config.family)
    if not hf_names:
        return {}
    tensors = {}
    tensor: Tensor
    for name, tensor in head.named_parameters():
        module_name, _, parameter_name = name.rpartition(".")
        module = head.get_submodule(module_name)
        if isinstance(module, ScaledLinear):  # fold its scale and shift, and `to_logits`, into it
            scaled = tensor * module.scale
            if parameter_name == "weight":
                tensor = task.to_logits(scaled.T).T
            else:
                tensor = task.to_logits(scaled[None] + module.shift)[0]
        if name in hf_names or module_name in hf_names:
            hf_name = hf_names.get(name) or f"{hf_names[module_name]}.{parameter_name}"
            tensors[hf_name] = tensor.contiguous()
        elif not name.startswith(head.optional_prefixes):
            return {}  # a subclass has added parameters to the standard head
    return tensors
