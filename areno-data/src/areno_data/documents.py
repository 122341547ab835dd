"""The reader of text files. A document is one `text` row, which SFT cuts into chunks."""

import json
import re
from typing import Any

from areno.internal import JsonRows
from areno.plugin import DataFile
from areno_data.layouts.messengers import whatsapp_export
from areno_data.other_formats import refuse_other_format
from areno_data.tables import read_delimited


def read_document(file: DataFile) -> Any:
    refuse_other_format(file.path)
    text = file.text()
    if file.path.suffix.lower() == ".txt":
        if _starts_with_rows(text):
            return JsonRows(file.path)
        if _starts_with_header(text, file):
            return read_delimited(file)
        # A program's log has the same form, so the name must say so too.
        is_chat = file.part.name or re.search(r"(?i)whatsapp|^_chat$", file.path.stem)
        if is_chat and (export := whatsapp_export(text)):
            return [export]
    return [{"text": text}]


def _starts_with_header(text: str, file: DataFile) -> bool:
    """Excel saves a table with tabs as .txt."""
    names = [cell.strip(' "').lower() for cell in text[:10_000].partition("\n")[0].split("\t")]
    return len(names) > 1 and any(name in file.columns for name in names)


def _starts_with_rows(text: str) -> bool:
    """JSON is often saved as .txt. Read as a document, it would train the model on its syntax."""
    start = text.lstrip("[ \t\n")
    try:
        return isinstance(json.JSONDecoder().raw_decode(start)[0], dict)
    except (ValueError, RecursionError):
        return start.startswith('{"')
