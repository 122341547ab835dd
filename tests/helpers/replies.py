"""These helpers cut a reply into pieces, and read its text and tool calls."""

from areno.chat.replies import ReplyReader, Text
from areno.chat.tool_parsers import ToolCall, choose_parser


def read(pieces, parser="hermes", names=("f", "g"), is_thinking=False):
    parser = choose_parser("", parser) if isinstance(parser, str) else parser
    schemas = names if isinstance(names, dict) else {name: {} for name in names}
    reader = ReplyReader(parser, schemas, parser.thinking, is_thinking)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", last=True)
    texts = (
        "".join(p.text for p in parts if isinstance(p, Text) and p.kind == kind)
        for kind in ("reasoning", "content")
    )
    return *texts, [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


def splits(text, first=1, stride=1):
    """Returns the text whole, by characters, and cut in two at every `stride`-th point."""
    return [[text], list(text), *([text[:i], text[i:]] for i in range(first, len(text), stride))]
