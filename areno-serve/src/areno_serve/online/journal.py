"""The journal keeps each ended episode in a file of its own, until checkpoints have its update."""

import base64
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from areno.internal import Draw, flush, remove_drafts
from areno.plugin import RolloutSequence, write_file
from areno_serve.agents.episode import Turn
from areno_serve.agents.history import History
from areno_serve.conversation import Conversation
from areno_serve.http.model import VISUAL_SIZES, Model

_IN_AN_IMAGE = -1  # such a token is made again from the turn's messages
_CARD = TypeAdapter(tuple[str, str | None, int])


@dataclass(frozen=True)
class EndedEpisode:
    """One with no `turns` stands for an episode that is still in its file."""

    number: int
    session_id: str
    task_id: str | None
    row: dict[str, Any]
    turns: list[Turn]
    rewards: list[float] | None  # the client's, for each turn
    step: int  # how many steps the run had taken at its first token


class Journal:
    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._model = folder, model
        remove_drafts(folder)

    def path(self, number: int) -> Path:
        return self._folder / f"{number:09d}.json"

    def write(self, episode: EndedEpisode) -> None:
        """Returns once the episode is on the disk."""
        stored, path = vars(episode) | _stored(episode.turns), self.path(episode.number)
        if self._model.chat.image_reader:  # a resumed run may have other flags
            stored["visual_sizes"] = {key: getattr(self._model.chat, key) for key in VISUAL_SIZES}
        try:
            if not self._folder.exists():
                self._folder.mkdir(exist_ok=True)
                flush(self._folder.parent)
            write_file(path, json.dumps(stored | {"checksum": _checksum(stored)}))
        except OSError:
            with suppress(OSError):  # the client will try again, under another number
                path.unlink(missing_ok=True)
            raise

    def numbers(self) -> list[int]:
        return sorted(self._files())

    def card(self, number: int) -> EndedEpisode:
        """Returns only what is needed to queue the episode. Raises if its file is damaged."""
        stored = self._parsed(number)
        facts = stored["session_id"], stored["task_id"], stored["step"]
        session_id, task_id, step = _CARD.validate_python(facts)
        return EndedEpisode(number, session_id, task_id, {}, [], None, step)

    def read(self, number: int) -> EndedEpisode:
        """Raises if the episode's file is damaged."""
        stored, turns = self._parsed(number), list[Turn]()
        sizes = stored.pop("visual_sizes", {})
        if (parts := stored.pop("parts", None)) is None:  # each turn has its whole history
            history = History()
            for each in stored["turns"]:
                each |= {"new_tokens": each.pop("prompt_tokens")}
                each |= {"new_messages": each.pop("messages")}
                turns.append(history.add(self._turn(each, sizes)))
        else:
            for each in stored["turns"]:
                each["new_messages"] = [parts[index] for index in each["new_messages"]]
                each["tools"] = parts[each["tools"]]
                each["parent"] = None if each["parent"] is None else turns[each["parent"]]
                turns.append(self._turn(each, sizes))
        stored.update(number=number, turns=turns)
        return EndedEpisode(**stored)

    def remove(self, is_done: Callable[[int], bool]) -> None:
        for number, path in self._files().items():
            with suppress(OSError):
                if is_done(number):
                    path.unlink()

    def _files(self) -> dict[int, Path]:
        return {int(p.stem): p for p in self._folder.glob("*.json") if p.stem.isdecimal()}

    def _parsed(self, number: int) -> dict[str, Any]:
        stored: dict[str, Any] = json.loads(self.path(number).read_bytes())
        if "parts" in stored and stored.pop("checksum") != _checksum(stored):
            raise ValueError("The checksum differs.")
        return stored

    def _turn(self, stored: dict[str, Any], sizes: dict[str, int | None]) -> Turn:
        draws = [Draw(**json.loads(each, object_hook=_from_base64)) for each in stored.pop("draws")]
        turn = Turn(response=RolloutSequence(**stored.pop("response"), draws=draws), **stored)
        if places := [i for i, token in enumerate(turn.new_tokens) if token == _IN_AN_IMAGE]:
            chat, messages = self._model.chat, turn.messages
            text = chat.encode_rendered(chat.render(messages))
            shown = self._model.with_images(
                text, Conversation(messages), is_limited=False, sizes=sizes
            )
            marked = [token for token in shown if token < 0][-len(places) :]
            for place, token in zip(places, marked, strict=True):
                turn.new_tokens[place] = token
        return turn


def _stored(turns: list[Turn]) -> dict[str, Any]:
    """Each distinct message and list of tools is one of the `parts`, which turns refer to."""
    parts = {id(part): part for turn in turns for part in (*turn.new_messages, turn.tools)}
    places = {key: index for keys in (parts, map(id, turns)) for index, key in enumerate(keys)}

    def stored(turn: Turn) -> dict[str, Any]:
        draws = (draw.model_dump(exclude_defaults=True) for draw in turn.response.draws)
        return vars(turn) | {
            "new_tokens": [max(token, _IN_AN_IMAGE) for token in turn.new_tokens],
            "new_messages": [places[id(message)] for message in turn.new_messages],
            "tools": places[id(turn.tools)],
            "parent": turn.parent and places[id(turn.parent)],
            "response": turn.response.model_dump(exclude={"draws"}),
            "draws": [json.dumps(draw, default=_to_base64) for draw in draws],
        }

    return {"parts": [*parts.values()], "turns": [*map(stored, turns)]}


def _checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored).encode())


def _to_base64(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}


def _from_base64(fields: dict[str, Any]) -> Any:
    return base64.b64decode(fields["base64"]) if "base64" in fields else fields
