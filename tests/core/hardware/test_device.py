"""Each card gets a precision that it has, and a run says why it passes a GPU over."""

import pytest
import torch

from areno.api import ArenoError
from areno.base.config import RuntimeConfig
from areno.hardware.device import Placement, device_warning
from helpers.trainers import opened


@pytest.fixture
def card(monkeypatch):
    def install(name, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)

    return install


@pytest.mark.parametrize(
    ("capability", "placement"),
    [
        ((7, 0), "on cpu in float32"),
        ((7, 5), "on cuda in float16"),
        ((8, 6), "on cuda in bfloat16"),
    ],
)
def test_auto_takes_the_precision_that_the_card_has(card, capability, placement):
    card("card", capability)
    assert str(Placement.of(RuntimeConfig())) == placement


def test_a_precision_that_the_device_lacks_is_refused(card):
    with pytest.raises(ArenoError, match="float16 needs a GPU"):
        Placement.of(RuntimeConfig(dtype="float16"))
    card("Tesla T4", (7, 5))
    with pytest.raises(ArenoError, match=r"Tesla T4 has no bf16\. Use --dtype float16"):
        Placement.of(RuntimeConfig(dtype="bfloat16"))


def test_a_trainer_says_once_why_it_passed_a_gpu_over(card, ckpt, caplog):
    card("Tesla V100", (7, 0))
    for device in ("auto", "cpu"):
        with opened(ckpt, dtype="auto", runtime={"device": device}):
            assert caplog.messages == [
                "Computing on the CPU, not the GPU: the Tesla V100 is older than Turing (sm_75)."
            ]


def test_a_gpu_that_torch_cannot_see_and_rocm_are_named(card, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    assert device_warning("auto") is None
    monkeypatch.setattr("shutil.which", lambda _: "/usr/bin/nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "this torch is a build for CPUs" in device_warning("auto")
    card("MI300X", (9, 4))
    assert device_warning("auto") is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "untested on ROCm" in device_warning("auto")
