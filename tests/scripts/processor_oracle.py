"""Runs chats through a checkpoint's own `AutoProcessor` and model, as `transformers` alone does.

Video processors need torchvision, whose compiled part fails beside a CPU build of torch. They use
only its Python part. So this process alone imports it, from where `make dev` put it.
"""

import pickle
import sys
from pathlib import Path
from types import ModuleType


def by_transformers(folder, chat, **options):
    """Returns the prompt's token ids, and the logits after each."""
    import torch
    import transformers
    from transformers.video_utils import load_video

    processor = transformers.AutoProcessor.from_pretrained(folder)
    parts = [p for m in chat if isinstance(m["content"], list) for p in m["content"]]
    if videos := [load_video(p["video"], backend="pyav") for p in parts if "video" in p]:
        options["videos"], options["video_metadata"] = map(list, zip(*videos, strict=True))
    inputs = processor(
        text=[
            processor.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            )
        ],
        images=[p["image"] for p in parts if "image" in p] or None,
        return_tensors="pt",
        add_special_tokens=False,
        **options,
    )
    inputs.pop("video_metadata", None)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0]


def by_areno(folder, chat):
    """Does the same on our fallback, which uses the same processor."""
    from areno.batch.forest import merge
    from areno.batch.tokens import ids_of
    from areno.checkpoint.build import load_model
    from areno.checkpoint.chat import chat_of
    from areno.checkpoint.source import Source

    tokens, model = chat_of(Source(folder)).encode_prompt(chat), load_model(Source(folder))
    return ids_of(tokens), model.logits(model(merge([tokens])[0])).detach()


def run(by="transformers", **job):
    return {"transformers": by_transformers, "areno": by_areno}[by](**job)


if __name__ == "__main__":
    sys.path.append(str(Path(sys.prefix, "oracle")))
    sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps([run(**job) for job in pickle.loads(file.read_bytes())]))
