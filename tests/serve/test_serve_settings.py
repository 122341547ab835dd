"""`areno serve` takes its flags from the settings that runs have."""

import pytest

from areno_serve import standalone
from helpers.commands import areno, succeeds


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(standalone, "run_server", (configs := []).append)
    return configs


def test_of_the_variables_only_the_key_is_read(served, monkeypatch):
    for name, value in {"API_KEY": "k", "PORT": "tcp://127.0.0.1:80", "DTYPE": "bfloat16"}.items():
        monkeypatch.setenv(f"ARENO_{name}", value)
    succeeds("serve --model-path m --kv-block-size 4 --eager-decode")
    (config,) = served
    assert (config.api_key, config.port, config.dtype) == ("k", 8000, "auto")
    assert (config.runtime_config().kv_block_size, config.eager_decode) == (4, True)


@pytest.mark.parametrize("flag", ["--port 70000", "--max-queue 0", "--dtype int8", "--tp-size x"])
def test_a_bad_value_is_refused_by_its_flag(served, flag):
    result = areno(f"serve --model-path m {flag}")
    assert result.exit_code == 2 and flag.split()[0] in result.output and not served
