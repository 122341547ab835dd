"""Measures, with no GPU, what the host does for one: this checkout beside an earlier commit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "dfb9e16"
MEASURES = ["decode_time", "lora_launches", "captures", "top_p_launches"]


def install(commit: str, folder: Path) -> list[Path]:
    """Installs `commit` in `folder`, and returns the paths of its packages and test helpers."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder / "site"]
    variables = os.environ | {"ARENO_BUILD_EXT": "0"}
    subprocess.run([*pip, *folder.glob("areno-*")], env=variables, check=True)
    return [folder / "site", folder / "tests"]


def measure(name: str, paths: list[Path]) -> dict[str, float]:
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TRITON_INTERPRET": "1"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, Path(__file__).with_name("host_side.py"), name]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sides = [ROOT / "tests"], install(args.commit, Path(folder))
        for name in args.only:
            ours, theirs = (measure(name, paths) for paths in sides)
            for what, value in ours.items():
                print(f"{what}: {value:.4g} here, {theirs[what]:.4g} at {args.commit}", flush=True)


if __name__ == "__main__":
    main()
