"""The journal keeps each ended episode in a file of its own, until checkpoints have its update."""

import base64
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from areno.internal import Draw, Turn, flush
from areno.plugin import RolloutSequence
from areno_serve.conversation import Conversation
from areno_serve.model import Model

_IN_AN_IMAGE = -1  # such a token is made again from the turn's messages


@dataclass(frozen=True)
class EndedEpisode:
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

    def write(self, episode: EndedEpisode) -> None:
        """Returns once the episode is on the disk."""
        stored = vars(episode) | {"turns": [*map(_stored, episode.turns)]}
        path = self._folder / f"{episode.number:09d}.json"
        draft = path.with_suffix(".draft")
        try:
            if not self._folder.exists():
                self._folder.mkdir(exist_ok=True)
                flush(self._folder.parent)
            draft.write_text(json.dumps(stored), encoding="utf-8")
            flush(draft)
            draft.rename(path)
            flush(self._folder)
        except OSError:
            with suppress(OSError):  # the client will try again, under another number
                draft.unlink(missing_ok=True)
                path.unlink(missing_ok=True)
            raise

    def numbers(self) -> list[int]:
        return sorted(self._files())

    def read(
        self, is_wanted: Callable[[int], bool], warn: Callable[[str], None]
    ) -> Iterator[EndedEpisode]:
        for number, path in sorted(self._files().items()):
            try:
                if is_wanted(number):
                    stored = json.loads(path.read_bytes())
                    yield EndedEpisode(**stored | {"turns": [*map(self._turn, stored["turns"])]})
            except (ValueError, KeyError, TypeError) as error:
                warn(f"Warning: {path} is damaged ({error}), and is left out.")

    def remove(self, is_done: Callable[[int], bool]) -> None:
        for number, path in self._files().items():
            with suppress(OSError):
                if is_done(number):
                    path.unlink()

    def _files(self) -> dict[int, Path]:
        return {int(p.stem): p for p in self._folder.glob("*.json") if p.stem.isdecimal()}

    def _turn(self, stored: dict[str, Any]) -> Turn:
        draws = [Draw(**json.loads(each, object_hook=_from_base64)) for each in stored.pop("draws")]
        turn = Turn(response=RolloutSequence(**stored.pop("response"), draws=draws), **stored)
        if _IN_AN_IMAGE not in turn.prompt_tokens:
            return turn
        model, conversation = self._model, Conversation(turn.messages)
        shown = model.with_images(
            model.chat.encode_rendered(model.chat.render(turn.messages)), conversation
        )
        marked = (token for token in shown if token < 0)
        return replace(
            turn, prompt_tokens=[next(marked) if t < 0 else t for t in turn.prompt_tokens]
        )


def _stored(turn: Turn) -> dict[str, Any]:
    draws = (draw.model_dump(exclude_defaults=True) for draw in turn.response.draws)
    return vars(turn) | {
        "prompt_tokens": [max(token, _IN_AN_IMAGE) for token in turn.prompt_tokens],
        "response": turn.response.model_dump(exclude={"draws"}),
        "draws": [json.dumps(draw, default=_to_base64) for draw in draws],
    }


def _to_base64(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}


def _from_base64(fields: dict[str, Any]) -> Any:
    return base64.b64decode(fields["base64"]) if "base64" in fields else fields
