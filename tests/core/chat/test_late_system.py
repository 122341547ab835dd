"""A system message in mid-chat reaches the model, in its place, under every published template."""

import re

import pytest

from areno_algos.encoding import encode_turns
from helpers import templates
from helpers.marks import slow

QUICK = {"qwen3", "qwen3_vl", "gptoss", "cohere", "deepseek_r1_distill", "qwen3_5_think", "mistral"}
QUICK |= {"cohere2"}
ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
CALL = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"q": 1}}}
PICTURE = {"type": "image", "image": "a.png"}


def chat_of_shape(shape):
    """Each letter is a message, which says its own number. `c` is a call, and has no text."""
    fields = {"c": {"content": "", "tool_calls": [CALL]}, "t": {"tool_call_id": CALL["id"]}}
    return [
        {"role": ROLES[letter], "content": f"W{index}w"} | fields.get(letter, {})
        for index, letter in enumerate(shape)
    ]


def shown_in(text):
    return [*map(int, re.findall(r"W(\d+)w", text))]


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in templates.PUBLISHED])
def test_a_late_system_message_is_shown_once_and_in_order(name):
    chat = templates.chat_for(name)
    shapes = ["us", "uss", "usu", "uasu", "usaus", "uasau", "uassu"]
    shapes += ["sus", "susasus"] * (name not in ("gemma", "mistral_v3"))  # they take no system
    shapes += ["ucts", "uctsu", "usctsau"] * chat.chat_template.shows_calls
    for shape in shapes:
        expected = [index for index, letter in enumerate(shape) if letter != "c"]
        assert shown_in(chat.render(chat_of_shape(shape))) == expected, shape


@pytest.mark.parametrize(
    ("shape", "turns"),
    [
        ("sus", "system\nW0w<|im_end|>\n<|im_start|>user\nW1w\n\nW2w<|im_end|>"),
        ("uasu", "W1w<|im_end|>\n<|im_start|>user\nW2w\n\nW3w<|im_end|>"),
        ("ucst", "W3w\n</tool_response><|im_end|>\n<|im_start|>user\nW2w<|im_end|>"),
    ],
)
def test_it_joins_the_user_turn_beside_it_and_parts_no_call_from_its_result(shape, turns):
    assert turns in templates.chat_for("qwen3_vl").render(chat_of_shape(shape))


def test_a_template_that_shows_it_keeps_its_role():
    assert "<|im_start|>system\nW2w" in templates.chat_for("qwen3").render(chat_of_shape("sus"))


def test_it_joins_a_turn_that_has_an_image():
    asked = [{"role": "user", "content": [PICTURE]}, {"role": "system", "content": "RULE"}]
    assert "<|vision_end|>\n\nRULE<|im_end|>" in templates.chat_for("qwen3_vl").render(asked)


def test_a_row_with_one_is_trained_after_it_and_nothing_is_noted():
    notes = []
    chat = templates.chat_for("qwen3_5_think").with_options({}, notes.append)
    (row,) = encode_turns(chat, chat_of_shape("susa"))
    assert shown_in(chat.decode(row.tokens)) == [0, 1, 2, 3] and not notes
    assert shown_in(chat.decode([row.tokens[i] for i in row.trained_indices()])) == [3]
