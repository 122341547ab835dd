"""Checks what only a GPU can show: that the results there are right, how fast, and in what memory.

It needs no network, as every model is random. Each stage has a process of its own, so that the
check goes on after any failure. The summary comes last, and is also written as JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
TESTS = {"kernels": ["test_triton.py", "test_libraries.py"], "runs": ["whole_runs.py", "waits.py"]}
MEASURES = [
    *("machine", "exactness", "learning", "commands", "resuming", "ranks"),
    *("decoding", "stepping", "capped", "qlora"),
]
# Without USE_HUB_KERNELS=0, `transformers` looks for kernels on the hub.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}


def command_of(stage: str, device: str, scratch: Path, result: Path) -> list[Any]:
    if stage in MEASURES:
        return [Path(__file__).with_name("gpu_stages.py"), stage, device, scratch, result]
    files = [ROOT / "tests/kernels/gpu" / name for name in TESTS[stage]]
    return ["-m", "pytest", "-q", "--numprocesses", "4", f"--junitxml={result}", *files]


def read_tests(report: Path) -> dict[str, Any]:
    cases = [*ElementTree.parse(report).iter("testcase")]
    failed = {
        case.get("name"): fault.get("message")
        for case in cases
        for fault in case
        if fault.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    figures = {"passed": len(cases) - len(failed) - skipped, "skipped": skipped}
    return figures | ({"failure": ", ".join(map(str, failed)), "faults": failed} if failed else {})


def run(stage: str, device: str, scratch: Path, seconds: float) -> dict[str, Any]:
    """Runs a stage, and returns its figures. They include a "failure" unless it passed."""
    result, start = scratch / f"{stage}.result", time.perf_counter()
    command = [sys.executable, *command_of(stage, device, scratch, result)]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])  # for its helpers
    variables = os.environ | OFFLINE | {"TEST_DEVICE": device, "PYTHONPATH": os.pathsep.join(paths)}
    try:
        ended = subprocess.run(command, env=variables, stderr=subprocess.PIPE, timeout=seconds)
        errors = ended.stderr.decode(errors="replace")
        print(errors, end="", file=sys.stderr, flush=True)
        last = errors.strip().rpartition("\n")[2]
        crash = {"failure": f"exit status {ended.returncode}: {last}", "errors": errors[-4000:]}
        figures = crash if ended.returncode else {}
    except subprocess.TimeoutExpired:
        figures = {"failure": f"it did not end in {seconds:.0f} s"}
    if result.exists():
        figures |= read_tests(result) if stage in TESTS else json.loads(result.read_text())
    return figures | {"seconds": time.perf_counter() - start}


def summarise(stage: str, figures: dict[str, Any]) -> str:
    shown = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in figures.items()
        if name not in ("errors", "faults", "top_kernels")
    )
    verdict = "FAIL" if "failure" in figures else "SKIP" if "skipped_because" in figures else "OK"
    return f"{verdict:4}  {stage}: {', '.join(shown)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="measure on the CPU, at tiny sizes")
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *MEASURES], help="stages to run")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each stage")
    args, found = parser.parse_args(), {}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for stage in args.only or (MEASURES if args.tiny else [*TESTS, *MEASURES]):
            print(f"Checking {stage}", flush=True)
            found[stage] = run(stage, "cpu" if args.tiny else "cuda", Path(scratch), args.timeout)
            args.output.write_text(json.dumps(found, indent=2) + "\n")
    print(f"\nSummary, which {args.output} has in full:")
    print(*(summarise(*each) for each in found.items()), sep="\n")
    return any("failure" in figures for figures in found.values())


if __name__ == "__main__":
    sys.exit(main())
