"""Reads how a sentence-transformers checkpoint converts token states to a sentence vector."""

import json
from pathlib import Path
from typing import Any

MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
MODEL_FILE = "config_sentence_transformers.json"
# Each mode's key in older checkpoints, in the order of concatenation.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
SUPPORTED_MODULES = ["Transformer", "Pooling", "Normalize"]  # in this order; the last is optional


def read_embedding_config(directory: Path) -> dict[str, Any]:
    """Return the `BertConfig` fields that a checkpoint's modules set, or {} if it has none.

    This raises no error, because training does not need the modules. A module or setting that
    `Embedder` cannot reproduce is described in `unsupported_embedding`.
    """
    if not (directory / MODULES_FILE).exists():
        return {}
    try:
        return parse_modules(directory)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return {"unsupported_embedding": f"unreadable sentence-transformers files ({error})"}


def parse_modules(directory: Path) -> dict[str, Any]:
    modules = json.loads((directory / MODULES_FILE).read_bytes())
    names = [get_module_name(module["type"]) for module in modules]
    transformer_config = read_optional_json(directory / TRANSFORMER_FILE)
    tokenizer_config = read_optional_json(directory / "tokenizer_config.json")
    model_config = read_optional_json(directory / MODEL_FILE)
    config: dict[str, Any] = {"normalize_embeddings": "Normalize" in names}
    max_length = transformer_config.get("max_seq_length", tokenizer_config.get("model_max_length"))
    if max_length and max_length < 1 << 31:  # transformers writes 1e30 for no limit
        config["embedding_max_length"] = int(max_length)
    unsupported = []
    if names not in (SUPPORTED_MODULES, SUPPORTED_MODULES[:2]):
        unsupported.append(f"the modules {', '.join(names)}")
    if "Pooling" in names:
        modes = read_pooling_modes(directory / modules[names.index("Pooling")]["path"])
        if set(modes) <= POOLING_FLAGS.keys():
            config["embedding_pooling"] = "+".join(modes)
        else:
            unsupported.append(f"pooling_mode={'+'.join(modes)}")
    if transformer_config.get("do_lower_case") and not tokenizer_config.get("do_lower_case"):
        unsupported.append("do_lower_case=true over a cased tokenizer")
    if transformer_config.get("processing_kwargs"):
        unsupported.append("processing_kwargs")
    if prompt := (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")):
        unsupported.append(f"the default prompt {prompt!r}")
    if model_config.get("truncate_dim"):
        unsupported.append(f"truncate_dim={model_config['truncate_dim']}")
    if unsupported:
        config["unsupported_embedding"] = " and ".join(unsupported)
    return config


def get_module_name(class_path: str) -> str:
    """Return the name of a sentence-transformers class, and the full path of any other class."""
    is_library_class = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_library_class else class_path


def read_pooling_modes(module_directory: Path) -> list[str]:
    config = json.loads((module_directory / "config.json").read_bytes())
    modes = config.get("pooling_mode") or [
        mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)
    ]
    return [modes] if isinstance(modes, str) else modes or ["mean"]


def read_optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
