"""Under default settings, whole published shapes keep to their budgets of memory and graphs."""

import pytest

from null_gpu.hollow import CONFIGS

DEFAULTS = "--dataset-path train.jsonl --reward reward.py --max-steps 2"
# By default this many sequences may run at once, each with a prompt and a reply of these tokens.
SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 64, 1024, 3071
MAPPING_BYTES = 20 << 20  # torch grows a segment in these steps
COLABS_HOST_BYTES = 12e9


def cache_bytes(config, tokens):
    return tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2


@pytest.mark.parametrize(
    ("gpus", "flags"), [(1, ""), (2, "--world-size 2 --fsdp")], ids=["alone", "fsdp"]
)
def test_full_training_pins_captures_and_maps_little(machine, model, subtests, gpus, flags):
    log = machine("H100", gpus).train(f"--ckpt {model('qwen3-0.6b')} {DEFAULTS} {flags}")
    later = log.after(r"step 1/2")
    # The weights are in the first large segment. The cache has a segment to itself.
    caches = [max([size for size in own if size > 1e8][1:]) for own in log.segment_bytes()]
    print(f"{log.pinned_bytes=:,} {caches=} {log.count('capture')=} {later.count('capture')=}")
    with subtests.test("pinned memory"):
        assert 0 < log.pinned_bytes < 1.5e9
    with subtests.test("graphs"):
        assert later.count("replay") and not later.count("capture")
    with subtests.test("cache"):
        can_fill = cache_bytes(CONFIGS["qwen3-0.6b"], SEQUENCES * (PROMPT_TOKENS + NEW_TOKENS))
        assert len(caches) == gpus and max(caches) < can_fill + 2 * MAPPING_BYTES


@pytest.mark.parametrize(
    ("name", "flags"), [("qwen3-0.6b", ""), ("qwen3-8b", "--quantize nf4")], ids=["lora", "qlora"]
)
def test_the_longest_replies_train_on_a_colabs_t4(machine, model, name, flags):
    colab = machine("T4", endless_replies=True)
    log = colab.train(f"--ckpt {model(name)} {DEFAULTS} --lora-rank 16 {flags}")
    resident_bytes = colab.runs[-1].resident_bytes
    print(f"{log.device_bytes=:,} {resident_bytes=:,} {log.pinned_bytes=:,}")
    assert not log.count("out_of_memory")
    assert resident_bytes + log.pinned_bytes < COLABS_HOST_BYTES
