"""Runs tests/kernels/gpu/waits.py, which needs a GPU, on the null GPU."""


def test_the_host_waits_only_where_it_must(machine, root, monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", "cuda")
    tests = root / "tests/kernels/gpu/waits.py"
    output = machine("H100").python(f"-m pytest -q --tb=short --basetemp tmp {tests}").log.output
    assert " passed" in output and " skipped" not in output
