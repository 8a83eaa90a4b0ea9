"""The peers that go from texts to scores: CrossEncoder, onnxruntime and a transformers pipeline.

Each imports only what it needs, as its startup time and its memory are measured.
"""

import json
import sys
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from worker import serve_requests

# For each model input, the attribute of a tokenizers.Encoding that holds it.
ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
Scorer = Callable[[list[list[str]]], object]


def write_models(job: dict[str, Any]) -> None:
    """Save the encoder with a one-output head for all implementations. Its weights are random."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    directory = Path(job["model"])
    model_name = job["settings"]["model"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, num_labels=1, attn_implementation="eager"
    )
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(model_name).save_pretrained(directory)
    if job["settings"]["precision"] != "int8" or (directory / "int8.onnx").exists():
        return
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    input_names = list(ENCODING_FIELDS)
    exported_path = directory / "plain.onnx"
    fused_path = directory / "fused.onnx"
    torch.onnx.export(
        model,
        tuple(torch.ones(2, 8, dtype=torch.long) for _ in input_names),
        exported_path,
        input_names=input_names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in input_names},
        opset_version=17,
        dynamo=False,
    )
    config = model.config
    optimized_model = optimize_model(
        str(exported_path), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
    )
    optimized_model.save_model_to_file(str(fused_path))
    if not optimized_model.get_fused_operator_statistics()["Attention"]:
        sys.exit("onnxruntime did not fuse the attention, so the comparison would be unfair")
    quantize_dynamic(
        fused_path,
        directory / "int8.onnx",
        per_channel=True,
        extra_options={"DefaultTensorType": 1},
    )


def build_cross_encoder_scorer(job: dict[str, Any]) -> Scorer:
    import sentence_transformers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    use_bf16 = job["peer"]["bf16"] and job["settings"]["precision"] == "bf16"
    dtype = torch.bfloat16 if use_bf16 else torch.float32
    options = {"dtype": dtype, "attn_implementation": job["peer"]["attention"]}
    device = job["settings"]["device"]
    model = sentence_transformers.CrossEncoder(job["model"], device=device, model_kwargs=options)
    if job["peer"]["compile"]:
        model.model.base_model.compile(dynamic=True)
    batch_size = job["settings"]["batch_size"]
    return lambda pairs: model.predict(pairs, batch_size=batch_size)  # it sorts by length


def build_onnx_scorer(job: dict[str, Any]) -> Scorer:
    import numpy as np
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{job['model']}/tokenizer.json")
    tokenizer.enable_truncation(512)
    session = onnxruntime.InferenceSession(f"{job['model']}/int8.onnx")
    input_dtypes = {
        node.name: np.int32 if "int32" in node.type else np.int64 for node in session.get_inputs()
    }
    batch_size = job["settings"]["batch_size"]

    def score_pairs(pairs: list[list[str]]) -> object:
        encodings = tokenizer.encode_batch([tuple(pair) for pair in pairs])
        order = np.argsort([-len(encoding) for encoding in encodings])
        scores = np.empty(len(pairs))
        for start in range(0, len(pairs), batch_size):
            indices = order[start : start + batch_size]
            batch = [encodings[index] for index in indices]
            for encoding in batch:
                encoding.pad(len(batch[0]))
            inputs = {}
            for name, field in ENCODING_FIELDS.items():
                inputs[name] = np.array(
                    [getattr(encoding, field) for encoding in batch], input_dtypes[name]
                )
            scores[indices] = session.run(None, inputs)[0][:, 0]
        return scores

    return score_pairs


def main(job: dict[str, Any]) -> None:
    if job["name"] == "models":
        write_models(job)
    elif job["work"] == "text":
        import transformers

        transformers.logging.disable_progress_bar()
        print(transformers.pipeline("text-classification", job["model"])(job["text"]))
    else:
        build_scorer = (
            build_onnx_scorer if job["name"] == "onnxruntime" else build_cross_encoder_scorer
        )
        score_pairs = build_scorer(job)
        pairs = json.loads(Path(job["examples"]).read_text())[0]["texts"]
        serve_requests(len(score_pairs(pairs)) for _ in count())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
