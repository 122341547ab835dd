"""How ranks find rank 0's store, where they meet and leave their heartbeats."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_MEETING_TIME = timedelta(hours=1)  # rank 0 may first have a dataset and a model to fetch


def host_store(everywhere: bool) -> tuple[Any, int]:
    """Unless other machines must reach it, it listens on loopback alone."""
    if everywhere:
        store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        return store, store.port
    listening = socket.create_server(("127.0.0.1", 0))
    port = listening.getsockname()[1]
    options: dict[str, Any] = {"master_listen_fd": listening.detach(), "wait_for_workers": False}
    return dist.TCPStore("127.0.0.1", port, is_master=True, **options), port


def reach_store(host: str, port: int) -> Any:
    return dist.TCPStore(host, port, timeout=_MEETING_TIME)


# torchrun's store outlives a restart, with the last attempt's keys in it. So it is used only to
# ask for a new store's port, with a word that no earlier attempt has used.


def _launchers_store() -> Any:
    store, _, _ = next(dist.rendezvous("env://", timeout=_MEETING_TIME))
    return store


def ask_for_port() -> int:
    store, word = _launchers_store(), uuid.uuid4().hex
    store.set(f"areno/asks/{os.environ['RANK']}", word)
    return int(store.get(f"areno/port/{word}"))


def tell_port(port: int, world_size: int, have_all_come: Callable[[], bool]) -> None:
    store = _launchers_store()
    while not have_all_come():
        for key in (f"areno/asks/{rank}" for rank in range(1, world_size)):
            if store.check([key]):
                store.set(f"areno/port/{store.get(key).decode()}", str(port))
        time.sleep(0.05)
