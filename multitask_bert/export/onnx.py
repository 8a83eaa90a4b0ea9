"""Export a run's heads over one encoder as an ONNX model, and verify it under onnxruntime."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bert import PackedSequences
from multitask_bert.data.batching import Batch, pack_sequences
from multitask_bert.errors import UserError
from multitask_bert.export.tokenizer import write_tokenizer
from multitask_bert.export.verification import FP32_TOLERANCE, verify_head
from multitask_bert.files import write_json
from multitask_bert.inference.onnx_model import (
    EXTRA_OUTPUTS_FILE,
    INPUT_NAMES,
    MODEL_FILE,
    PREDICTOR_DIRECTORY,
    build_inputs,
    get_features_name,
    get_head_path,
    open_session,
    write_predictor_files,
)
from multitask_bert.inference.shared_pass import encode_once, reads_same_tokens
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.pretraining.heads import MaskedLMHead

log = logging.getLogger(__name__)
INT8_TOLERANCE = 0.3


class PaddedSequences(PackedSequences):
    """Padding is kept as masked tokens, so that no shape depends on the data."""

    def pad(self, x: Tensor) -> Tensor:
        return x.reshape(*self.mask.shape, *x.shape[1:])

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)


class OnnxWrapper(nn.Module):
    """The encoder and heads over padded inputs: [B, outputs] each, or [B, L, outputs] per token.

    The last outputs are the features of the tasks in `window_features`.
    """

    def __init__(self, model: MultitaskModel, tasks: Sequence[Task], trace_batch: Batch) -> None:
        super().__init__()
        self.model = model
        self.tasks = tasks
        self.heads = [model.get_head(task.name) for task in tasks]
        self.shares_indices = reads_same_tokens(self.heads, [trace_batch] * len(tasks))
        # The graph runs every head, so a head of pairs must accept another task's odd batch.
        self.pads_to_pairs = len(set(map(has_two_towers, tasks))) == 2
        self.window_features = {}  # the traced batch's, for heads that average them over windows
        for task in tasks:
            features = model.extract_features(task.name, trace_batch) if task.uses_windows else None
            if isinstance(features, Tensor) and features.ndim == 2:
                self.window_features[task.name] = features

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = [input_ids, attention_mask, token_type_ids]
        batch_size = input_ids.shape[0]
        if self.pads_to_pairs:
            row_indices = torch.arange(2 * ((batch_size + 1) // 2))
            inputs = [torch.cat([x, x[:1]]).index_select(0, row_indices) for x in inputs]
        batch = Batch(build_padded_sequences(*inputs))
        batches = [batch] * len(self.heads)
        head_states = encode_once(self.model, self.heads, batches, self.shares_indices)

        def remove_padding_row(task: Task, tensor: Tensor) -> Tensor:
            has_padding_row = self.pads_to_pairs and not has_two_towers(task)
            return tensor.index_select(0, torch.arange(batch_size)) if has_padding_row else tensor

        outputs = []
        feature_outputs = []
        for task, head, states in zip(self.tasks, self.heads, head_states, strict=True):
            if task.name in self.window_features:
                features = head.features(states, batch)
                feature_outputs.append(remove_padding_row(task, features))
                logits = task.to_logits(head(features))
            else:
                logits = task.to_logits(head.forward_all_tokens(states, batch))
            task_outputs = [batch.tokens.pad(logits) if task.per_token else logits]
            if isinstance(head, MaskedLMHead) and head.next_sentence:
                cls_states = batch.tokens.pad(states[-1])[:, 0]
                task_outputs.append(head.next_sentence(head.pool(cls_states)))
            outputs += [remove_padding_row(task, tensor) for tensor in task_outputs]
        return *outputs, *feature_outputs


class HeadWrapper(nn.Module):
    def __init__(self, model: MultitaskModel, task: Task) -> None:
        super().__init__()
        self.head = model.get_head(task.name)
        self.task = task

    def forward(self, features: Tensor) -> Tensor:
        return self.task.to_logits(self.head(features))


def build_padded_sequences(
    input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
) -> PaddedSequences:
    batch_size, length = input_ids.shape
    indices = torch.arange(batch_size * length)
    return PaddedSequences(
        ids=input_ids.flatten(),
        token_type_ids=token_type_ids.flatten(),
        positions=torch.arange(length).expand(batch_size, length).flatten(),
        mask=attention_mask.bool(),
        packed_indices=indices.view(batch_size, length),
        padded_indices=indices,
    )


def has_two_towers(task: Task) -> bool:
    return getattr(task, "two_towers", False)


def list_output_names(model: MultitaskModel, tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Return the names of `OnnxWrapper`'s outputs, by task."""
    output_names = {}
    for task in tasks:
        prefix = f"{task.name}." if len(tasks) > 1 else ""
        output_names[task.name] = [f"{prefix}logits"]
        head = model.get_head(task.name)
        if isinstance(head, MaskedLMHead) and head.next_sentence:
            output_names[task.name].append(f"{prefix}next_sentence_logits")
    return output_names


def trace_module(
    module: nn.Module, inputs: dict[str, Tensor], shape: dict[int, Any], output_names: list[str]
) -> Any:
    """Return the ONNX program of `module`, whose `inputs` all have the dynamic axes of `shape`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=[shape] * len(inputs),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch cannot convert this model to ONNX ({reason:.200}); export a single --task, or "
            "use `predict`"
        ) from error


@torch.no_grad()
def write_graphs(model: MultitaskModel, tasks: Sequence[Task], directory: Path, int8: bool) -> None:
    """Write MODEL_FILE, and the graphs that `predict` needs for windows."""
    tokenizer = tasks[0].tokenizer
    ids, spans = tokenizer.encode(["a b", "c"] * 4)  # another shape than `verify_head` uses
    trace_batch = Batch(pack_sequences(ids, spans.reshape(4, 2, 2), tokenizer))
    inputs = dict(zip(INPUT_NAMES, build_inputs(trace_batch, tokenizer), strict=True))
    takes_pairs = all(map(has_two_towers, tasks))
    batch_dim = 2 * torch.export.Dim("pairs") if takes_pairs else torch.export.Dim("batch")
    shape = {0: batch_dim, 1: torch.export.Dim("length", max=tasks[0].model_max_length)}
    wrapper = OnnxWrapper(model, tasks, trace_batch)
    output_names = list_output_names(model, tasks)
    names = [*chain(*output_names.values()), *map(get_features_name, wrapper.window_features)]
    program = trace_module(wrapper, inputs, shape, names)
    if int8:
        write_quantized(program.model_proto, directory / MODEL_FILE)
    else:
        program.save(directory / MODEL_FILE)
    (directory / PREDICTOR_DIRECTORY).mkdir()
    move_extra_outputs(directory, [task_names[0] for task_names in output_names.values()])
    for name, features in wrapper.window_features.items():
        head = HeadWrapper(model, model.tasks[name])
        shape = {0: torch.export.Dim("batch")}
        program = trace_module(head, {"features": features}, shape, ["logits"])
        program.save(get_head_path(directory, name))


def write_quantized(model_proto: Any, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # The quantizer transposes weights, and then fails on their recorded shapes.
    del model_proto.graph.value_info[:]
    logging.disable(logging.WARNING)
    # Without reduce_range, the int8 accumulators saturate on CPUs that lack VNNI.
    quantize_dynamic(
        model_proto, path, per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul"]
    )
    logging.disable(logging.NOTSET)


def move_extra_outputs(directory: Path, kept_names: Sequence[str]) -> None:
    """Leave `kept_names` as the outputs of MODEL_FILE, and declare the rest in another file."""
    import onnx

    model_proto = onnx.load(directory / MODEL_FILE, load_external_data=False)
    patch = onnx.ModelProto()
    for output in list(model_proto.graph.output):
        if output.name not in kept_names:
            patch.graph.output.append(output)
            model_proto.graph.output.remove(output)
    onnx.save(model_proto, directory / MODEL_FILE)
    (directory / PREDICTOR_DIRECTORY / EXTRA_OUTPUTS_FILE).write_bytes(patch.SerializeToString())


def write_tokenizers(tasks: Sequence[Task], directory: Path) -> dict[str, str]:
    """Write the first task's tokenizer in `directory`, and each that differs in a subdirectory.

    Return each task's tokenizer directory, relative to `directory`.
    """
    paths_by_variant: dict[tuple[bool, bool, int], str] = {}
    paths: dict[str, str] = {}
    for task in tasks:
        variant = task.adds_prefix_space, task.self_supervised, task.max_length
        if variant not in paths_by_variant:
            path = paths_by_variant[variant] = f"tokenizer-{task.name}" if paths else "."
            (directory / path).mkdir(exist_ok=True)
            # A head may read token_type_ids to find a pair's texts, even if the encoder does not.
            write_tokenizer(
                task, task.max_length, use_token_type_ids=True, directory=directory / path
            )
        paths[task.name] = paths_by_variant[variant]
    return paths


def describe_task(task: Task) -> dict[str, Any]:
    exported_keys = ("name", "kind", "labels", "learned")
    description = {key: value for key, value in asdict(task.spec).items() if key in exported_keys}
    return description | {"max_length": task.max_length, "two_towers": has_two_towers(task)}


def write_onnx(model: MultitaskModel, tasks: Sequence[Task], directory: Path, int8: bool) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError(
            "--format onnx requires optional packages; run `pip install onnx onnxruntime onnxscript`"
        )
    output_names = list_output_names(model, tasks)
    write_graphs(model, tasks, directory, int8)
    tokenizer_paths = write_tokenizers(tasks, directory)
    session = open_session(directory / MODEL_FILE)

    def compute_logits(output_name: str, inputs: Mapping[str, Tensor]) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        return torch.from_numpy(session.run([output_name], feed)[0])

    tolerance = INT8_TOLERANCE if int8 else FP32_TOLERANCE
    descriptions = []
    for task in tasks:
        output_name = output_names[task.name][0]
        tokenizer_path = tokenizer_paths[task.name]
        run_model = partial(compute_logits, output_name)
        error = verify_head(model, task, directory / tokenizer_path, run_model, tolerance)
        log.info(f"{task.name}: under onnxruntime the logits have a relative error of {error:.1e}.")
        descriptions.append(
            describe_task(task) | {"output": output_name, "tokenizer": tokenizer_path}
        )
    if len(tasks) == 1:
        write_json(directory / "task.json", descriptions[0])
    else:
        write_json(directory / "tasks.json", descriptions)
    write_predictor_files(model, output_names, directory)
