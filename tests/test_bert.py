import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import build_vocabulary, compute_relative_error, make_padded_inputs

from base_bert import Checkpoint, CheckpointError
from bert import BertModel, PackedSequences
from multitask_bert.data.tokenizer import Tokenizer


def test_bert_base_matches_course_reference_outputs(public_data_directory):
    reference = np.load(public_data_directory / "reference" / "bert_outputs.npz")
    ids = torch.from_numpy(reference["input_ids"])
    with torch.no_grad():
        outputs = BertModel.from_pretrained("bert-base-uncased")(ids, (ids != 0).long())
    for name, selection in (
        ("last_hidden_state", ids.numpy() != 0),
        ("pooler_output", slice(None)),
    ):
        np.testing.assert_allclose(
            outputs[name].numpy()[selection], reference[name][selection], rtol=1e-3, atol=1e-5
        )


def test_checkpoint_opens_from_cache_without_network(public_data_directory, monkeypatch):
    directory = Checkpoint.open("bert-base-uncased").directory
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert Checkpoint.open("bert-base-uncased").directory == directory


def test_from_pretrained_reports_connection_error(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    with pytest.raises(CheckpointError, match="check the name and the network"):
        BertModel.from_pretrained("nobody/nothing")


def test_encode_selected_indices_match_full_output(tiny_checkpoint):
    model = BertModel.from_pretrained(tiny_checkpoint)
    tokens = PackedSequences.from_padded(*make_padded_inputs([5, 8]))
    indices = torch.tensor([0, 5, 7])
    depths = (0, 0.5, 1)
    for actual, full_output in zip(
        model.encode(tokens, indices, depths), model.encode(tokens, None, depths), strict=True
    ):
        torch.testing.assert_close(actual, full_output[indices])


def test_from_pretrained_loads_legacy_names_from_bin_file(tiny_checkpoint, tmp_path):
    def to_legacy_name(name):
        name = name.removeprefix("bert.")
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    directory = shutil.copytree(tiny_checkpoint, tmp_path / "legacy")
    tensors = load_file(f"{tiny_checkpoint}/model.safetensors")
    legacy_tensors = {to_legacy_name(name): tensor for name, tensor in tensors.items()}
    torch.save(legacy_tensors, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    actual = BertModel.from_pretrained(directory).state_dict()
    expected = BertModel.from_pretrained(tiny_checkpoint).state_dict()
    assert compute_relative_error(actual, expected) == 0


def test_from_pretrained_rejects_pickle_with_non_tensor_objects(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "pickled")
    (directory / "model.safetensors").unlink()
    (directory / "pytorch_model.bin").write_bytes(pickle.dumps({"x": shutil.which}, protocol=2))
    with pytest.raises(CheckpointError, match="more than weights"):
        BertModel.from_pretrained(directory)


def test_from_pretrained_names_missing_tensor(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "part")
    tensors = load_file(f"{tiny_checkpoint}/model.safetensors")
    del tensors["bert.encoder.layer.1.attention.self.key.bias"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layer\.1\.attention\.self\.key\.bias"):
        BertModel.from_pretrained(directory)


def test_from_pretrained_rejects_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(CheckpointError, match="gpt2"):
        BertModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("do_lower_case", [True, False])
def test_tokenizer_follows_do_lower_case(tiny_checkpoint, tmp_path, do_lower_case):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "cased")
    (directory / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": do_lower_case}))
    ids, _ = Tokenizer.load(directory).encode(["The"])
    assert ids.tolist() == [build_vocabulary().index("the" if do_lower_case else "[UNK]")]
