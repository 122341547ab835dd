"""AReaL's /rl routes. A session is one episode, and has a key of its own."""

import asyncio
import hashlib
import json
import math
import random
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field, field_validator

from areno.internal import MAX_SCORE
from areno.plugin import SamplingParams, SourceContext
from areno_serve.agents.episode import Episode
from areno_serve.agents.proxy import RecordingCaller
from areno_serve.agents.source import too_long
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Name
from areno_serve.http.app import key_of, read_body, wrong_key
from areno_serve.http.bodies import Body
from areno_serve.http.callers import Caller, one_key
from areno_serve.http.choice import Choice, new_id
from areno_serve.http.model import Model, PreparedPrompt
from areno_serve.online.buffer import Buffer
from areno_serve.online.journal import EndedEpisode, Journal
from areno_serve.online.outage import Outage
from areno_serve.online.settings import OnlineSettings

KEY_PREFIX = "sk-sess-"
_SHORTEST_SECRET = 8  # a shorter admin key would turn up in honest text
_MOST_FIXED_KEYS = 1024
MAX_TURNS = 1024
MAX_ROW_BYTES = 1 << 20
MAX_SESSION_BYTES = 64 << 20  # of distinct messages and tools, with their images


class StartBody(Fields):
    task_id: Name | Annotated[int, Field(gt=-(10**64), lt=10**64)] | None = None
    api_key: str | None = Field(None, pattern=r"^[!-~]{8,256}$")
    row: dict[str, Any] = {}

    @field_validator("row")
    @classmethod
    def _is_a_small_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        if len(json.dumps(row, ensure_ascii=False, allow_nan=False).encode()) > MAX_ROW_BYTES:
            raise ValueError(f"It is over {MAX_ROW_BYTES >> 20} MiB")
        if isinstance(prompt := row.get("prompt"), list) and not all(
            isinstance(message, dict) for message in prompt
        ):
            raise ValueError("Its 'prompt' must be text or a list of messages.")
        return row


class EndBody(Fields):
    ignored = frozenset({"model"})
    session_id: Name | None = None


class RewardBody(EndBody):
    reward: float = Field(gt=-MAX_SCORE, lt=MAX_SCORE)
    interaction_id: Name | None = None


class Session(RecordingCaller):
    competes, turns_flag = True, ""

    def __init__(
        self,
        model: Model,
        episode: Episode,
        start: StartBody,
        notice: Callable[[str], None],
        step: Callable[[], int],
    ) -> None:
        super().__init__(model, episode, notice)
        self.id, self.episode, self.row = new_id("sess_"), episode, start.row
        self.task_id = None if start.task_id in (None, "") else str(start.task_id)
        self.reply_ids: list[str] = []  # for each turn
        self.rewards: dict[int, float] = {}  # by turn
        self.first_step: int | None = None
        self._step, self._last_used = step, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self.episode.requests else time.monotonic() - self._last_used

    def touch(self) -> None:
        self._last_used = time.monotonic()

    @asynccontextmanager
    async def served(self) -> AsyncIterator[None]:
        self.first_step = self.first_step if self.reply_ids else self._step()
        try:
            async with super().served():
                yield
        finally:
            self.touch()

    def sampling(
        self, body: Body, max_tokens: int | None, prompt: PreparedPrompt
    ) -> tuple[Body, SamplingParams]:
        if (getattr(body, "n", None) or 1) > 1:  # they would all get the episode's one reward
            raise ApiError("For several tries, start several sessions with one 'task_id'.", "n")
        if self.history.text_bytes > MAX_SESSION_BYTES:
            raise ApiError(f"The session holds over {MAX_SESSION_BYTES >> 20} MiB. End it.")
        return super().sampling(body, max_tokens, prompt)

    def finished(self, choice: Choice) -> None:
        super().finished(choice)
        self.reply_ids.append(choice.reply_id)


class Sessions:
    """All of this runs on the server's thread."""

    def __init__(
        self,
        config: OnlineSettings,
        run: SourceContext,
        model: Model,
        buffer: Buffer,
        journal: Journal,
        outage: Outage,
    ) -> None:
        self.step = 0  # how many steps the run has taken
        self._config, self._model, self._buffer, self._journal = config, model, buffer, journal
        self._run, self._notice, self._outage = run, run.notice, outage
        self._needs_reward = config.rollout_plan().is_scored and not run.has_rewards
        self._admin = one_key(config.api_key, model, config.default_max_tokens)
        self._open: dict[bytes, Session] = {}  # by the key's hash, so that a lookup leaks nothing
        self._fixed_keys: deque[str] = deque(maxlen=_MOST_FIXED_KEYS)  # the latest ones
        self._seeds = random.Random(f"{config.seed} {buffer.ledger.next_number}")

    def caller(self, key: str) -> Caller | None:
        """Returns the key's session. The server's own key is served, and is not recorded."""
        if session := self._session(key):
            return session
        if self._config.api_key or not (key.startswith(KEY_PREFIX) or key in self._fixed_keys):
            return self._admin(key)
        return None

    def add_routes(self, application: web.Application) -> None:
        for prefix in ("", "/v1"):
            application.router.add_post(f"{prefix}/rl/start_session", self._start)
            application.router.add_post(f"{prefix}/rl/set_reward", self._set_reward)
            application.router.add_post(f"{prefix}/rl/end_session", self._end)

    def expire(self) -> None:
        for digest, session in [*self._open.items()]:
            if session.idle_seconds > self._config.session_timeout_s:
                del self._open[digest]
                self._leave(session, "expired")

    def _session(self, key: str) -> Session | None:
        session = self._open.get(_digest(key))
        return (
            session if session and session.idle_seconds <= self._config.session_timeout_s else None
        )

    async def _start(self, request: web.Request) -> web.Response:
        if isinstance(self.caller(key_of(request)), Session):
            raise wrong_key("A session is started with the server's --api-key.")
        body, config = StartBody.read(await read_body(request) or b"{}"), self._config
        key = body.api_key or KEY_PREFIX + secrets.token_hex(24)
        if key == config.api_key:
            raise ApiError("A session cannot have the server's own key.", "api_key")
        self.expire()
        if _digest(key) in self._open:  # a fixed key is being refreshed
            await asyncio.shield(self._close(key))
        self._check_room()
        if _digest(key) in self._open:
            raise ApiError("Another request has just started a session with this key.", status=409)
        params = config.sampling_params().model_copy(update={"seed": self._seeds.getrandbits(64)})
        episode = Episode(params, MAX_TURNS)
        session = Session(self._model, episode, body, self._notice, lambda: self.step)
        self._open[_digest(key)] = session
        if body.api_key and key not in self._fixed_keys:
            self._fixed_keys.append(key)
        with self._buffer.lock:
            self._buffer.open_tasks[session.task_id] += 1
        return web.json_response({"session_id": session.id, "api_key": key})

    def _check_room(self) -> None:
        backlog, limit, outage = self._buffer.backlog(), self._config.session_limit, self._outage
        is_full = backlog >= self._config.buffer_size or backlog + len(self._open) >= limit
        if is_full and outage.is_on and not outage.admits_one():
            why, pause = "The reward is failing. Try again later.", math.ceil(outage.pause_s)
            raise ApiError(why, code="reward_unavailable", status=503, retry_after_s=pause)
        backlog -= outage.stalled  # or a few poisoned episodes would shut everyone out
        if backlog >= self._config.buffer_size:
            why = "Training is behind."
        elif backlog + len(self._open) >= limit:
            why = f"{limit} sessions are open or wait for training (--max-sessions)."
        else:
            return
        raise ApiError(f"{why} Try again soon.", code="rate_limit_exceeded", status=429)

    async def _set_reward(self, request: web.Request) -> web.Response:
        body = RewardBody.read(await read_body(request))
        session = self._own_session(request, body)
        wanted = body.interaction_id
        turns = [i for i, reply in enumerate(session.reply_ids) if wanted in (None, reply)]
        if not turns:
            which = "with that 'interaction_id'" if wanted else "to reward yet"
            raise ApiError(f"This session has no reply {which}.", "interaction_id")
        session.rewards[turns[-1]] = body.reward
        session.touch()
        return web.json_response({"message": "success"})

    async def _end(self, request: web.Request) -> web.Response:
        session = self._own_session(request, EndBody.read(await read_body(request) or b"{}"))
        # The write goes on even if the client hangs up.
        cause = await asyncio.shield(self._close(key_of(request)))
        counted = {"interaction_count": len(session.reply_ids), "left_out": cause}
        return web.json_response({"message": "success", **counted})

    def _own_session(self, request: web.Request, body: EndBody) -> Session:
        session = self._session(key_of(request))
        if not session or body.session_id not in (None, session.id):
            raise wrong_key("Use the key that /rl/start_session gave for this session.")
        return session

    def _close(self, key: str) -> "asyncio.Task[str | None]":
        """Takes the key out of use at once. The task gives any cause to leave the episode out."""
        return asyncio.create_task(self._store(key, self._open.pop(_digest(key))))

    async def _store(self, key: str, session: Session) -> str | None:
        turns = [*session.episode.turns]
        if cause := self._objection(key, session):
            self._leave(session, cause)
            return cause
        if failure := too_long(turns, self._run):
            self._leave(session, None)
            self._buffer.left_out.add("too_long", f"the session {session.id}", failure.detail)
            return "too_long"
        rewards = (
            [session.rewards.get(i, 0.0) for i in range(len(turns))] if session.rewards else None
        )
        facts = session.id, session.task_id, session.row, turns, rewards, session.first_step or 0
        episode = EndedEpisode(self._buffer.new_number(), *facts)
        try:
            await asyncio.to_thread(self._journal.write, episode)
        except OSError as error:
            self._open.setdefault(_digest(key), session)
            with self._buffer.lock:
                self._buffer.ledger.owed.discard(episode.number)
            message = f"The episode cannot be stored: {error.strerror}. Its session is still open."
            self._notice(f"Warning: {message}")
            raise ApiError(message, status=503) from error
        with self._buffer.lock:
            self._buffer.add(episode)
            self._leave(session, None)
        self._model.service.wake()
        return None

    def _objection(self, key: str, session: Session) -> str | None:
        if not (turns := session.episode.turns):
            return "no_turns"
        if self._needs_reward and not session.rewards:
            return "no_reward"
        # A key in the text would be in the tokens too, so hiding it is not enough.
        parts = (part for turn in turns for part in (*turn.new_messages, turn.reply, turn.tools))
        said = [*{id(part): part for part in parts}.values()]
        text, admin = json.dumps([session.task_id, session.row, said]), self._config.api_key or ""
        keys = [key, KEY_PREFIX, *self._fixed_keys, *[admin] * (len(admin) >= _SHORTEST_SECRET)]
        return "holds_a_key" if any(json.dumps(each)[1:-1] in text for each in keys) else None

    def _leave(self, session: Session, left_out_for: str | None) -> None:
        with self._buffer.lock:
            self._buffer.open_tasks -= Counter([session.task_id])
        if left_out_for:
            self._buffer.left_out.add(left_out_for)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
