"""This module changes a checkpoint's chat template, for this process and all that it saves."""

import json
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.chat.chat import Chat, as_chat
from areno.checkpoint.source import GENERATION_FILE, Source

_TEMPLATE_FILE = "chat_template.jinja"
_MARK = "\u2063probe\u2063"


def chat_of(source: Source, **template_options: Any) -> Chat:
    reader = source.adapter.image_reader(json.loads(json.dumps(source.config)), source.folder)
    return Chat(source.tokenizer, source.eos_ids, reader, **template_options)


def customise_chat(
    source: Source,
    template_file: Path | None = None,
    system_prompt: str | None = None,
    adapter: Path | None = None,
) -> None:
    """Sets the chat template of `source`. `template_file` overrides the template of `adapter`.

    The system prompt is written into the template, so any program that loads the checkpoint uses
    it, for chats that bring none of their own.
    """
    if template_file is None and adapter and (adapter / _TEMPLATE_FILE).is_file():
        template_file = adapter / _TEMPLATE_FILE
    if not (template_file or system_prompt):
        return
    tokenizer = source.tokenizer
    if template_file:
        template = read_text(template_file.expanduser(), "chat template")
    elif tokenizer.chat_template:
        template = tokenizer.get_chat_template()
    else:
        raise ArenoError(f"{source.name} has no template for --system-prompt: add --chat-template.")
    if system_prompt:
        turn = json.dumps({"role": "system", "content": system_prompt}, ensure_ascii=False)
        template = (
            "{%- if messages[0]['role'] != 'system' %}"
            f"{{%- set messages = [{turn}] + messages %}}{{%- endif %}}{template}"
        )
    tokenizer.chat_template = template
    chat = Chat(tokenizer)
    text = chat.render(
        [*as_chat("question?"), {"role": "assistant", "content": _MARK}],
        add_generation_prompt=False,
    )
    if "question?" not in text or (system_prompt or "").strip() not in text:
        lost = "system prompt" if "question?" in text else "user's message"
        raise ArenoError(f"The chat template does not show the {lost}. Give another.")

    source.side_files = {
        path: content
        for path, content in source.side_files.items()
        if path.parts[0] not in ("additional_chat_templates", "chat_template.json")
    } | {Path(_TEMPLATE_FILE): template.encode()}
    settings = source.side_json("tokenizer_config.json")
    if settings.pop("chat_template", None):  # some programs read this one first
        _set_json(source, "tokenizer_config.json", settings)

    # A base model's files do not know the token with which the template ends a turn.
    after = chat.encode(text.rpartition(_MARK)[2].strip())[:1]
    if after and after[0] in tokenizer.added_tokens_decoder and after[0] not in source.eos_ids:
        source.eos_ids |= {after[0]}
        ends = {"eos_token_id": sorted(source.eos_ids)}
        _set_json(source, GENERATION_FILE, source.side_json(GENERATION_FILE) | ends)


def _set_json(source: Source, name: str, content: dict[str, Any]) -> None:
    source.side_files[Path(name)] = (json.dumps(content, indent=2) + "\n").encode()
