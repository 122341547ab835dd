"""Values of settings that several commands have. Listing commands imports no pydantic for them."""

from typing import Literal

Hub = Literal["hf", "modelscope"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16"]
AttnBackend = Literal["auto", "flash", "native"]
