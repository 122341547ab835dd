"""An episode's file and its memory are linear in its tokens."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.internal import Draw
from areno.plugin import RolloutSequence, SamplingParams
from areno_models_common.sources import data_url
from areno_serve.agents import transcript
from areno_serve.agents.episode import Episode, Turn, as_row
from areno_serve.agents.history import History
from areno_serve.agents.proxy import RecordingCaller
from areno_serve.online import source
from areno_serve.online.buffer import Ledger
from areno_serve.online.journal import EndedEpisode, Journal
from helpers import servers
from helpers.pictures import asking, noise, png
from helpers.servers import TOOLS, serving


def turn_of(prompt, reply, messages=(), draws=None):
    response = RolloutSequence(
        resp_tokens=reply, resp_logprobs=[-1.0] * len(reply), draws=draws or [Draw()] * len(reply)
    )
    said = {"role": "assistant", "content": "a"}
    return Turn(prompt, response, [False] * len(reply), [*messages], said, [])


def episode_of(turns, number=0):
    return EndedEpisode(number, "s", "t", {"base64": "x"}, turns, None, 2)


@pytest.fixture
def recorded(monkeypatch):
    """Makes `serving` record its requests, and gives the list that its caller will be put in."""
    callers = []

    def authority(_, model, __):
        episode = Episode(SamplingParams(max_new_tokens=4, seed=0), None)
        callers.append(RecordingCaller(model, episode, print))
        callers[0].turns = episode.turns
        return lambda _: callers[0]

    monkeypatch.setattr(servers, "one_key", authority)
    return callers


def go_on(client, messages, turns, **options):
    for _ in range(turns):
        reply = client.chat.completions.create(model="m", messages=messages, **options)
        text = reply.choices[0].message.content or ""
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "more"}]


def test_four_times_the_turns_take_four_times_the_disk_and_memory(byte_ckpt, recorded, tmp_path):
    messages, sizes = [{"role": "user", "content": "hi"}], []
    with serving(byte_ckpt) as client:
        (caller,) = recorded
        journal = Journal(tmp_path / "episodes", caller.model)
        for number, turns in enumerate((30, 90)):
            go_on(client, messages, turns, tools=TOOLS)
            journal.write(episode_of(caller.turns, number))
            held = pickle.dumps((caller.turns, caller.history, caller._past_turns))
            sizes.append((journal.path(number).stat().st_size, len(held)))
    print(sizes, len(as_row(caller.turns).tokens))
    assert all(large < 4.4 * small for small, large in zip(*sizes, strict=True))
    assert as_row(journal.read(1).turns) == as_row(caller.turns)


def test_an_image_is_stored_once_and_its_tokens_come_back(with_template, recorded, tmp_path):
    first, second = (data_url(png(noise(seed))) for seed in range(2))
    with serving(with_template("qwen3.5")) as client:
        go_on(client, messages := asking(first), 3)
        go_on(client, messages + asking(second), 3)
        (caller,) = recorded
        (journal := Journal(tmp_path / "episodes", caller.model)).write(episode_of(caller.turns))
        caller.model.chat.max_image_pixels = 64  # as a resumed run may have it
        tokens = as_row(journal.read(0).turns).tokens
    assert tokens == as_row(caller.turns).tokens and min(tokens) < -1
    assert [journal.path(0).read_text().count(url) for url in (first, second)] == [1, 1]


TEXT_MODEL = SimpleNamespace(chat=SimpleNamespace(image_reader=None))
RUNS = st.lists(st.integers(3, 4), min_size=1, max_size=40)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 50), RUNS, RUNS), max_size=8))
def test_any_tree_of_turns_comes_back_whole_and_repeats_little(moves):
    history, contexts, held = History(), [[]], 0
    for back, cut, asked, reply in moves:
        context = contexts[back % len(contexts)]
        prompt = context[: len(context) - cut] + asked
        messages = [{"role": "user", "content": str(token)} for token in prompt[::7]]
        turn = history.add(turn_of(prompt, reply, messages))
        assert (turn.prompt_tokens, turn.messages) == (prompt, messages)
        contexts.append(prompt + reply)
        held += len(turn.new_tokens)
    distinct = {tuple(each[: end + 1]) for each in contexts for end in range(len(each))}
    assert held <= len(distinct) + 16 * len(moves)


def test_a_transcript_reads_each_message_once(monkeypatch):
    history, messages, turns, read, gist = History(), [], [], [], transcript._gist
    for number in range(300):
        messages.append({"role": "user", "content": str(number)})
        turns.append(history.add(turn_of([3] * len(messages), [3], messages)))
        messages.append(dict(turns[-1].reply))
    monkeypatch.setattr(transcript, "_gist", lambda message: read.append(1) or gist(message))
    assert transcript.messages_of(turns) == messages and len(read) <= 3 * len(turns)


def test_a_resume_keeps_no_episode_in_memory(tmp_path):
    online = object.__new__(source.OnlineSource)
    online._config, online.context = SimpleNamespace(n_samples=2), SimpleNamespace(say=print)
    online._journal = Journal(tmp_path / "episodes", TEXT_MODEL)
    for number in range(20):
        online._journal.write(episode_of([turn_of([3] * 9000, [4])], number))
    waiting = online._recovered(Ledger())._waiting
    assert sum(map(len, waiting.values())) == 20 and len(pickle.dumps(waiting)) < 9000


def test_the_journal_gives_back_every_kind_of_draw(tmp_path):
    draws = [
        Draw(kept=kept, routes=(b"\0\xff",), weight_version=3)
        for kept in (None, 7, (1, 2), b"\x80")
    ]
    turn = turn_of([5, 6], [1] * 4, [{"role": "user", "content": "é"}], draws)
    journal = Journal(tmp_path / "episodes", TEXT_MODEL)
    journal.write(episode := replace(episode_of([turn]), rewards=[0.5]))
    assert journal.read(0) == episode
