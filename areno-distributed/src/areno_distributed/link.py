"""A link carries messages between rank 0 and a replica's leader. Neither waits for an answer."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from areno.plugin import Group
from areno_distributed.collectives import collective, handle_of

_CLOSING_S = 5


class Link:
    def __init__(self, group: Group, peer: int, deliver: Callable[[Any], None]) -> None:
        """`deliver` is called with each of the peer's messages, on a thread of the link's own."""
        self._group, self._peer, self._deliver = group, peer, deliver
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, message: Any) -> None:
        data = bytearray(pickle.dumps(message))
        self._send(torch.tensor([len(data)]))
        self._send(torch.frombuffer(data, dtype=torch.uint8))

    def hang_up(self) -> None:
        self._send(torch.tensor([0]))

    def wait_until_closed(self) -> None:
        self._reader.join(_CLOSING_S)

    def _send(self, tensor: torch.Tensor) -> None:
        with collective():
            dist.send(tensor, group=handle_of(self._group), group_dst=self._peer)

    def _read(self) -> None:
        while data := self._receive():
            self._deliver(pickle.loads(data))

    def _receive(self) -> bytearray | None:
        with suppress(RuntimeError):  # heartbeats report a lost peer
            size = torch.tensor([0])
            dist.recv(size, group=handle_of(self._group), group_src=self._peer)
            if data := bytearray(int(size)):
                buffer = torch.frombuffer(data, dtype=torch.uint8)
                dist.recv(buffer, group=handle_of(self._group), group_src=self._peer)
            return data
        return None
