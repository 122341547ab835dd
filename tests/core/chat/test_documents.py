"""A document's text is read and any other attachment is refused by name, wherever it stands."""

import base64
import json

import pytest

from areno.api import ArenoError
from areno.chat.messages import read_chat

TEXT = "Prix: 3 €"
BASE64 = base64.b64encode(TEXT.encode()).decode()
TEXT_PART = {"type": "text", "text": TEXT}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
PLACES = {
    "message": lambda parts: {"role": "user", "content": parts},
    "tool message": lambda parts: {"role": "tool", "content": parts},
    "function output": lambda parts: {"type": "function_call_output", "output": parts},
    "tool result": lambda parts: {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}],
    },
}


def document(**source):
    return {"type": "document", "source": source}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("part", "title"),
    [
        (document(type="text", media_type="text/plain", data=TEXT) | {"title": "T"}, "T\n"),
        (document(type="base64", media_type="text/csv", data=BASE64), ""),
        (document(type="content", content=[TEXT_PART]), ""),
        (document(type="content", content=TEXT), ""),
        ({"type": "search_result", "title": "T", "source": "S", "content": [TEXT_PART]}, "T\nS\n"),
        ({"type": "file", "file": {"file_data": f"data:text/plain;base64,{BASE64}"}}, ""),
        ({"type": "input_file", "filename": "a.json", "file_data": BASE64}, "a.json\n"),
        ({"type": "resource", "resource": {"uri": "notes://1", "text": TEXT}}, "notes://1\n"),
    ],
)
def test_a_documents_text_is_read(place, part, title):
    (message,) = read_chat([PLACES[place]([{"type": "text", "text": "See:"}, part])])
    assert message["content"] == f"See:\n{title}{TEXT}"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("part", "words"),
    [
        (document(**PDF), "'document' is 'application/pdf'"),
        (document(type="url", url="a.pdf"), "'document' holds no text"),
        (document(type="file", file_id="file_1"), "'document' holds no text"),
        (document(type="base64", media_type="text/plain", data="/w=="), "'document' is not UTF-8"),
        (document(type="content", content=[document(**PDF)]), "'document'"),
        ({"type": "input_file", "file_data": "data:application/pdf;base64,AA=="}, "'input_file'"),
        ({"type": "file", "file": {"file_id": "file_1"}}, "'file' holds no text"),
        ({"type": "resource", "resource": {"uri": "a", "blob": "AA=="}}, "'resource'"),
        ({"type": "input_audio", "input_audio": {"data": "AA=="}}, "'input_audio'"),
        ({"type": "audio", "data": "AA==", "mimeType": "audio/wav"}, "'audio'"),
        ({"type": "audio_url", "audio_url": {"url": "a.wav"}}, "'audio_url'"),
    ],
)
def test_any_other_attachment_is_refused_by_name(place, part, words):
    with pytest.raises(ArenoError, match=words):
        read_chat([PLACES[place]([part])])


def test_an_unknown_block_in_a_tool_result_is_refused_by_name():
    with pytest.raises(ArenoError, match="'hologram'"):
        read_chat([PLACES["tool result"]([TEXT_PART, {"type": "hologram", "data": "AA=="}])])


@pytest.mark.parametrize(
    "data",
    [
        [{"type": "file", "file": "a.txt"}, {"type": "folder", "name": "b"}],
        {"type": "document", "data": {"pages": 3}},
        {"type": "video", "source": "camera", "seconds": 9},
        [{"type": "video", "url": "https://example.com/watch", "title": "A search's result"}],
    ],
)
def test_a_tools_data_that_has_a_type_stays_json(data):
    (message,) = read_chat([{"role": "tool", "content": data}])
    assert json.loads(message["content"]) == data
