"""Writes an Ollama Modelfile: the model's stop tokens, its chat format and its reasoning."""

from collections.abc import Callable

from areno.internal import Source
from areno.plugin import Chat
from areno_tools.export.gguf.family import Family
from areno_tools.export.gguf.go_template import GoTemplate, block, reasoning_tags
from areno_tools.export.gguf.renderers import ReasoningModes, default_system_prompt
from areno_tools.export.gguf.vocabulary import adds_bos

Say = Callable[[str], None]


def modelfile(source: Source, family: Family, file_name: str, say: Say) -> str:
    stops = (source.tokenizer.decode([token]) for token in sorted(source.eos_ids))
    lines = [f'FROM "./{file_name}"', *(f'PARAMETER stop "{stop}"' for stop in stops)]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change what was trained
    if source.tokenizer.chat_template:
        chat = Chat(source.tokenizer, source.eos_ids)
        bos = source.tokenizer.bos_token if adds_bos(source) else ""
        if built_in := _built_in(chat, family, say):
            lines += built_in
        elif family.is_always_rendered:
            say("Ollama ignores this chat template, and uses the family's published one.")
        else:
            lines.append(f'TEMPLATE """{_template(chat, bos, say)}"""')
    return "\n".join([*lines, ""])


def _built_in(chat: Chat, family: Family, say: Say) -> list[str]:
    """Returns the lines that choose a renderer of Ollama's own, if one writes this chat format."""
    modes, system = ReasoningModes.of(chat), default_system_prompt(chat)
    renderer = next((each for each in family.renderers if each.matches(modes)), None)
    if not renderer or '"""' in system:
        return []
    if modes.is_off_by_default:
        say(
            "This model does not think by default, but in Ollama it does. Give it --think=false, "
            'or "think": false.'
        )
    lines = [f"RENDERER {renderer.name}", f"PARSER {renderer.parser}"]
    return [*lines, f'SYSTEM """{system}"""'] if system else lines


def _template(chat: Chat, bos: str, say: Say) -> str:
    modes, markers = ReasoningModes.of(chat), chat.chat_template.thinking
    default = GoTemplate(chat, bos)
    text = default.text()
    for difference in dict.fromkeys(default.differences):
        say(difference)
    if not markers:
        return text
    if modes.is_off_by_default:  # Ollama turns thinking on in every model that offers it
        say("Thinking is off in this model's template, so the Modelfile does not offer it.")
        return text
    if (without := GoTemplate(modes.off, bos).text()) != text:
        text = block("if and .IsThinkSet (not .Think)", without, text)
    return text + reasoning_tags(*markers)
