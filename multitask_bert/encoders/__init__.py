"""The encoder class for each `model_type`."""

from dataclasses import replace

from base_bert import Checkpoint
from bert import BertConfig, BertEmbeddings, BertLayer, BertModel, Encoder
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.encoders.auto_model import AutoModelEncoder
from multitask_bert.encoders.elmo import Elmo
from multitask_bert.encoders.modernbert import ModernBert, ModernBertEmbeddings, ModernBertLayer
from multitask_bert.encoders.sentence_modules import read_embedding_config

# Every other native family has BERT's layers.
ENCODERS: dict[str, type[Encoder]] = {"elmo": Elmo, "modernbert": ModernBert}
# The modules whose children a backend replaces.
NATIVE_EMBEDDINGS = BertEmbeddings, ModernBertEmbeddings
NATIVE_LAYERS = BertLayer, ModernBertLayer


def get_encoder_class(config: BertConfig) -> type[Encoder]:
    return (
        AutoModelEncoder if config.uses_auto_model else ENCODERS.get(config.model_type, BertModel)
    )


def build_encoder(config: BertConfig) -> Encoder:
    """Return an encoder whose weights are not initialized."""
    return get_encoder_class(config)(config)


def load_encoder(checkpoint: Checkpoint, config: BertConfig | None = None) -> Encoder:
    """A given `config` replaces the checkpoint's, so that a native encoder needs no transformers."""
    if config is None:
        embedding_fields = read_embedding_config(checkpoint.directory)
        config = replace(BertConfig.from_checkpoint(checkpoint), **embedding_fields)
    return get_encoder_class(config).from_checkpoint(checkpoint, config)


def build_scratch_config(
    architecture: str, layer_count: int, hidden_size: int, tokenizer: Tokenizer
) -> BertConfig:
    """Return the configuration for --scratch. RoBERTa's tokenizer implies its positions."""
    is_roberta = architecture == "bert" and tokenizer.byte_level and tokenizer.pad_token_id == 1
    return BertConfig(
        model_type="roberta" if is_roberta else architecture,
        vocab_size=tokenizer.vocab_size,
        hidden_size=hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=hidden_size // 64,
        intermediate_size=4 * hidden_size,
        pad_token_id=tokenizer.pad_token_id,
    )
