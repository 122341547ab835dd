"""Edits to a checkpoint's chat template and stop tokens.

They are saved with the model, so it is served as it was trained.
"""

import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.chat.chat import Chat, as_chat
from areno.chat.replies import opens_reasoning
from areno.chat.template import ChatTemplate
from areno.checkpoint.model_files import may_load
from areno.checkpoint.source import GENERATION_FILE, Source, read_json

_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_FILE = "tokenizer_config.json"
_PROCESSOR_FILE = "chat_template.json"
# These Jinja comments enclose what turns reasoning off, so that it can be taken out again.
_OFF, _END_OF_OFF = "{# no thinking #}", "{# end of no thinking #}"


def chat_of(source: Source, **template_options: Any) -> Chat:
    stop_at_end_of_turn(source)
    reader = source.adapter.image_reader(source.config_copy(), source.folder)
    return Chat(source.tokenizer, source.eos_ids, reader, **template_options)


def customise_chat(
    source: Source,
    template_file: Path | None = None,
    system_prompt: str | None = None,
    adapter: Path | None = None,
) -> None:
    """Sets the chat template of `source`, unless an earlier call has. `template_file` overrides the
    template of `adapter`.

    The system prompt is written into the template, so any program that loads the checkpoint uses
    it, for chats that bring none of their own.
    """
    if source.has_custom_template or not source.has_tokenizer:
        return
    if template_file:
        template = read_text(template_file.expanduser(), "chat template")
    else:
        template = _template_in(adapter.expanduser()) if adapter else ""
    if system_prompt:
        if not (template or source.tokenizer.chat_template):
            raise ArenoError(
                f"{source.name} has no template for --system-prompt: add --chat-template."
            )
        turn = json.dumps({"role": "system", "content": system_prompt}, ensure_ascii=False)
        template = (
            "{%- if messages[0]['role'] != 'system' %}"
            f"{{%- set messages = [{turn}] + messages %}}{{%- endif %}}"
        ) + (template or source.tokenizer.get_chat_template())
    if not (template or template_file):
        return
    _set_template(source, template)
    text = Chat(source.tokenizer).render(as_chat("question?")) if template else ""
    if "question?" not in text or (system_prompt or "").strip() not in text:
        lost = "system prompt" if "question?" in text else "user's message"
        raise ArenoError(f"The chat template does not show the {lost}. Give another.")


def add_tool_markup(source: Source) -> bool:
    """Makes the template show tools, calls and results, and returns whether it had to."""
    template = ChatTemplate(source.tokenizer)
    if not template.text or (template.shows_tools and template.shows_calls):
        return False
    markup = (resources.files(__package__) / "tool_markup.jinja").read_text(encoding="utf-8")
    _set_template(source, markup + template.text)
    return True


def disable_thinking(source: Source) -> None:
    """Makes the template turn reasoning off, unless its caller sets one of its options for that."""
    if not source.tokenizer.chat_template:
        return
    chat, question, was_custom = Chat(source.tokenizer), as_chat("?"), source.has_custom_template
    prompt, options = chat.render(question), chat.chat_template.thinking_options
    off, markers = options.for_effort("none"), chat.chat_template.thinking
    if markers and not options.switches and opens_reasoning(prompt, markers):
        # The template always opens the reasoning, so it is given a switch that closes it.
        closer = json.dumps(markers[1] + "\n\n" * prompt.endswith("\n"), ensure_ascii=False)
        when = "add_generation_prompt and not enable_thinking"
        if not chat.chat_template.opens_reasoning_after_result:
            when += " and messages[-1]['role'] != 'tool'"
        switch = "{% if " + when + " %}{{ " + closer + " }}{% endif %}"
        _set_template(source, chat.template.removesuffix("\n") + _OFF + switch + _END_OF_OFF)
    elif chat.with_options(off).render(question) != prompt:
        unset = " and ".join(f"{name} is not defined" for name in off)
        sets = "".join(f"{{%- set {name} = {json.dumps(value)} %}}" for name, value in off.items())
        switch = f"{{%- if {unset} %}}{sets}{{%- endif %}}"
        _set_template(source, _OFF + switch + _END_OF_OFF + chat.template)
    source.has_custom_template = was_custom  # the end-of-turn token is unchanged


def restore_thinking(source: Source) -> None:
    """Undoes a `disable_thinking` that was saved with the checkpoint."""
    if source.has_tokenizer and _OFF in (template := str(source.tokenizer.chat_template)):
        was_custom, edit = (
            source.has_custom_template,
            re.escape(_OFF) + ".*?" + re.escape(_END_OF_OFF),
        )
        _set_template(source, re.sub(edit, "", template, flags=re.DOTALL))
        source.has_custom_template = was_custom


def stop_at_end_of_turn(source: Source) -> None:
    """Makes the template's end of turn a stop token. A base model's files do not list it."""
    tokenizer = source.tokenizer
    after = tokenizer.encode(ChatTemplate(tokenizer).after_reply.strip(), add_special_tokens=False)
    # A later stop token will do for the model's own template, which the model was trained on.
    stops = source.eos_ids.intersection(after[:1] if source.has_custom_template else after)
    if after and after[0] in tokenizer.added_tokens_decoder and not stops:
        source.eos_ids |= {after[0]}
        ends = {"eos_token_id": sorted(source.eos_ids)}
        _set_json(source, GENERATION_FILE, source.side_json(GENERATION_FILE) | ends)


def _template_in(adapter: Path) -> str:
    """Returns the template that was saved beside an adapter, or "". Older libraries use JSON."""
    if (adapter / _TEMPLATE_FILE).is_file() and may_load(adapter / _TEMPLATE_FILE, adapter):
        return read_text(adapter / _TEMPLATE_FILE, "chat template")
    for name in (_TOKENIZER_FILE, _PROCESSOR_FILE):
        stored = read_json(adapter / name).get("chat_template")
        if isinstance(stored, list):
            stored = {each["name"]: each["template"] for each in stored}.get("default")
        if stored:
            return str(stored)
    return ""


def _set_template(source: Source, template: str) -> None:
    source.tokenizer.chat_template, source.has_custom_template = template, True
    source.side_files = {
        path: content
        for path, content in source.side_files.items()
        if path.parts[0] not in ("additional_chat_templates", _PROCESSOR_FILE)
    } | {Path(_TEMPLATE_FILE): template.encode()}
    settings = source.side_json(_TOKENIZER_FILE)
    if settings.pop("chat_template", None):  # some programs read this one first
        _set_json(source, _TOKENIZER_FILE, settings)


def _set_json(source: Source, name: str, content: dict[str, Any]) -> None:
    source.side_files[Path(name)] = (json.dumps(content, indent=2) + "\n").encode()
