"""Write tokenizer files that turn raw text into the inputs that the run's model was trained on."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from multitask_bert.data.tokenizer import TOKENIZER_FILE, Tokenizer
from multitask_bert.files import write_json
from multitask_bert.tasks.base import Task


def write_tokenizer(task: Task, max_length: int, use_token_type_ids: bool, directory: Path) -> None:
    special_tokens = task.tokenizer.input_format.special_tokens
    state = json.loads(task.tokenizer.backend.to_str())
    pre_tokenizer = state["pre_tokenizer"] or {}
    if task.adds_prefix_space and pre_tokenizer.get("type") == "ByteLevel":
        pre_tokenizer["add_prefix_space"] = True
    add_prefix_space = pre_tokenizer.get("add_prefix_space", False)
    backend = tokenizers.Tokenizer.from_str(json.dumps(state))
    # The mask token includes the space before it, as in `MaskedLM.tokenize_with_masks`.
    mask_token = tokenizers.AddedToken(special_tokens["mask_token"], lstrip=True, normalized=False)
    backend.add_special_tokens([mask_token])
    post_processor: Any = build_template(task.tokenizer, use_token_type_ids)
    if task.tokenizer.byte_level:
        trimmer = processors.ByteLevel(add_prefix_space=add_prefix_space, trim_offsets=True)
        post_processor = processors.Sequence([trimmer, post_processor])
    backend.post_processor = post_processor
    backend.save(str(directory / TOKENIZER_FILE))
    type_names = ["token_type_ids"] if use_token_type_ids else []
    config = {
        # A family's own class would rebuild the tokenizer from its defaults.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *type_names, "attention_mask"],
        "model_max_length": max_length,
        "add_prefix_space": add_prefix_space,
        "split_special_tokens": not task.self_supervised,  # a masked LM's input contains [MASK]
    }
    write_json(directory / "tokenizer_config.json", config | special_tokens)


def build_template(tokenizer: Tokenizer, use_token_type_ids: bool) -> processors.TemplateProcessing:
    """Return the post-processor that is equivalent to `pack_sequences`."""
    cls_token = tokenizer.input_format.special_tokens["cls_token"]
    sep_token = tokenizer.input_format.special_tokens["sep_token"]
    first_part = [cls_token, "$A", sep_token]
    second_part = [*[sep_token] * (tokenizer.separator_count - 1), "$B", sep_token]
    return processors.TemplateProcessing(
        single=first_part,
        pair=first_part + [f"{piece}:{int(use_token_type_ids)}" for piece in second_part],
        special_tokens=[(cls_token, tokenizer.cls_token_id), (sep_token, tokenizer.sep_token_id)],
    )
