"""Examples: tokenised rows, with notes on any part of a row that was not used."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import about_images, shared_length
from areno.chat.chat import Chat
from areno.data.image_columns import VISUAL_COLUMNS, column_of, column_sources, kinds_shown
from areno.data.layouts import ColumnMapper, is_chat, template_options_of, tools_of, without_padding
from areno.data.rows import REPLY_KEYS, Row, Rows, SkipRow, errors_at

_OPTION_KEYS = ("chat_template_kwargs", "enable_thinking")


@dataclass(frozen=True)
class Example:
    row: Row
    index: int
    place: str  # its file and line, for messages
    sequences: list[TrainSequence]  # as the algorithm encoded the row
    image_folder: Path | None = None  # where its images and videos lie, if the model is shown any
    notes: Collection[str] = ()
    unused_columns: Collection[str] = ()
    session: str = ""  # the client's session id, in online RL

    @property
    def prompt_tokens(self) -> list[int]:
        return self.sequences[0].tokens

    def with_prompt(self, tokens: list[int]) -> Self:
        return replace(self, sequences=[TrainSequence(tokens=tokens)])

    @property
    def about_images(self) -> str:
        return about_images(max((each.tokens for each in self.sequences), key=len))

    @property
    def length(self) -> int:
        """Returns the length of its longest context."""
        return max(end - start for each in self.sequences for start, end in each.spans)


class _WatchedRow(dict[str, Any]):
    """A row that records which keys an algorithm reads."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@dataclass(frozen=True)
class Encoder:
    """Turns rows into examples, and holds the limit on their length."""

    columns: ColumnMapper
    chat: Chat
    encode: Callable[[Row, Chat], list[TrainSequence]]
    vocab_size: int
    limit: int
    limit_flag: str
    reward_keys: Collection[str] = ()  # columns that rewards read, and so count as used
    most_at_once: int | None = None  # the most tokens that fit in one forward pass

    def __call__(self, rows: Rows, index: int) -> Example:
        written, place = rows[index], rows.place(index)
        notes: list[str] = []
        with errors_at(place):
            row, origins = self.columns.traced(written, self.chat.chat_template.is_rendered)
            row = without_padding(row) if rows.is_padded(index) else row
            options = template_options_of(row)
            shown, kinds = self._with_visuals(row, rows.folder(index), notes.append)
            watched = _WatchedRow(shown)
            chat = self.chat.with_options(options, notes.append)
            chat.token_limit = self.limit
            sequences = self.encode(watched, chat)
            self._check_rendered_prompt(row, watched.read)
            self._check_ids(sequences)
            if "rejected" in watched.read:
                self._check_pair(sequences)
        notes += (
            f"Not used: the option '{name}' of a row, which the chat template does not have"
            for name in options
            if not self.chat.chat_template.mentions(name)
        )
        keys = {
            *watched.read,
            *self.reward_keys,
            *_OPTION_KEYS,
            *filter(None, (column_of(row, kind) for kind in kinds)),
        }
        keys -= set() if tools_of(row) or not row.get("tools") else {"tools"}
        used = {column for key in keys for column in origins.get(key, ())}
        unused = [str(name) for name in written if name not in used and _has_value(written[name])]
        folder = rows.folder(index) if kinds else None
        return Example(row, index, place, sequences, folder, dict.fromkeys(notes), unused)

    def _with_visuals(
        self, row: Row, folder: Path, note: Callable[[str], None]
    ) -> tuple[Row, set[str]]:
        """Returns the row as the model is shown it, and the kinds of visual parts in that."""
        reader, taken = self.chat.image_reader, self.chat.visual_kinds
        shown = reader.rows.shown(row, folder) if reader else row
        kinds = kinds_shown(shown) if taken else set()
        for kind in VISUAL_COLUMNS:
            if kind in kinds or not column_of(row, kind):
                continue
            if kind in taken:
                note(
                    f"Warning: some rows' `{kind}` is not shown to the model. It must be a file or "
                    "a data: URL, beside a `prompt` or `messages`"
                )
            elif column_sources(row, kind, folder):
                note(f"Warning: the rows have {kind}s, and this model takes none")
        return shown, kinds

    def _check_rendered_prompt(self, row: Row, read: set[str]) -> None:
        """Refuses messages after a rendered prompt, as the template would wrap that once more."""
        if "prompt" not in read or not isinstance(prompt := row["prompt"], str):
            return
        for key in filter(read.__contains__, REPLY_KEYS):
            is_messages = is_chat(reply := row[key]) and reply and reply[0]["role"] == "assistant"
            if is_messages and self.chat.chat_template.is_rendered(prompt):
                raise ArenoError(
                    f"'prompt' is already rendered, and '{key}' is a list of messages. Give both "
                    "as text, or both as messages."
                )

    def _check_pair(self, sequences: list[TrainSequence]) -> None:
        """Skips a pair whose sides each fit, but not together. One pass computes both."""
        parts = sorted(each.tokens[start:end] for each in sequences for start, end in each.spans)
        if self.most_at_once and max(map(len, parts), default=0) <= self.limit:
            tokens = sum(map(len, parts)) - sum(map(shared_length, parts, parts[1:]))
            if tokens > self.most_at_once:
                raise SkipRow(f"the pair has over {self.most_at_once} tokens (--max-row-tokens).")

    def _check_ids(self, sequences: list[TrainSequence]) -> None:
        highest = max((max(each.tokens, default=0) for each in sequences), default=0)
        if highest < self.vocab_size:
            return
        if added := self.chat.tokenizer.added_tokens_decoder.get(highest):
            raise ArenoError(
                f"the token {added.content!r} was added to the tokenizer, and the model has no "
                "embedding for it. Call the model's resize_token_embeddings, and save it again."
            )
        raise ArenoError(
            f"the token id {highest} is beyond the model's {self.vocab_size} embeddings. Use the "
            "checkpoint's own tokenizer."
        )


def _has_value(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str | list | Mapping) else value is not None
