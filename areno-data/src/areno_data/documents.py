"""The reader of text files. A document is one `text` row, which SFT cuts into chunks."""

import json
from typing import Any

from areno.internal import JsonRows
from areno.plugin import DataFile
from areno_data.layouts.messengers import whatsapp_export
from areno_data.other_formats import refuse_other_format


def read_document(file: DataFile) -> Any:
    refuse_other_format(file.path)
    text = file.text()
    if file.path.suffix.lower() == ".txt":
        if _starts_with_rows(text):
            return JsonRows(file.path)
        if export := whatsapp_export(text):
            return [export]
    return [{"text": text}]


def _starts_with_rows(text: str) -> bool:
    """JSON is often saved as .txt. Read as a document, it would train the model on its syntax."""
    start = text.lstrip("[ \t\n")
    try:
        return isinstance(json.JSONDecoder().raw_decode(start)[0], dict)
    except (ValueError, RecursionError):
        return start.startswith('{"')
