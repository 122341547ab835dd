"""The fallback shows a model images through its own processor and tower, or refuses them."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

import areno
from areno.api import ArenoConfig, ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.batch.tokens import ids_of
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno.testing import perturb
from helpers import families, videos
from helpers.pictures import asking, noise

ID = families.ID
TEXT = families.BASE | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
SIZE = {"size": {"height": 16, "width": 16}}


def template(marker):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '" + marker + "' }}"
        "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def words(marker, **named):
    """Like Gemma's, it has a token for each short run of line breaks."""
    settings = json.loads(families.tokenizer().backend_tokenizer.to_str())
    last = max(token["id"] for token in settings["added_tokens"])
    settings["model"]["vocab"] |= {
        token["content"]: token["id"] for token in settings["added_tokens"]
    }
    settings["model"]["vocab"] |= {"Ċ" * n: last + n - 1 for n in (2, 3, 4)}
    settings["model"]["merges"] += [["Ċ", "Ċ"], ["ĊĊ", "ĊĊ"], ["ĊĊ", "Ċ"]]
    settings["pre_tokenizer"]["use_regex"] = False
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(settings)),
        eos_token="<|im_end|>",
        bos_token="<|im_start|>",
        chat_template=template(marker),
        **named,
    )


def llava():
    config = hf.LlavaConfig(
        text_config=TEXT | {"model_type": "mistral"},
        vision_config=TOWER,
        image_token_index=ID("<image>"),
    )
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    counts = {
        "patch_size": 4,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return config, hf.LlavaProcessor(pictures, words("<image>"), **counts)


def gemma3():
    """Its template's placeholder is not the token that repeats, and an image sees itself whole."""
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    text = TEXT | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {f"{name}_index": ID(token) for name, token in marks.items()}
    config = hf.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=4, **ids)
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(**SIZE), words("<|image>", **marks), image_seq_length=4
    )


def paligemma():
    tower = TOWER | {"projection_dim": 32}
    config = hf.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma"},
        vision_config=tower,
        projection_dim=32,
        image_token_index=ID("<image>"),
    )
    pictures = hf.SiglipImageProcessorPil(**SIZE)
    pictures.image_seq_length = 16
    return config, hf.PaliGemmaProcessor(pictures, words("<image>", image_token="<image>"))


def saved(folder, build):
    config, processor = build()
    torch.manual_seed(0)
    model = perturb(hf.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("build", [llava, gemma3])
@pytest.mark.parametrize("unfrozen", [False, True])
def test_sampling_and_training_see_what_transformers_sees(tmp_path, build, unfrozen):
    (theirs, processor), pictures = saved(tmp_path / "base", build), [noise(0), noise(1, 24, 32)]
    config = ArenoConfig(unfreeze_mm_tower=unfrozen, seed=0)
    with areno.Trainer(1, tmp_path / "base", custom_config=config) as trainer:
        params = SamplingParams(max_new_tokens=5, ignore_eos=True, seed=3)
        (result,) = trainer.rollout_batch([asking(*pictures)], 1, params)
        row = TrainSequence.from_rollout(result.prompt_tokens, result.sequences[0], 1)
        assert trainer.train([row], grpo_loss_fn)["logprob_gap_max"] < 1e-4
        trainer.save_checkpoint(tmp_path / "trained")
    text = processor.tokenizer.apply_chat_template(
        asking(*pictures), tokenize=False, add_generation_prompt=True
    )
    inputs = processor(
        text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False
    )
    assert inputs["input_ids"][0].tolist() == ids_of(result.prompt_tokens)
    ids = torch.tensor([ids_of(row.tokens)])
    kinds = {"token_type_ids": (ids == ID("<|image|>")).int()} if build is gemma3 else {}
    logits = theirs(input_ids=ids, pixel_values=inputs["pixel_values"], **kinds).logits[0, -6:-1]
    expected = logits.log_softmax(1).gather(1, ids[0, -5:, None])[:, 0]
    assert row.logprobs[-5:] == pytest.approx(expected.tolist(), abs=1e-4)
    trained = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "trained")
    before, after = (
        next(each.model.multi_modal_projector.parameters()) for each in (theirs, trained)
    )
    assert torch.equal(before, after) != unfrozen


def test_internvl_gives_the_logits_of_transformers(tmp_path):
    """An image becomes several tiles and a thumbnail. The processor needs torchvision."""
    config = hf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=TOWER | {"use_qk_norm": True},
        image_token_id=ID("<|image|>"),
        image_seq_length=4,
    )
    torch.manual_seed(0)
    perturb(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    marks = {"start_image": "<|image>", "end_image": "<image|>", "context_image": "<|image|>"}
    marks = {f"{name}_token": text for name, text in (marks | {"video": "<|video_pad|>"}).items()}
    words("<|image|>", **marks).save_pretrained(tmp_path)
    hf.GotOcr2ImageProcessorPil(**SIZE).save_pretrained(tmp_path)
    settings = {"processor_class": "InternVLProcessor", "image_seq_length": 4}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    parts = [{"type": "image", "image": noise(0, 48, 32)}, {"type": "text", "text": "and"}]
    chat = [{"role": "user", "content": [*parts, {"type": "image", "image": noise(1, 16, 16)}]}]
    job = {"folder": tmp_path, "chat": chat}
    (ids, logits), (our_ids, our_logits) = videos.with_torchvision(job, job | {"by": "areno"})
    assert our_ids == ids and ids.count(ID("<|image|>")) == 4 * (6 + 1 + 1)
    torch.testing.assert_close(our_logits, logits, atol=1e-4, rtol=0)
    with pytest.raises(ArenoError, match="install `torchvision`"):
        chat_of(Source(tmp_path)).encode_prompt(chat)


def test_an_image_that_would_be_seen_wrongly_is_refused_before_any_pass(tmp_path):
    saved(tmp_path, paligemma)
    with pytest.raises(ArenoError, match=r"cannot give this model images.*see later ones"):
        chat_of(Source(tmp_path)).encode_prompt(asking(noise(0)))


@pytest.mark.slow
def test_smolvlm_gives_the_greedy_text_of_transformers():
    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (64, 256), "white")
    ImageDraw.Draw(picture).ellipse((4, 100, 60, 156), fill="red")
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
    chat = [{"role": "user", "content": parts}]
    with areno.Trainer(1, name) as trainer:
        (result,) = trainer.rollout_batch([chat], 1, SamplingParams(greedy=True, max_new_tokens=12))
    inputs = hf.AutoProcessor.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    theirs = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
    assert ids_of(result.prompt_tokens) + result.sequences[0].resp_tokens == expected
