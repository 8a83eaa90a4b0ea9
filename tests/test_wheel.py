import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT, SAMPLE, read_metrics, write_file


def test_wheel_has_one_package_and_ignores_same_named_modules(tiny_checkpoint):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", ROOT], check=True
    )
    (wheel,) = Path("dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"multitask_bert"}
    pip_flags = "--no-deps", "--no-index", "--target", "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_flags, wheel], check=True)
    for name in ("datasets", "bert", "evaluation", "optimizer", "multitask_classifier"):
        write_file(f"site/{name}/__init__.py", "raise SystemExit('not the wheel\\'s own module')")
    command = [
        "site/bin/multitask-bert",
        "--model",
        tiny_checkpoint,
        "--epochs",
        "1",
        "--run_dir",
        "run",
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": "site"})
    assert read_metrics("run")["sample"]
    assert read_metrics("run")["dev"].keys() == {"sst", "para", "sts"}

    subprocess.run(
        [command[0], "submit", "run"], check=True, env=os.environ | {"PYTHONPATH": "site"}
    )
    (archive,) = Path("submission").glob("*.zip")
    shutil.unpack_archive(archive, "unpacked")
    assert {path.name for path in Path("unpacked").rglob("*.csv")} == {
        path.name for path in Path("submission").glob("*.csv")
    }
    requirements = Path("unpacked/requirements.txt").read_text().splitlines()
    assert len(requirements) == len((ROOT / "requirements.txt").read_text().split())
    subprocess.run(
        [sys.executable, "multitask_classifier.py", *command[1:], "--data_dir", SAMPLE],
        check=True,
        cwd="unpacked",
        env=os.environ | {"PYTHONPATH": ""},
    )
    assert read_metrics("unpacked/run")["dev"].keys() == {"sst", "para", "sts"}
