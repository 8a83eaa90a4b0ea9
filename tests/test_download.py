import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from support import get_error_message, run_cli, write_file

from multitask_bert.cli import download


@pytest.fixture
def file_server(tmp_path, monkeypatch):
    blob_ids = {
        name: download.compute_blob_id(write_file(f"served/{name}", name).read_bytes())
        for name in download.BLOB_IDS
    }
    server = HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(download, "SOURCE", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(download, "BLOB_IDS", blob_ids)
    yield
    server.shutdown()
    server.server_close()


def test_compute_blob_id_matches_git():
    assert download.compute_blob_id(b"") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def test_download_fetches_each_file_once(file_server):
    run_cli("download")
    assert {path.name: path.read_text() for path in Path("data").iterdir()} == {
        name: name for name in download.BLOB_IDS
    }
    Path("served/sts-dev.csv").unlink()
    run_cli("download")


def test_download_discards_corrupt_or_missing_file(file_server):
    write_file("served/ids-sst-train.csv", "tampered")
    assert "checksum" in get_error_message(run_cli, "download")
    Path("served/ids-sst-train.csv").unlink()
    assert "check the network" in get_error_message(run_cli, "download")
    assert not Path("data").exists()


def test_download_keeps_existing_file_and_skips_its_other_splits(file_server):
    write_file("data/quora-dev.csv", "2023")
    assert "another split" in get_error_message(run_cli, "download")
    assert Path("data/quora-dev.csv").read_text() == "2023"
    assert not Path("data/quora-train.csv").exists()
    assert Path("data/sts-train.csv").exists()
