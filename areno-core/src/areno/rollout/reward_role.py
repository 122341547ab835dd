"""Scores chats with the reward model. It is given text, since it has a tokenizer of its own."""

from collections.abc import Sequence

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.chat.template import Messages
from areno.checkpoint.build import build_skeleton
from areno.rewards.calling import Failure, Scored
from areno.trainer.driver import Driver
from areno.trainer.role_sources import RoleSource


class RewardRole:
    def __init__(self, driver: Driver, source: RoleSource) -> None:
        self._driver, self._chat = driver, source.classifier or Chat(source.base.tokenizer)
        self._limit = (source.classifier or build_skeleton(source.base).config).context_len

    def score(self, chats: Sequence[Messages]) -> list[Scored | Failure]:
        encoded = [*map(self._encode, chats)]
        rows = [row for row in encoded if not isinstance(row, Failure)]
        values = iter(self._driver.score_last("reward", rows) if rows else ())
        return [row if isinstance(row, Failure) else Scored(next(values)) for row in encoded]

    def _encode(self, chat: Messages) -> list[int] | Failure:
        try:
            tokens = self._chat.encode_conversation(chat)
        except ArenoError as error:
            return Failure("error", str(error), type(error).__name__)
        if len(tokens) > self._limit:  # truncating would score a reply without its end
            detail = f"The chat has {len(tokens)} tokens, and the reward model reads {self._limit}."
            return Failure("no score", f"{detail} Lower --max-new-tokens.", "TooLong")
        return tokens
