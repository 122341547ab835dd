"""The choices of shared settings, apart from config.py so that `areno --help` needs no pydantic."""

from typing import Literal

Hub = Literal["hf", "modelscope"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
AttnBackend = Literal["auto", "flash", "native"]
