"""The fine-tuning defaults that follow from the encoder."""

from dataclasses import replace
from typing import Any

from bert import BertConfig
from multitask_bert.config import Settings
from multitask_bert.encoders import get_encoder_class

# Tuned for bert-base.
BASE_LR = 1e-4
BASE_LAYER_DECAY = 0.9
BASE_LAYER_COUNT = 12
BASE_HIDDEN_SIZE = 768
SHARED_LAYER_LR = (
    2.5e-5  # for ALBERT, where no layer decay applies and one update changes every layer
)


def get_hf_poolings(config: BertConfig) -> tuple[str, ...]:
    """Return the poolings with which a sequence head loads in transformers, the default first."""
    return ("mean_cls", "cls") if config.has_bert_layers else config.family.poolings


def resolve_encoder_defaults(settings: Settings, config: BertConfig) -> Settings:
    """Set `lr`, `layer_decay` and `pooling` where they are None.

    A deeper or wider encoder than bert-base gets a lower learning rate, and a layer decay that
    leaves its embeddings the same fraction of it. The pooling is one that transformers can load,
    except for ELMo, which has no export and whose forward LSTM has read no text at [CLS].
    """
    depth_ratio = max(config.num_hidden_layers / BASE_LAYER_COUNT, 1)
    width_ratio = max(config.hidden_size / BASE_HIDDEN_SIZE, 1)
    is_transformer = get_encoder_class(config).is_transformer
    base_lr = SHARED_LAYER_LR if "num_hidden_groups" in config.hf_config else BASE_LR
    defaults: dict[str, Any] = {
        "lr": float(f"{base_lr / depth_ratio**0.5 / width_ratio**2:.2g}"),
        "layer_decay": round(BASE_LAYER_DECAY ** (1 / depth_ratio), 3),
        "pooling": get_hf_poolings(config)[0] if is_transformer else "mean",
    }
    return replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})
