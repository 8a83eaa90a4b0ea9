"""Any other text encoder, through transformers' `AutoModel`, on padded batches."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from base_bert import Checkpoint, CheckpointError, summarize_error
from bert import BertConfig, Encoder, Linear, PackedSequences


def build_hf_config(config: BertConfig) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**config.hf_config)


class AutoModelEncoder(Encoder):
    def __init__(self, config: BertConfig, model: nn.Module | None = None) -> None:
        from transformers import AutoModel

        super().__init__()
        self.config = config
        self.model: Any = model or AutoModel.from_config(
            build_hf_config(config), dtype=torch.float32, trust_remote_code=False
        )
        self.pooler = Linear(config.hidden_size, config.hidden_size)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, config: BertConfig | None = None) -> Self:
        import transformers

        config = config or BertConfig.from_checkpoint(checkpoint)
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it would list the unused head's tensors
        transformers.logging.disable_progress_bar()
        try:
            model, report = transformers.AutoModel.from_pretrained(
                checkpoint.directory,
                config=build_hf_config(config),
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # transformers' errors share no base class
            raise CheckpointError(
                f"transformers cannot load {checkpoint.directory} ({summarize_error(error)})"
            ) from error
        finally:
            transformers.logging.set_verbosity(verbosity)
        for name in sorted(report["missing_keys"]):
            if not name.startswith("pooler."):
                raise CheckpointError(
                    f"{checkpoint.directory} lacks the tensor {name}; give a complete checkpoint"
                )
            nn.init.zeros_(model.get_parameter(name))  # unused; random values would change the hash
        encoder = cls(config, model)
        checkpoint.load_into(encoder)  # the pooler
        return encoder.eval()

    @property
    def embeddings(self) -> nn.Module:  # type: ignore[override]
        return getattr(self.model, "embeddings", None) or self.model.get_input_embeddings()

    @property
    def layers(self) -> nn.ModuleList:  # type: ignore[override]
        """Empty if the layers share their weights, as ALBERT's do."""
        for module in self.model.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        return nn.ModuleList()

    @property
    def word_embedding_weight(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def encode(
        self,
        tokens: PackedSequences,
        output_indices: Tensor | None = None,
        depths: Sequence[float] = (1.0,),
    ) -> list[Tensor]:
        inputs = {
            "input_ids": tokens.pad(tokens.ids).masked_fill(~tokens.mask, self.config.pad_token_id),
            "attention_mask": tokens.mask.long(),
        }
        if self.config.max_token_type_id:
            inputs["token_type_ids"] = tokens.pad(tokens.token_type_ids) * tokens.mask
        outputs = self.model(**inputs, output_hidden_states=min(depths) < 1, return_dict=True)
        layers = [*(outputs.hidden_states or ())[:-1], outputs.last_hidden_state]
        states = [tokens.unpad(layers[round(depth * (len(layers) - 1))]) for depth in depths]
        return states if output_indices is None else [x[output_indices] for x in states]
