"""The model families that are written as GGUF. To add one, subclass `Family` and list it here."""

from areno_tools.export.gguf.families import gemma, granite, llama, qwen
from areno_tools.export.gguf.family import Family

FAMILIES: tuple[type[Family], ...] = (
    *(llama.Llama, llama.Mistral, llama.Ministral3, llama.SmolLM3),
    *(qwen.Qwen2, qwen.Qwen3, qwen.Qwen3Moe, qwen.Qwen35, qwen.Qwen35Moe),
    *(gemma.Gemma2, gemma.Gemma3, gemma.Gemma4),
    *(granite.Granite, granite.Granite4),
)
