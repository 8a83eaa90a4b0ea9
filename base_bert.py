"""Hugging Face checkpoints: their files, and how each encoder family names its parts.

transformers interprets a checkpoint's configuration and tokenizer. It takes seconds to import, so
it is imported on first use; reading the weights does not need it.
"""

import inspect
import json
import pickle
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
VOCABULARY_FILES = ["tokenizer.json", "vocab.*", "*.model"]
SMALL_FILES = [
    *VOCABULARY_FILES,
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "modules.json",  # this and the next three are sentence-transformers'
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
]
REQUIRED_CONFIG = {"position_embedding_type": "absolute", "is_decoder": False}
SIZE_KEYS = "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
# transformers' config entries that describe a head or the file, and not the encoder.
NON_ENCODER_KEYS = {"architectures", "id2label", "label2id", "problem_type", "classifier_pooling"}
NON_ENCODER_KEYS |= {"_name_or_path", "auto_map", "dtype", "transformers_version"}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class CheckpointError(Exception):
    """A checkpoint is missing, corrupt or unsupported. The message names the cause and the fix."""


@dataclass(frozen=True)
class ModelFamily:
    """All that differs between one `model_type` and another.

    Each `*_names` table maps our names to those in a Hugging Face checkpoint. A family without
    `layer_names` has no native encoder, and runs through transformers' `AutoModel`.
    """

    model_type: str
    base_prefix: str = ""  # of the encoder's tensors, in a checkpoint that has a head
    module_names: dict[str, str] = field(default_factory=dict)  # outside the layers
    layer_prefix: str = "encoder."
    layer_names: dict[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # several are concatenated
    native_config: dict[str, Any] = field(default_factory=dict)  # other values need `AutoModel`
    config_names: dict[str, str] = field(default_factory=dict)
    config_overrides: dict[str, Any] = field(default_factory=dict)
    has_position_offset: bool = False  # positions start after the padding token's id
    has_pooler: bool = False  # inside transformers' base model
    sequence_head_names: dict[str, str] = field(default_factory=dict)
    token_head_names: dict[str, str] = field(default_factory=dict)  # unless it is one linear layer
    masked_lm_head_names: dict[str, str] = field(default_factory=dict)
    decoder_name: str = ""  # the masked LM's output layer, usually tied to the word embeddings
    head_activation_key: str = ""  # the config entry with the heads' activation, unless it is GELU
    sequence_head_activation: str = ""  # if it differs from the other heads'
    poolings: tuple[str, ...] = ("cls",)  # those of transformers' sequence head; the default first

    def to_hf_names(self, tensor_name: str) -> list[str]:
        """Return the names of the checkpoint's tensors that, concatenated, make up one of ours.

        A tensor that is not part of the standard architecture has none.
        """
        module, _, parameter = tensor_name.rpartition(".")
        if module in self.module_names:
            return [f"{self.module_names[module]}.{parameter}"]
        if not (match := re.fullmatch(r"layers\.(\d+)\.(\w+)", module)):
            return []
        hf_modules = self.layer_names.get(match[2], ())
        return [f"{self.layer_prefix}.{match[1]}.{name}.{parameter}" for name in hf_modules]

    def from_hf_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in hf_config.items() if value is not None}
        renamed = {name: config[key] for name, key in self.config_names.items() if key in config}
        return config | renamed | self.config_overrides

    def to_hf_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return {self.config_names.get(key, key): value for key, value in config.items()}


BERT = ModelFamily(
    model_type="bert",
    base_prefix="bert",
    module_names={
        "embeddings.word_embeddings": "embeddings.word_embeddings",
        "embeddings.position_embeddings": "embeddings.position_embeddings",
        "embeddings.token_type_embeddings": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
        "embeddings.projection": "embeddings_project",
        "pooler": "pooler.dense",
    },
    layer_prefix="encoder.layer",
    layer_names={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_dense": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "intermediate_dense": ("intermediate.dense",),
        "output_dense": ("output.dense",),
        "output_norm": ("output.LayerNorm",),
    },
    native_config={"hidden_act": "gelu"},
    has_pooler=True,
    sequence_head_names={"dense": "pooler.dense", "output": "classifier"},
    masked_lm_head_names={
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "bias": "cls.predictions.bias",
        "next_sentence": "cls.seq_relationship",
    },
    decoder_name="cls.predictions.decoder",
    head_activation_key="hidden_act",
    sequence_head_activation="tanh",
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    base_prefix="roberta",
    sequence_head_names={"dense": "classifier.dense", "output": "classifier.out_proj"},
    masked_lm_head_names={
        "transform.dense": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "bias": "lm_head.bias",
    },
    decoder_name="lm_head.decoder",
    head_activation_key="",
    has_position_offset=True,
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta")
CAMEMBERT = replace(ROBERTA, model_type="camembert")
ELECTRA = replace(
    ROBERTA,
    model_type="electra",
    base_prefix="electra",
    has_position_offset=False,
    has_pooler=False,
    masked_lm_head_names={
        "transform.dense": "generator_predictions.dense",
        "transform.norm": "generator_predictions.LayerNorm",
        "bias": "generator_lm_head.bias",
    },
    decoder_name="generator_lm_head",
    sequence_head_activation="gelu",
)
DISTILBERT = replace(
    BERT,
    model_type="distilbert",
    base_prefix="distilbert",
    layer_prefix="transformer.layer",
    layer_names={
        "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention_dense": ("attention.out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "intermediate_dense": ("ffn.lin1",),
        "output_dense": ("ffn.lin2",),
        "output_norm": ("output_layer_norm",),
    },
    sequence_head_names={"dense": "pre_classifier", "output": "classifier"},
    masked_lm_head_names={
        "transform.dense": "vocab_transform",
        "transform.norm": "vocab_layer_norm",
        "bias": "vocab_projector.bias",
    },
    decoder_name="vocab_projector",
    config_names={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "hidden_act": "activation",
    },
    config_overrides={"type_vocab_size": 0},
    has_pooler=False,
    head_activation_key="activation",
    sequence_head_activation="relu",
)
MODERNBERT_HEAD_NAMES = {"dense": "head.dense", "norm": "head.norm", "output": "classifier"}
MODERNBERT = ModelFamily(
    model_type="modernbert",
    base_prefix="model",
    module_names={
        "embeddings.word_embeddings": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "final_norm": "final_norm",
        "pooler": "pooler.dense",
    },
    layer_prefix="layers",
    layer_names={
        "attention_norm": ("attn_norm",),
        "qkv": ("attn.Wqkv",),
        "attention_dense": ("attn.Wo",),
        "feed_forward_norm": ("mlp_norm",),
        "intermediate_dense": ("mlp.Wi",),
        "output_dense": ("mlp.Wo",),
    },
    native_config={"hidden_activation": "gelu", "has_rope_scaling": False}
    | dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], False),
    config_names={
        "layer_norm_eps": "norm_eps",
        "hidden_dropout_prob": "mlp_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    sequence_head_names=MODERNBERT_HEAD_NAMES,
    token_head_names=MODERNBERT_HEAD_NAMES,
    masked_lm_head_names={
        "transform.dense": "head.dense",
        "transform.norm": "head.norm",
        "bias": "decoder.bias",
    },
    decoder_name="decoder",
    head_activation_key="classifier_activation",
    poolings=("mean", "cls"),
)
# These run through `AutoModel`. Their records let heads be loaded and exported.
MPNET = replace(ROBERTA, model_type="mpnet", base_prefix="mpnet", layer_names={})
DEBERTA = replace(
    BERT,
    model_type="deberta",
    base_prefix="deberta",
    layer_names={},
    has_pooler=False,
    masked_lm_head_names={
        k: v for k, v in BERT.masked_lm_head_names.items() if k != "next_sentence"
    },
    head_activation_key="pooler_hidden_act",
    sequence_head_activation="",
)
DEBERTA_V2 = replace(DEBERTA, model_type="deberta-v2")  # also DeBERTa-v3
ALBERT = replace(
    BERT,
    model_type="albert",
    base_prefix="albert",
    module_names=BERT.module_names | {"pooler": "pooler"},
    layer_prefix="encoder.",
    layer_names={},
    sequence_head_names={"dense": "pooler", "output": "classifier"},
    masked_lm_head_names={
        "transform.dense": "predictions.dense",
        "transform.norm": "predictions.LayerNorm",
        "bias": "predictions.bias",
    },
    decoder_name="predictions.decoder",
)
FAMILIES = {
    family.model_type: family
    for family in (
        *(BERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, ELECTRA, DISTILBERT, MODERNBERT),
        *(MPNET, DEBERTA, DEBERTA_V2, ALBERT),
    )
}
BASE_PREFIX_PATTERN = re.compile(rf"^({'|'.join(f.base_prefix for f in FAMILIES.values())})\.")


def get_family(model_type: str) -> ModelFamily:
    """A `model_type` without a record may offset its positions, so its limit is lowered for that."""
    return FAMILIES.get(model_type) or ModelFamily(
        model_type, module_names={"pooler": "pooler.dense"}, has_position_offset=True
    )


class LazyStateDict(Mapping[str, Tensor]):
    """A file's tensors, each read on access, so that loading holds no second copy of the model."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        self.read_tensor: Callable[[str], Tensor]
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt", backend="pread")
            self.read_tensor = file.get_tensor
        else:
            file = torch.load(path, "cpu", weights_only=True)
            self.read_tensor = file.__getitem__
        self.stored_names = {rename(name): name for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        return self.read_tensor(self.stored_names[name])

    def __contains__(self, name: object) -> bool:
        return name in self.stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_names)

    def __len__(self) -> int:
        return len(self.stored_names)


def normalize_tensor_name(name: str) -> str:
    name = BASE_PREFIX_PATTERN.sub("", name)
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")


@dataclass(frozen=True)
class Checkpoint:
    """A Hugging Face model's files, with normalized tensor names."""

    directory: Path
    family: ModelFamily
    raw_config: dict[str, Any]  # config.json, unchanged
    tensors: Mapping[str, Tensor]

    @classmethod
    def open(cls, name: str | Path) -> Self:
        path = Path(name)
        if path.is_file() or (path.is_absolute() and not path.exists()):
            raise CheckpointError(
                f"{name} is not a directory; give a model's directory, a run or a hub name"
            )
        directory = path if path.is_dir() else download_checkpoint(str(name))
        try:
            raw_config = json.loads((directory / "config.json").read_bytes())
            family = get_supported_family(raw_config, name)
            tensors = open_tensors(directory, family)
        except FileNotFoundError as error:
            raise CheckpointError(
                f"{name} has no {Path(error.filename).name}; a model needs config.json, a tokenizer, "
                "and model.safetensors or pytorch_model.bin"
            ) from error
        except (ValueError, RuntimeError, EOFError, SafetensorError, pickle.PickleError) as error:
            raise CheckpointError(
                f"{directory} is corrupt or holds more than weights; download it again"
            ) from error
        return cls(directory, family, raw_config, tensors)

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        """config.json as transformers reads it, with the family's defaults."""
        return load_hf_config(self.directory).to_dict()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The configuration, with the keys of `BertConfig`."""
        config = {"type_vocab_size": 0} | self.family.from_hf_config(self.hf_config)
        config["uses_auto_model"] = not has_native_encoder(self.family, config)
        if config["uses_auto_model"] or self.family is MODERNBERT:
            entries = {k: v for k, v in self.hf_config.items() if k not in NON_ENCODER_KEYS}
            config["hf_config"] = json.loads(json.dumps(entries))  # as run.json will store it
        decoder_name = f"{self.family.decoder_name}.weight"
        embedding_name = f"{self.family.module_names.get('embeddings.word_embeddings')}.weight"
        if decoder_name in self.tensors and embedding_name in self.tensors:
            # transformers does not tie two stored tensors that differ.
            is_equal = torch.equal(self.tensors[decoder_name], self.tensors[embedding_name])
            config["tie_word_embeddings"] &= is_equal
        if config["type_vocab_size"] > 1 and has_vocabulary(self.directory):
            pair_inputs = load_hf_tokenizer(self.directory)("a", "b")
            config["use_token_type_ids"] = any(pair_inputs.get("token_type_ids", ()))
        return config

    def load_into(self, encoder: nn.Module) -> set[str]:
        """Return the names of the loaded tensors. Those of layers that a user added are skipped."""
        state = {}
        for name, expected in encoder.state_dict().items():
            hf_names = self.family.to_hf_names(name)
            if not hf_names:
                continue
            missing_names = [hf_name for hf_name in hf_names if hf_name not in self.tensors]
            if not missing_names:
                state[name] = torch.cat([self.tensors[hf_name] for hf_name in hf_names]).float()
            elif name == "pooler.weight":  # many checkpoints have no pooler; use the identity
                state[name] = torch.eye(len(expected))
            elif name == "pooler.bias":
                state[name] = torch.zeros_like(expected)
            else:
                raise CheckpointError(
                    f"{self.directory} lacks the tensor {missing_names[0]}; give a complete checkpoint"
                )
            if state[name].shape != expected.shape:
                raise CheckpointError(
                    f"{self.directory}: {' + '.join(hf_names)} has shape {tuple(state[name].shape)}, "
                    f"but config.json implies {tuple(expected.shape)}"
                )
        encoder.load_state_dict(state, strict=False, assign=True)
        return set(state)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the preferred weight file, or the shards that it lists. They may not exist."""
    paths = [directory / file_name for file_name in WEIGHT_FILES]
    path = next(filter(Path.exists, paths), paths[0])
    if path.suffix != ".json":
        return [path]
    shard_names = json.loads(path.read_bytes()).get("weight_map", {}).values()
    return [directory / shard_name for shard_name in sorted(set(shard_names))]


def open_tensors(directory: Path, family: ModelFamily) -> Mapping[str, Tensor]:
    shards: list[Any] = []
    for path in list_weight_files(directory):
        path.stat()  # unlike safetensors, this names a missing file in its error
        shards.append(LazyStateDict(path, normalize_tensor_name))
    tensors = ChainMap({}, *shards)
    # A masked LM may store two output biases. If so, transformers applies the decoder's.
    if (decoder_bias_name := f"{family.decoder_name}.bias") in tensors:
        tensors[family.masked_lm_head_names["bias"]] = tensors[decoder_bias_name]
    return tensors


def has_vocabulary(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in VOCABULARY_FILES)


def load_hf_config(directory: Path) -> Any:
    from transformers import AutoConfig

    path = directory / "config.json"
    try:
        values = json.loads(path.read_bytes())
        values = {key: value for key, value in values.items() if value is not None}
        # Early BERT checkpoints have no model_type, which `from_pretrained` requires.
        return AutoConfig.for_model(**{"model_type": BERT.model_type} | values)
    except Exception as error:  # transformers' validation errors share no base class
        raise CheckpointError(
            f"{path} is invalid ({summarize_error(error)}); correct it"
        ) from error


def load_hf_tokenizer(directory: Path) -> Any:
    """Return the checkpoint's transformers tokenizer, which has a `tokenizers` backend."""
    from transformers import AutoTokenizer

    config = load_hf_config(directory)
    try:
        config_path = directory / "tokenizer_config.json"
        settings = json.loads(config_path.read_bytes()) if config_path.exists() else {}
        class_name = settings.get("tokenizer_class") or getattr(config, "tokenizer_class", None)
        options = {"config": config, "trust_remote_code": False}
        if not class_name and (directory / "vocab.txt").exists():
            options["tokenizer_type"] = "bert"  # RoBERTa's default class would ignore this file
        tokenizer: Any = AutoTokenizer.from_pretrained(directory, **options)
        if "auto_map" in settings or not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{class_name} needs Python code, which `tokenizers` cannot represent")
        # Without its files, transformers builds a vocabulary of only the special tokens.
        if tokenizer.vocab_size <= len(tokenizer.special_tokens_map):
            raise ValueError(f"{type(tokenizer).__name__} found no vocabulary")
    except Exception as error:  # `tokenizers` raises plain Exception
        raise CheckpointError(
            f"{directory} has no usable tokenizer ({summarize_error(error)}); use a model with a "
            "tokenizer.json, a WordPiece vocab.txt, or a vocab.json and merges.txt"
        ) from error
    # transformers lowercases by default, even if the vocabulary is cased.
    normalizer = tokenizer.backend_tokenizer.normalizer
    if "do_lower_case" not in settings and getattr(normalizer, "lowercase", False):
        path = directory / "tokenizer.json"
        saved_normalizer = json.loads(path.read_bytes())["normalizer"] if path.exists() else None
        is_cased = has_cased_vocabulary(tokenizer.backend_tokenizer)
        normalizer.lowercase = (saved_normalizer or {}).get("lowercase") or not is_cased
    return tokenizer


def has_cased_vocabulary(backend: Any) -> bool:
    """Return whether a `tokenizers.Tokenizer` has a word piece with an uppercase letter."""
    pieces = (token.removeprefix("##") for token in backend.get_vocab(with_added_tokens=False))
    return any(piece.isalpha() and piece != piece.lower() for piece in pieces)


def summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def has_native_encoder(family: ModelFamily, config: dict[str, Any]) -> bool:
    rope_types = {"default"}
    if family is MODERNBERT:
        rope_types = {rope["rope_type"] for rope in config["rope_parameters"].values()}
    config = config | {"has_rope_scaling": rope_types != {"default"}}
    return bool(family.layer_names) and family.native_config.items() <= config.items()


def get_supported_family(hf_config: dict[str, Any], name: str | Path) -> ModelFamily:
    """Reject an unusable model from its config.json alone."""
    family = get_family(hf_config.get("model_type", BERT.model_type))
    if family.model_type not in FAMILIES:
        check_auto_model(hf_config, name)
    elif family is not MODERNBERT:  # which ignores these entries
        for key, value in REQUIRED_CONFIG.items():
            if hf_config.get(key) not in (value, None):
                raise CheckpointError(
                    f"{name} has {key} = {hf_config[key]}; use a model with {value}"
                )
    if (activation := hf_config.get(family.head_activation_key) or "gelu") not in ACTIVATIONS:
        raise CheckpointError(
            f"{name} has {family.head_activation_key} = {activation}; use a model with one of "
            f"{', '.join(ACTIVATIONS)}"
        )
    return family


def check_auto_model(hf_config: dict[str, Any], name: str | Path) -> None:
    import transformers

    model_type = hf_config["model_type"]
    hint = "use a text encoder such as BERT, XLM-R, ModernBERT or DeBERTa"
    if model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{name} is a {model_type} model, which transformers {transformers.__version__} lacks, "
            f"and code from the hub is never executed; {hint}"
        )
    config = transformers.CONFIG_MAPPING[model_type]
    is_encoder = (
        config in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not getattr(config, "is_encoder_decoder", False)
        and not any(map(hf_config.get, ("is_encoder_decoder", "is_decoder", "causal")))
    )
    if not is_encoder:
        raise CheckpointError(
            f"{name} is a {model_type} model, not a bidirectional encoder; {hint}"
        )
    model_class = transformers.MODEL_MAPPING[config]
    has_mask = (
        isinstance(model_class, type)
        and "attention_mask" in inspect.signature(model_class.forward).parameters
    )
    missing_names = [key for key in SIZE_KEYS if key not in hf_config]
    if missing_names or not has_mask:
        missing_name = missing_names[0] if missing_names else "attention_mask"
        raise CheckpointError(f"{name} is a {model_type} model without {missing_name}; {hint}")


def download_checkpoint(name: str) -> Path:
    """Return the directory of a hub model. A cached one is used without network access."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        for file_name in WEIGHT_FILES:
            if isinstance(cached_file := try_to_load_from_cache(name, file_name), str):
                directory = Path(cached_file).parent
                if has_vocabulary(directory) and all(
                    map(Path.exists, list_weight_files(directory))
                ):
                    complete_cached_checkpoint(name, directory)
                    return directory
        directory = Path(snapshot_download(name, allow_patterns="config.json"))
        if not (directory / "config.json").exists():
            return directory  # `Checkpoint.open` names the missing file
        get_supported_family(json.loads((directory / "config.json").read_bytes()), name)
        snapshot_download(name, allow_patterns=SMALL_FILES)
        load_hf_tokenizer(directory)
        for file_name in WEIGHT_FILES:  # last, so that cached weights mean a complete download
            snapshot_download(name, allow_patterns=file_name)
            if (directory / file_name).exists():
                break
        if missing_names := [p.name for p in list_weight_files(directory) if not p.exists()]:
            snapshot_download(name, allow_patterns=missing_names)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        raise CheckpointError(
            f"model {name!r} is not a directory and could not be downloaded from huggingface.co "
            f"({type(error).__name__}); check the name and the network, or give --model a directory"
        ) from error
    return directory


def complete_cached_checkpoint(name: str, directory: Path) -> None:
    """Fetch sentence-transformers' files, which transformers leaves out of the shared cache.

    Only a checkpoint without a head may have them, and the cache remembers if it has none.
    """
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

    with suppress(Exception):  # offline, or there are none
        class_name = json.loads((directory / "config.json").read_bytes())["architectures"][0]
        if class_name.endswith("Model") and try_to_load_from_cache(name, "modules.json") is None:
            hf_hub_download(name, "modules.json", revision=directory.name)
            snapshot_download(name, allow_patterns=SMALL_FILES, revision=directory.name)
