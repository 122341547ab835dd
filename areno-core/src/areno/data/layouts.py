"""Common dataset layouts, mapped to the standard keys: `prompt`, `response`, `answer`, `messages`,
`chosen`, `rejected`, `tools` and `text`. Other columns stay as they are."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from areno.base.errors import ArenoError, did_you_mean
from areno.chat.chat import prefill_of
from areno.chat.messages import is_message, read_chat, read_tool, unpacked
from areno.chat.nesting import shallow
from areno.data.rows import CHAT_KEYS, REPLY_KEYS, Row

# Maps each of our keys to the columns that can stand for it, best first.
_NAMEABLE = {
    "prompt": ("prompt", "question", "problem", "query", "instruction"),
    "response": ("response", "completion", "output"),
    "answer": ("answer", "ground_truth", "reward_model.ground_truth", "solution"),
    "messages": ("messages", "conversations", "conversation", "input.messages"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "text": ("text",),
}
_SYNONYMS = _NAMEABLE | {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions", "function", "input.tools"),
}
NAMEABLE_KEYS = tuple(_NAMEABLE)  # each has a flag, such as --prompt-key
KNOWN_COLUMNS = frozenset(name for names in _NAMEABLE.values() for name in names)
_OVERRULES = {"response": ["messages"], "messages": ["prompt"], "text": ["messages", "prompt"]}
# These stand for a prompt and a response only together, in a row that has nothing else to read.
_COLUMN_PAIRS = (
    *((ask, reply) for ask in ("input", "inputs") for reply in ("response", "answer", "target")),
    *(("inputs", "targets"), ("input_text", "output_text"), ("context", "response")),
    *(("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("source", "target")),
)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_SPEAKER = re.compile(
    r"user|human|prompter|customer|assistant|(chat)?(gpt|bot)|model|ai|agent|system|tool", re.I
)
_THREAD_KEY = re.compile(r"(conv(ersation)?|dialog(ue)?|chat|thread|message|parent|turn)_?id|turn")

# Maps each key of a row to the written columns that its value was made from.
Origins = dict[str, set[str]]


class ColumnMapper:
    """Adds the standard keys to rows. `keys` holds the columns that the user named for them."""

    def __init__(self, keys: Mapping[str, str] | None = None, as_questions: bool = False) -> None:
        self.keys, self._as_questions = keys or {}, as_questions
        overruled = {other for key in self.keys for other in _OVERRULES.get(key, ())}
        self._overruled = overruled - {*self.keys}
        self._found: set[str] = set()
        self._lacked: dict[str, str] = {}  # each has its error
        self._copies: dict[tuple[str, ...], dict[str, tuple[str, ...]]] = {}

    def __call__(self, written: Row) -> Row:
        return self.traced(written)[0]

    def traced(
        self, written: Row, is_rendered: Callable[[str], bool] = lambda _: False
    ) -> tuple[Row, Origins]:
        """Returns the row with our keys, and where each key's value came from. A prompt that
        `is_rendered` stays text, since a chat template would wrap it a second time."""
        columns = tuple(key for key, value in written.items() if value is not None)
        if (copies := self._copies.get(columns)) is None:
            copies = self._copies[columns] = self._plan(columns)
        row, origins = dict(written), {column: {column} for column in written}
        for key, (column, *inner) in copies.items():
            value = _inner_value(written[column], inner)
            if value is not None:
                row[key], origins[key] = value, {column}
            elif key in self.keys:
                raise ArenoError(f"no value under '{self.keys[key]}' (--{key}-key).")

        for key in self.several_in(written):
            self._merge(key, written, row, origins)

        # A column that the user named beats a usual one that would be read in its place.
        for key in self._overruled:
            row.pop(key, None)
        if "answer" in self.keys and "solutions" in row:
            row["solutions"] = row["answer"]

        if "text" not in self.keys and is_lone_message(row):
            raise ArenoError(
                "the row is a single message, or a tree of messages, and not a whole chat. Put "
                "each chat in one row, as a 'messages' list with 'role' and 'content'."
            )
        _add_column_pair(row, origins)
        _add_alpaca_parts(row, origins)
        for key in filter(row.__contains__, CHAT_KEYS):
            row[key] = _chat_in(row[key], key)
        if row.get("messages") is not None:
            _add_chat_keys(row, origins)
        if row.get("system"):
            _add_system(row, origins, is_rendered)
        if "tools" in row:
            row["tools"] = _tools(row["tools"], is_meant="tools" in written)
        _continue_prefill(row)
        if self._as_questions:
            reply = origins.get("response") or origins.get("chosen") or set()
            row, origins = as_question(row), {"prompt": reply, "answer": reply} | origins
        return row, origins

    def several_in(self, written: Iterable[str]) -> list[str]:
        """Returns the keys for which the user named several of these columns."""
        names = {str(column).strip().lower() for column in written}
        return [k for k, v in self.keys.items() if "," in v and v.strip().lower() not in names]

    def refuse_absent(self) -> None:
        """Raises if a row has lacked one of several columns, and no row has had it."""
        for name in sorted(self._lacked.keys() - self._found):
            raise ArenoError(self._lacked[name])

    def _merge(self, key: str, written: Row, row: Row, origins: Origins) -> None:
        """Several columns are a prompt as paragraphs, and a reply as a JSON object."""
        plain, cells, used = {str(each).strip().lower(): each for each in written}, {}, set()
        for name in filter(None, map(str.strip, self.keys[key].split(","))):
            outer, *inner = [name] if name.lower() in plain else name.split(".")
            column = outer if outer in written else plain.get(outer.lower())
            value = _inner_value(written.get(column or ""), inner)
            if value is not None or (column and not inner):
                self._found.add(name)
            elif name not in self._lacked:
                hint = did_you_mean(name, map(str, written))
                self._lacked[name] = f"No row has a value under '{name}' (--{key}-key).{hint}"
            cells[name] = value.strip() or None if isinstance(value, str) else value
            used |= {column} if column else set()
        if key in ("prompt", "text"):
            row[key] = "\n\n".join(str(value) for value in cells.values() if value is not None)
        else:  # a field that is called `label` or `answer` must not be read as one
            rivals = {"answer", "solutions", *used, *(each.strip().lower() for each in used)}
            for rival in rivals - self.keys.keys() - {"prompt"}:
                row.pop(rival, None)
            row[key] = json.dumps(cells, ensure_ascii=False, default=str)
        origins[key] = used

    def _plan(self, columns: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """Returns the keys to add, each with its column and then any keys within that column."""
        plain = {str(column).strip().lower(): column for column in reversed(columns)}
        plain |= {column: column for column in columns}

        def path(name: str) -> tuple[str, ...] | None:
            for outer, *inner in ([name], name.split(".")):
                if (column := plain.get(outer, plain.get(outer.strip().lower()))) is not None:
                    return column, *inner
            return None

        copies: dict[str, tuple[str, ...]] = {key: (column,) for key, column in plain.items()}
        named = {name.strip().lower() for each in self.keys.values() for name in each.split(",")}
        several = self.several_in(columns)
        for key, names in _SYNONYMS.items():
            if key in several:
                copies.pop(key, None)
            elif wanted := self.keys.get(key):
                if not (found := path(wanted)):
                    hint = did_you_mean(wanted, map(str, columns))
                    raise ArenoError(f"no value under '{wanted}' (--{key}-key).{hint}")
                copies[key] = found
            elif found := next(filter(None, (path(n) for n in names if n not in named)), None):
                copies[key] = found
        return {key: found for key, found in copies.items() if (key,) != found}


def listed(columns: Any) -> Any:
    """Returns a recipe's list of columns as a flag gives it."""
    return ",".join(map(str, columns)) if isinstance(columns, list | tuple) else columns


def as_question(row: Row) -> Row:
    """Returns a row to be answered. A supervised row's reply stands for any missing `answer`."""
    if is_chat(reply := row.get("response") or row.get("chosen")) and reply:
        row, reply = {"prompt": reply[:-1]} | row, reply[-1]["content"]
    has_answer = row.get("answer") not in (None, "") or row.get("solutions") is not None
    return row | {"answer": reply} if reply and not has_answer else row


def tools_of(row: Row) -> list[Any] | None:
    """Returns the row's tool schemas, or None if its `tools` column holds anything else."""
    tools = row.get("tools")
    is_schemas = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return tools if is_schemas and tools else None


def uses_tools(row: Row) -> bool:
    turns = (turn for key in CHAT_KEYS if is_chat(row.get(key)) for turn in row[key])
    return bool(tools_of(row)) or any("tool_calls" in t or t["role"] == "tool" for t in turns)


def template_options_of(row: Row) -> dict[str, Any]:
    """Returns the options that the row gives the chat template, as TRL and verl write them."""
    options = unpacked(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise ArenoError("'chat_template_kwargs' must be an object.")
    if (thinking := row.get("enable_thinking")) not in (None, ""):
        options = {"enable_thinking": str(thinking).lower() in ("true", "1"), **options}
    return {name: value for name, value in options.items() if value is not None}


def is_chat(value: Any) -> bool:
    """Returns whether a value of a mapped row is a list of messages."""
    return isinstance(value, list) and all(isinstance(t, dict) and "role" in t for t in value)


def _add_column_pair(row: Row, origins: Origins) -> None:
    if any(row.get(key) is not None for key in ("prompt", "messages", "text")):
        return
    for ask, reply in _COLUMN_PAIRS:
        if isinstance(row.get(ask), str) and row.get(reply) is not None:
            row["prompt"], origins["prompt"] = row[ask], origins[ask]
            if reply not in KNOWN_COLUMNS and not {"response", "answer"} & row.keys():
                row["response"], origins["response"] = row[reply], origins[reply]
            return


def _inner_value(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = _structure_in(value)
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _structure_in(text: str) -> Any:
    """Parses JSON, or the Python literal that pandas saves in a table. Returns None for others."""
    try:
        return unpacked(text, "")
    except ArenoError:
        try:
            return shallow(ast.literal_eval(text.strip()), "")
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None


def _chat_in(value: Any, key: str) -> Any:
    """Returns `value` as messages if it holds a chat, and otherwise as it is."""
    if key == "messages" and value == "":
        return None
    if isinstance(value, str) and (key == "messages" or _CHAT_AS_TEXT.match(value)):
        parsed = _structure_in(value)
        if parsed is None and key == "messages":
            unpacked(value, key)  # raises, and says where the text is wrong
        if parsed is None and key != "response" and value.rstrip().endswith("}]"):
            raise ArenoError(f"'{key}' looks like a chat, but is not valid JSON. Save it as JSON.")
        if not (key == "messages" or _is_chat_text(parsed, key)):
            return value
        value = parsed
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # as BFCL has it
        value = value[0]
    turns = [value] if isinstance(value, dict) else value
    has_roles = isinstance(turns, list) and any(
        isinstance(turn, dict) and (turn.get("role") or turn.get("from")) for turn in turns
    )
    return read_chat(turns) if has_roles else value


def _is_chat_text(parsed: Any, key: str) -> bool:
    """Returns whether a text was meant as a chat. A response may be meant as the JSON that it is,
    so there only a reply counts."""
    if not (isinstance(parsed, list) and all(map(is_message, parsed))):
        return False
    roles = {turn.get("role") for turn in parsed}
    return key != "response" or ("assistant" in roles and roles <= {"assistant", "tool"})


def is_lone_message(row: Row) -> bool:
    """Returns whether a row is one message of a chat, or the root of a tree of messages."""
    if isinstance(root := row.get("prompt"), dict) and {"text", "replies"} <= root.keys():
        return True
    has_text = any(map(row.get, ("text", "content", "value", "message", "utterance")))
    if not has_text or any(row.get(key) for key in ("prompt", "messages", "chosen", "answer")):
        return False
    speakers = [str(row[key]).strip() for key in _SPEAKER_KEYS if row.get(key) not in (None, "")]
    # A `role` may be a job, and a `speaker` may have given a speech, so a name alone is no proof.
    is_threaded = speakers and any(_THREAD_KEY.fullmatch(str(key)) for key in row)
    is_node = {"message_id", "parent_id"} <= row.keys()
    return bool(is_threaded or is_node or any(map(_SPEAKER.fullmatch, speakers)))


def _add_alpaca_parts(row: Row, origins: Origins) -> None:
    if not isinstance(prompt := row.get("prompt"), str):
        return
    if row.get("input") and prompt is row.get("instruction"):
        row["prompt"] = f"{prompt}\n\n{row['input']}"
        origins["prompt"] = origins["prompt"] | origins["input"]
    pairs = row.get("history")
    pairs = _structure_in(pairs) if isinstance(pairs, str) else pairs
    # Anything else is a column of the user's own, which happens to have this name.
    if pairs and isinstance(pairs, list) and all(_is_pair(pair) for pair in pairs):
        turns = (t for ask, reply in pairs for t in (_turn("user", ask), _turn("assistant", reply)))
        row["prompt"] = [*turns, _turn("user", row["prompt"])]
        origins["prompt"] = origins["prompt"] | origins["history"]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _add_chat_keys(row: Row, origins: Origins) -> None:
    """Derives a missing `prompt` from the chat, and a missing `answer` from its last reply. That
    reply is also the `chosen` one, in a row that has only a `rejected` one."""
    if not (is_chat(chat := row["messages"]) and chat):
        return
    derived = {"prompt": chat}
    if chat[-1]["role"] == "assistant":
        derived = {"prompt": chat[:-1], "answer": chat[-1]["content"]}
        if rejected := row.get("rejected"):
            is_whole = is_chat(rejected) and rejected[0]["role"] != "assistant"
            derived["chosen"] = chat if is_whole else chat[-1:]
    for key, value in derived.items():
        if row.get(key) is None:
            # A row that gives only its answer this way has the rest of its chat unused.
            row[key], origins[key] = value, set() if key == "answer" else origins["messages"]


def _add_system(row: Row, origins: Origins, is_rendered: Callable[[str], bool]) -> None:
    for key in ("prompt", "messages", "chosen", "rejected"):
        chat = row.get(key)
        if key == "prompt" and isinstance(chat, str) and chat.strip() and not is_rendered(chat):
            chat = [_turn("user", chat)]
        if not (chat and is_chat(chat)):
            continue
        is_reply = key in ("chosen", "rejected") and chat[0]["role"] == "assistant"
        if chat[0]["role"] != "system" and not is_reply:
            row[key] = [*read_chat([_turn("system", row["system"])]), *chat]
            origins[key] = origins[key] | origins["system"]


def _continue_prefill(row: Row) -> None:
    """Turns a reply that continues the prompt's last message into the text that it adds."""
    prompt = row.get("prompt")
    if not (prompt and is_chat(prompt) and prefill_of(prompt)):
        return
    for key in REPLY_KEYS:
        match row.get(key):
            case [{"role": "assistant", "content": str(text), **others}] if not others:
                row[key] = text


def without_padding(row: Row) -> Row:
    """Drops the null fields of tools and calls. Arrow gives each object every other one's keys."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(inner) for key, inner in value.items() if inner is not None}
        return [*map(present, value)] if isinstance(value, list) else value

    keys = (key for key in (*CHAT_KEYS, "tools") if isinstance(row.get(key), list))
    return row | {key: present(row[key]) for key in keys}


def _turn(role: str, content: Any) -> Row:
    return {"role": role, "content": content}


def _tools(written: Any, is_meant: bool) -> Any:
    """Returns the tools' schemas, or `written` if it holds anything else. Broken JSON is an error
    if the column `is_meant` for tools, as one called `function` may not be."""
    tools = written
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        tools = _structure_in(tools)
        if tools is None and is_meant and written.lstrip().startswith("["):
            unpacked(written, "tools")  # raises, and says where the text is wrong
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        return written
    tools = [_structure_in(tool) if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, dict) and {"function", "name"} & tool.keys() for tool in tools):
        return written
    return [*map(read_tool, tools)]
