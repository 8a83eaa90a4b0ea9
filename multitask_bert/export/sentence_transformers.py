"""Export a run's encoder and pooling as a directory that sentence-transformers loads."""

from pathlib import Path

from multitask_bert.config import Settings
from multitask_bert.encoders import sentence_modules
from multitask_bert.errors import UserError
from multitask_bert.export.huggingface import write_huggingface
from multitask_bert.files import write_json
from multitask_bert.inference.embedder import VectorConfig, open_embedding_source
from multitask_bert.model import ModelConfig, MultitaskModel


def write_sentence_transformers(
    run: str | Path, directory: Path, base_model: str | Path | None = None
) -> None:
    """Write the model whose `encode` gives the vectors of `Embedder(run).sentences`."""
    source = open_embedding_source(run, base_model)
    if not source.encoder.is_transformer:
        raise UserError(f"{run} has an ELMo encoder, which cannot be exported; use `embed`")
    vector_config = VectorConfig.from_encoder_config(source.encoder.config)
    vector_config.check_supported(str(run))
    settings = Settings(model=str(run))
    model = MultitaskModel(ModelConfig(settings, source.encoder)).eval()
    write_huggingface(model, vector_config.make_task(source, settings), directory)
    write_modules(vector_config, source.encoder.config.hidden_size, directory)


def write_modules(vector_config: VectorConfig, hidden_size: int, directory: Path) -> None:
    """Use the class paths and keys of the published models, which every version reads."""
    names = ["Transformer", "Pooling"] + (["Normalize"] if vector_config.normalize else [])
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]
    write_json(directory / sentence_modules.MODULES_FILE, modules)
    transformer_config = {"max_seq_length": vector_config.max_length, "do_lower_case": False}
    write_json(directory / sentence_modules.TRANSFORMER_FILE, transformer_config)
    write_json(directory / sentence_modules.MODEL_FILE, {"similarity_fn_name": "cosine"})
    modes = vector_config.pooling.split("+")
    pooling_config: dict[str, object] = {"word_embedding_dimension": hidden_size}
    if modes == [mode for mode in sentence_modules.POOLING_FLAGS if mode in modes]:
        pooling_config |= {
            flag: mode in modes for mode, flag in sentence_modules.POOLING_FLAGS.items()
        }
    else:  # the flags cannot express another order
        pooling_config["pooling_mode"] = modes
    write_json(directory / "1_Pooling" / "config.json", pooling_config)
