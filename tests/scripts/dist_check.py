"""Installs the last commit as users would, in new environments outside the checkout, and runs the
main job in each: train from a CSV, resume, report, evaluate, generate, export, serve."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from helpers import families, tiny

ROOT = Path(__file__).parents[2]
FAMILIES = {"llama": "llama", "qwen": "qwen3-moe", "gemma": "gemma4-text", "bailing": "ling3"}
FAMILIES |= {name: name for name in ("minicpm", "deepseek", "nemotron")}
SDK_JOB = """
import sys
from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence

with Trainer(1, sys.argv[1], custom_config=ArenoConfig(optimizer={"lr": 1e-2})) as trainer:
    row, params = TrainSequence(tokens=[30, 31, 32, 33]), SamplingParams(greedy=True)
    for _ in range(30):
        trainer.train([row], lambda _, logprobs: -logprobs.mean())
    (result,) = trainer.rollout_token_batch([[30]], 1, params)
assert result.sequences[0].resp_tokens[:3] == [31, 32, 33], result
"""


def run(*command, fails=False, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    output = result.stdout + result.stderr
    assert bool(result.returncode) == fails, f"{command} gave {result.returncode}:\n{output}"
    return output


class Environment:
    def __init__(self, name, python=sys.executable):
        run(python, "-m", "venv", name)
        self.python, self.areno = (
            Path(name, "bin", each).absolute() for each in ("python", "areno")
        )

    def install(self, *targets, constraints=ROOT / "constraints.txt", **variables):
        pinned = ("--constraint", constraints) if constraints else ()
        run(self.python, "-m", "pip", "install", "--no-compile", *pinned, *targets, **variables)

    def remove(self, *names):
        run(self.python, "-m", "pip", "uninstall", "--yes", *names)

    def offers(self):
        reports = json.loads(subprocess.check_output([self.areno, "plugins", "--json"]))
        return {report["distribution"]: report["offers"] for report in reports}

    def main_job(self, name):
        assert "OK    C++ kernels" in run(self.areno, "check")
        Path("rows.csv").write_text("question,answer\n" + "what is 2 + 3?,5\n" * 8)
        Path("reward.py").write_text("def reward_fn(record): return len(set(record.completion))")
        inputs = "--ckpt llama --dataset-path rows.csv --reward reward.py --max-new-tokens 8"
        for steps in "12":
            run(
                self.areno,
                "train",
                *inputs.split(),
                "--resume",
                "--save-path",
                name,
                "--max-steps",
                steps,
            )
        metrics = [*map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())]
        assert [(line["step"], line["train/logprob_gap_max"]) for line in metrics] == [
            (1, 0),
            (2, 0),
        ]
        ranks = "--world-size", "2", "--max-steps", "1", "--save-path", f"{name}-ranks"
        run(self.areno, "train", *inputs.split(), *ranks)
        run(self.areno, "env")
        run(self.areno, "report", name)
        run(self.areno, "eval", *inputs.split())
        run(self.areno, "init", *inputs.split()[:4], "--output", f"{name}-first/recipe.toml")
        run(self.areno, "generate", *inputs.split(), "--output", f"{name}.jsonl")
        run(self.areno, "export", name, f"{name}-export")
        run(self.python, "-c", "import areno_tools.export.gguf_file")
        run(self.areno, "plugins", "new", f"{name}-idea", "--kind", "model")
        command = [self.areno, "serve", "--model-path", name, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1] + "/chat/completions"
                body = {
                    "messages": [{"role": "user", "content": "hi"}],
                    "max_tokens": 3,
                    "ignore_eos": True,
                }
                with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
                    assert json.load(reply)["usage"]["completion_tokens"] == 3
            finally:
                server.terminate()
        print(f"OK  the main job, from {name}", flush=True)

    def readme_example(self):
        """Runs the README's commands as they are written, on the real model that they name."""
        blocks = re.findall(r"```sh\n(.*?)```", Path("source/README.md").read_text(), re.DOTALL)
        commands = next(block for block in blocks if "areno train" in block)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, ".venv").symlink_to(self.python.parents[1])
            assert "Saved step 2" in run(
                "bash", "-ec", f"cd {folder}\n. .venv/bin/activate\n{commands}"
            )


def built(name, suffix):
    (path,) = Path("dist").glob(f"areno_{name.replace('-', '_')}-*{suffix}")
    return path


def with_dependencies(name):
    """Returns a distribution and those of ours that it needs, but for core, without `areno-`."""
    project = tomllib.loads(Path(f"source/areno-{name}/pyproject.toml").read_text())["project"]
    needed = {*re.findall(r"\bareno-([\w-]+)", " ".join(project["dependencies"]))} - {"core"}
    return {name}.union(*map(with_dependencies, needed))


def check_install_hints(place):
    """With only core, a family and the algorithms, each other feature names its distribution."""
    Path("few.jsonl").write_text('{"prompt": "hi"}\n' * 2)
    Path("few.csv").write_text("prompt\nhi\n")
    Path("agent.py").write_text("def run_episode(example, client): return 1")
    train = "train --ckpt llama --max-steps 1 --max-new-tokens 2 --reward length=2 --dataset-path"
    for distribution, commands in {
        "data": [f"{train} few.csv", f"{train} owner/name"],
        "distributed": [f"{train} few.jsonl --world-size 2"],
        "serve": [f"{train} few.jsonl --agent-fn agent.py", "serve", "online"],
        "tools": ["report", "export", "eval", "check", "env", "plugins new"],
    }.items():
        for command in commands:
            output = run(place.areno, *command.split(), fails=True)
            assert f"Install areno-{distribution}" in output, f"{command}:\n{output}"
    run(place.areno, *f"{train} few.jsonl --save-path few".split())
    print("OK  a minimal install trains, and names each distribution that it lacks", flush=True)


def from_wheels():
    place = Environment("wheels-venv")
    place.install(built("core", ".whl"))
    for family, checkpoint in FAMILIES.items():
        needed = with_dependencies(f"models-{family}")
        assert f"Install areno-models-{family}" in run(
            place.python, "-c", SDK_JOB, checkpoint, fails=True
        )
        place.install(*(built(name, ".whl") for name in needed))
        run(place.python, "-c", SDK_JOB, checkpoint)
        place.remove(*(f"areno-{name}" for name in needed))
        print(f"OK  core and areno-models-{family} alone", flush=True)

    place.install(*(built(name, ".whl") for name in ("algos", *with_dependencies("models-llama"))))
    check_install_hints(place)

    place.install(*Path("dist").glob("*.whl"))
    place.main_job("wheels")
    for flags, library in (
        ("--dataset-path owner/name --reward reward.py", "datasets"),
        ("--dataset-path rows.csv --reward math", "math-verify"),
        ("--dataset-path rows.csv --agent-fn agent.py", "openai"),
    ):
        output = run(place.areno, "train", "--ckpt", "llama", *flags.split(), fails=True)
        assert f"`pip install {library}`" in output, output
    print("OK  a missing extra is named", flush=True)

    offers = place.offers()
    # A family that builds on another distribution goes before it.
    plugins = [name.removeprefix("areno-") for name in offers if name != "areno-core"]
    for each in sorted(plugins, key=lambda each: -len(with_dependencies(each))):
        place.remove(name := f"areno-{each}")
        del offers[name]
        assert place.offers() == offers
    print("OK  removing a plugin removes only its names", flush=True)


def from_sdists():
    place = Environment("sdists-venv")
    place.install(*Path("dist").glob("*.tar.gz"))
    place.main_job("sdists")

    for variables in ({"ARENO_BUILD_EXT": "0"}, {"CC": "/no/compiler", "CXX": "/no/compiler"}):
        place.install("source/areno-kernels", **variables)
        said = run(place.areno, "check")
        assert "WARN  The C++ kernels were not built" in said and "slower" in said, said
        assert "attention" in said and "`pip install ./areno-kernels`" in said, said
    (leftovers,) = Path("source/areno-kernels/build").glob("lib.*/areno_kernels/cpu")
    for target in ("portable", "avx2", "avx512"):
        (leftovers / f"_{target}.abi3.so").write_text("built for another machine")
    place.install("source/areno-kernels")
    assert "OK    C++ kernels" in run(place.areno, "check")
    print("OK  the kernels install with no compiler, and the advice then builds them", flush=True)


def from_git():
    place = Environment("git-venv")
    place.install(f"git+{ROOT.as_uri()}")
    place.main_job("git")


def at_lower_bounds():
    files = [Path("source/pyproject.toml"), *Path("source").glob("areno-*/pyproject.toml")]
    needs = {
        n for file in files for n in tomllib.loads(file.read_text())["project"]["dependencies"]
    }
    pins = sorted(need.replace(">=", "==") for need in needs if ">=" in need)
    place = Environment("lowest-venv")
    place.install(*Path("dist").glob("*.whl"), *pins, constraints=None)
    place.readme_example()
    place.main_job("lowest")
    print(f"OK  the README's example, with {len(pins)} libraries at their lower bounds", flush=True)


def newest_python_with_torch():
    """A new Python comes out some months before torch is built for it."""
    assert shutil.which("micromamba"), "Install micromamba, or set NEWEST_PYTHON."
    wanted = "python"
    for folder in ("./newest", "./second-newest"):
        run("micromamba", "create", "--yes", "--prefix", folder, "-c", "conda-forge", wanted, "pip")
        python = f"{folder}/bin/python"
        trial = [python, "-m", "pip", "install", "--dry-run", "--no-deps", "torch"]
        if not subprocess.run(trial, capture_output=True).returncode:
            return python
        version = re.search(r"3\.\d+", run(python, "--version"))[0]
        print(f"pip finds no torch for Python {version}.", flush=True)
        wanted = f"python<{version}"
    raise AssertionError("pip finds no torch for either of the newest Pythons.")


def on_newest_python():
    """Uses NEWEST_PYTHON, or else fetches conda-forge's newest that torch is built for."""
    python = os.environ.get("NEWEST_PYTHON") or newest_python_with_torch()
    place = Environment("newest-venv", python)
    place.install("./source", constraints=None)
    place.readme_example()
    place.main_job("newest-run")
    print(f"OK  the README's example, on {run(place.python, '--version').strip()}", flush=True)


CHECKS = (from_wheels, from_sdists, from_git, at_lower_bounds, on_newest_python)


def main():
    """Runs the checks that the arguments name, or all of them."""
    checks = [{check.__name__: check for check in CHECKS}[name] for name in sys.argv[1:]] or CHECKS
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run("git", "clone", ROOT, "source")
        for member in sorted(Path("source").glob("areno-*")):
            run(sys.executable, "-m", "build", "--outdir", "dist", member)
        for name in FAMILIES.values():
            (tiny if name == "llama" else families).save(Path(name), name)
        for check in checks:
            check()
            shutil.rmtree(*Path().glob("*-venv"))


if __name__ == "__main__":
    main()
