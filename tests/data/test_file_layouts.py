"""Rows inside a wrapper, a row for each message, trees of messages, and chat apps' exports."""

import json
import zipfile
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.api import ArenoError
from areno.data.layouts import ColumnMapper
from helpers.commands import succeeds, write_rows
from helpers.rows import as_table, read, reply, user

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
ROWS = [{"question": f"q{n}", "answer": f"a{n}"} for n in range(3)]
CHAT = [user("Hi"), reply("Hello"), user("Why?"), reply("Because")]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_json(content, part="", indent=1, **options):
    Path("a.json").write_text(json.dumps(content, indent=indent))
    return read(f"a.json{part}", **options)


def chats(rows):
    return [row["messages"] for row in rows]


def test_the_files_that_people_sent_are_chats(ckpt):
    assert chats(read(FAULTS / "bare_chat_lines.jsonl")) == [
        [user(f"What is {n} plus 2?"), reply(f"It is {n + 2}.")] for n in range(2)
    ]
    assert chats(read(FAULTS / "oasst_messages.jsonl")) == [
        [user("What colour is the sky?"), reply("It is blue today.")]
    ]
    output = succeeds(f"train --dry-run --ckpt {ckpt} --dataset-path {FAULTS}/oasst_messages.jsonl")
    assert output.count("as 1 chats") == 1 and "sft" in output


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "content",
    [
        {"data": ROWS},
        {"text": "About", "data": ROWS},
        {"test": {"question": ["x"]}, "train": {k: [row[k] for row in ROWS] for k in ROWS[0]}},
        {"version": 2, "about": {"by": "us"}, "homework": ROWS},
        {"result": {"items": ROWS, "next": None}},
        {"test": ROWS[:1] * 9, "train": ROWS},
        {"features": [{"name": "question"}], "rows": [{"row_idx": 0, "row": r} for r in ROWS]},
        {key: [row[key] for row in ROWS] for key in ROWS[0]},
        *(
            json.loads(pandas.DataFrame(ROWS).to_json(orient=orient))
            for orient in ("columns", "split", "index")
        ),
    ],
)
def test_rows_are_found_in_a_wrapper(content, indent):
    found = read_json(content, indent=indent)
    assert [{key: row[key] for key in ROWS[0]} for row in found] == ROWS


def test_a_wrappers_split_is_chosen_as_a_folders_is(capsys):
    content = {"train": ROWS[1:], "test": ROWS[:1]}
    assert read_json(content) == ROWS[1:]
    assert "under 'train' of a.json, and not 'test'" in capsys.readouterr().err
    assert read_json(content, "::test") == read_json(content, splits=["test"]) == ROWS[:1]
    with pytest.raises(ArenoError, match="no rows under 'dev', only 'train', 'test'"):
        read_json(content, "::dev")


def test_a_wrappers_system_prompt_holds_for_each_row_and_columns_may_be_named():
    assert read_json({"system": "Be brief", "data": ROWS})[2] == {"system": "Be brief"} | ROWS[2]
    assert read_json({"msg": {"0": "a", "1": "b"}}, columns=["msg"]) == [{"msg": "a"}, {"msg": "b"}]


def test_a_wrapper_may_be_larger_than_a_row():
    rows = [{"text": "a" * 6_000_000}] * 3
    assert read_json({"data": rows}, indent=None) == rows


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "tools": [{"name": "f"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"prompt": "Solve these", "examples": ROWS},
        {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]},
        {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:2]},
        {"task": "Fix it", "files": [{"name": "a.py"}]},
    ],
)
def test_a_file_of_one_example_is_no_wrapper(row):
    assert read_json(row) == [row]


def test_a_loader_and_a_named_column_get_the_rows_as_written():
    Path("loader.py").write_text(
        "def f(p, default_loader, **_): return default_loader(p)[0]['data']"
    )
    assert read_json({"data": ROWS}, loader="loader.py:f") == ROWS
    assert read(FAULTS / "oasst_messages.jsonl", columns=["text"])[0]["role"] == "prompter"


def test_squads_questions_each_get_their_paragraph():
    asked = [{"question": "Who?", "answers": [{"text": "Ann"}, {"text": "Ann"}, {"text": "She"}]}]
    asked += [{"question": "Why?"}, {"question": "How?", "answers": [], "is_impossible": True}]
    article = {"title": "T", "paragraphs": [{"context": "Ann ran.", "qas": asked}]}
    assert read_json({"version": "1.1", "data": [article]}) == [
        {"prompt": "Ann ran.\n\nWho?", "response": "Ann", "answer": ["Ann", "She"]},
        {"prompt": "Ann ran.\n\nWhy?"},
        {
            "prompt": "Ann ran.\n\nHow?",
            "response": (none := "The text does not say."),
            "answer": [none],
        },
    ]


def test_a_table_with_a_row_for_each_message_gives_its_chats():
    said = [("b", 2, "Agent", "Yes"), ("a", 1, "Customer", "Hi"), ("b", 1, "Customer", "Open?")]
    said += [("a", 2, "Customer", "Anyone?"), ("a", 10, "Agent", "Hello")]
    keys = "Conversation ID", "Turn", "Speaker", "Text"
    Path("a.csv").write_text(as_table([dict(zip(keys, each, strict=True)) for each in said]))
    assert chats(read("a.csv")) == [
        [user("Open?"), reply("Yes")],
        [user("Hi\nAnyone?"), reply("Hello")],
    ]
    assert chats(read_json(CHAT)) == [CHAT]


def test_single_messages_keep_their_fields_their_ticket_and_their_time(capsys):
    chat = [user("Hi"), reply("Bad") | {"weight": 0}, reply("Good") | {"reasoning": "Hm"}]
    rows = [
        each | {"job_id": job, "timestamp": f"2024-05-01T09:0{minute}", "mood": "fine"}
        for job in (1, 2)
        for minute, each in reversed([*enumerate(chat)])
    ]
    assert chats(read_json(rows)) == [chat, chat]
    assert "Not used: the columns 'mood'" in capsys.readouterr().err
    Path("a.csv").write_text("message_id,parent_id,role,text\n1,,user,Hi\n2,1.0,assistant,Hello")
    assert chats(read("a.csv")) == [CHAT[:2]]


def test_a_speaker_or_a_chat_is_never_guessed():
    said = [{"role": by, "content": by} for by in ("developer", "user", "tutor")]
    with pytest.raises(ArenoError, match="add ::NAME"):
        read_json([user("Hi"), *said])
    roles = [each["role"] for each in read_json([said[1], *said], "::tutor")[1]["messages"]]
    assert roles == ["system", "user", "assistant"]
    with pytest.raises(ArenoError, match="nothing says which rows form a chat"):
        read_json([{"author": by, "text": "An essay"} for by in ("Human", "AI")])


def nested(parents, node=0):
    replies = [nested(parents, child) for child, parent in parents.items() if parent == node]
    return {"text": f"m{node}", "role": role_of(parents, node), "replies": replies}


def role_of(parents, node):
    return "assistant" if node and role_of(parents, parents[node]) == "prompter" else "prompter"


@given(st.lists(st.integers(0, 99), min_size=1, max_size=12), st.randoms())
def test_each_reply_of_a_tree_is_trained_once_after_its_own_ancestors(draws, random):
    parents = {node: draw % node for node, draw in enumerate(draws, 1)}
    flat = [
        {"message_id": n, "parent_id": parents.get(n), "role": role_of(parents, n), "text": f"m{n}"}
        for n in range(len(draws) + 1)
    ]
    random.shuffle(flat)
    for rows in (flat, [{"message_tree_id": "t", "prompt": nested(parents)}]):
        write_rows("a.jsonl", rows)
        trained = []
        for chat in chats(read("a.jsonl")):
            nodes = [int(message["content"][1:]) for message in chat]
            assert [0, *(parents[node] for node in nodes[1:])] == [nodes[0], *nodes[:-1]]
            trained += [
                n for n, m in zip(nodes[1::2], chat[1::2], strict=True) if "weight" not in m
            ]
        assert sorted(trained) == [
            node for node in parents if role_of(parents, node) == "assistant"
        ]


def test_only_the_best_ranked_reply_is_kept_in_any_container(capsys):
    def message(name, parent, rank=None, deleted=False):
        role = "assistant" if parent else "prompter"
        row = {"message_id": name, "parent_id": parent, "role": role, "text": name}
        return row | {"rank": rank, "deleted": deleted}

    rows = [message("q", None), message("poor", "q", 2), message("good", "q", 1)]
    datasets.Dataset.from_list([*rows, message("spam", "q", 0, True)]).save_to_disk("d")
    assert chats(read("d")) == [[user("q"), reply("good")]]
    assert "2 messages are deleted, outranked" in capsys.readouterr().err


def chatgpt(*more):
    def node(parent, role, *parts, kind="text"):
        content = {"content_type": kind, "parts": list(parts)}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content}}

    mapping = {"root": {"parent": None, "message": None}, "s": node("root", "system", "")}
    mapping |= {"u1": node("s", "user", "Hi"), "old": node("u1", "assistant", "Regenerated")}
    mapping |= {
        "t": node("u1", "assistant", kind="thoughts"),
        "a1": node("t", "assistant", "Hello \ue200cite\ue202turn0\ue201"),
    }
    mapping |= {"u2": node("a1", "user", *more, "Why?"), "a2": node("u2", "assistant", "Because")}
    return {"title": "T", "mapping": mapping, "current_node": "a2"}


def test_chatgpts_export_gives_the_shown_branch_up_to_any_image(capsys):
    with zipfile.ZipFile("export.zip", "w") as archive:
        archive.writestr("conversations.json", json.dumps([chatgpt(), chatgpt({"asset": "x"})]))
        archive.writestr("user.json", '{"email": "a"}')
        archive.writestr("message_feedback.json", "[]")
    assert chats(read("export.zip")) == [CHAT, CHAT[:2]]
    assert "1 of the 2 chats of export.zip/conversations.json end before" in capsys.readouterr().err


def test_the_exports_of_claude_and_open_webui_give_their_chats():
    senders = {"user": "human", "assistant": "assistant"}
    thought = {"type": "thinking", "thinking": "Hm"}
    messages = [
        {"uuid": str(n), "sender": senders[each["role"]], "text": "Hm " + each["content"]}
        | {"content": [thought, {"type": "text", "text": each["content"]}]}
        for n, each in enumerate(CHAT)
    ]
    empty = {"uuid": "e", "chat_messages": []}
    assert chats(read_json([empty, {"uuid": "c", "chat_messages": messages}])) == [CHAT]
    nodes = {str(n): each | {"parentId": str(n - 1)} for n, each in enumerate(CHAT)}
    nodes["1"]["content"] = '<details type="reasoning" done="true">Hm</details>\nHello'
    history = {"messages": nodes | {"x": reply("Old") | {"parentId": "0"}}, "currentId": "3"}
    assert chats(read_json([{"chat": {"history": history}}])) == [CHAT]


def test_geminis_tuning_rows_are_chats_with_tools():
    call, result = {"name": "f", "args": {"x": 1}}, {"name": "f", "response": {"y": 2}}
    parts = [{"text": "Hi"}, {"functionCall": call}, {"functionResponse": result}, {"text": "2"}]
    contents = [{"role": ("user", "model")[n % 2], "parts": [p]} for n, p in enumerate(parts)]
    written = {"systemInstruction": {"parts": [{"text": "Be brief"}]}, "contents": contents}
    (row,) = read_json([written | {"tools": [{"functionDeclarations": [{"name": "f"}]}]}])
    row = ColumnMapper()(row)
    assert [(each["role"], each["content"]) for each in row["messages"]] == [
        *(("system", "Be brief"), ("user", "Hi"), ("assistant", "")),
        *(("tool", '{"y": 2}'), ("assistant", "2")),
    ]
    assert row["messages"][2]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert row["tools"][0]["function"]["name"] == "f"


SAID = [(1, "Bo", "Morning"), (1, "Ann", "Hi"), (1, "Ann", "Lunch?\nAt 1: ok"), (1, "Bo", "Yes")]
SAID += [(2, "Ann", "Again?"), (2, "Bo", "No"), (2, "Ann", "Fine")]
TELEGRAM = [
    {"type": "message", "date": f"2024-05-0{day}T09:00:00", "from": by, "text": [{"text": text}]}
    for day, by, text in SAID
]
DISCORD = [
    {"type": "Default", "timestamp": f"2024-05-0{day}T09:00", "author": {"name": by}, "content": t}
    for day, by, t in SAID
]
ANDROID = "5/1/24, 8:59\u202fAM - Messages are end-to-end encrypted.\n" + "".join(
    f"5/{day}/24, 9:00\u202fAM - {by}: {text}\n" for day, by, text in SAID
)
IOS = "\u200e[01.05.24, 08:59:00] Ann: \u200eimage omitted\n" + "".join(
    f"[0{day}.05.24, 09:00:00] {by}: {text}\n" for day, by, text in SAID
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"name": "Ann", "messages": [{"type": "service"}, *TELEGRAM]})),
        ("a.json", json.dumps({"chats": {"list": [{"messages": TELEGRAM}]}})),
        ("a.json", json.dumps({"guild": {}, "messages": DISCORD})),
        ("WhatsApp Chat with Ann.txt", ANDROID.replace("Yes", "Yes <This message was edited>")),
        ("_chat.txt", IOS),
    ],
    ids=["telegram", "telegram account", "discord", "android", "ios"],
)
def test_a_messengers_export_needs_only_the_name_to_imitate(name, text):
    Path(name).write_text(text)
    with pytest.raises(ArenoError, match=r"among 'Ann', 'Bo'\. .* add ::NAME"):
        read(name)
    assert chats(read(f"{name}::bo")) == [
        [user("Hi\nLunch?\nAt 1: ok"), reply("Yes")],
        [user("Again?"), reply("No")],
    ]


PLUGIN = """
from areno.plugin import Layout, hookimpl, lazy

ARENO_API_VERSION = 4

class Decks(Layout):
    def matches(self, first, rows, file):
        return "cards" in first

    def read(self, rows, file):
        return ({"prompt": q, "answer": a} for row in rows for q, a in row["cards"])

@hookimpl
def areno_layouts():
    return {"decks": lazy("THIS_MODULE:Decks")}
"""


def test_a_plugins_layout_applies_after_ours(install):
    install("decks", PLUGIN)
    assert read_json({"data": [{"cards": [["1", "2"], ["3", "4"]]}]}) == [
        {"prompt": "1", "answer": "2"},
        {"prompt": "3", "answer": "4"},
    ]
    with pytest.raises(ArenoError, match=r"(?s)The layout 'decks' failed.*ValueError"):
        read_json([{"cards": ["odd"]}])
