"""The rules that every run must keep. The driver checks those that one process can break alone."""

from collections import Counter, defaultdict, deque

from null_gpu.log import Log


def broken_rules(log: Log) -> list[str]:
    faults = Counter(fault for own in log.events("fault").values() for fault in own)
    found = [f"{fault} (x{count})" for fault, count in faults.items()]
    return found + _shared_gpus(log) + _stuck_collectives(log) + _unmatched_messages(log)


def _shared_gpus(log: Log) -> list[str]:
    """A second process's context takes memory that the GPU's own rank has planned to use."""
    users = Counter(gpu for own in log.events("context").values() for gpu in own)
    return [f"two contexts on a GPU: {n} on GPU {gpu}" for gpu, n in users.items() if n > 1]


def _stuck_collectives(log: Log) -> list[str]:
    """Plays each rank's collectives in order. One ends only when it is next on all of its ranks."""
    queues = {process: deque(calls) for process, calls in log.events("collective").items()}
    while waiting := {process: queue[0] for process, queue in queues.items() if queue}:
        arrived = Counter(waiting.values())
        ready = [process for process, call in waiting.items() if arrived[call] == _ranks_in(call)]
        if not ready:
            return [f"collectives out of order: the processes wait in {waiting}"]
        for process in ready:
            queues[process].popleft()
    return []


def _ranks_in(call: str) -> int:
    _communicator, size, *_ = call.split()
    return int(size)


def _unmatched_messages(log: Log) -> list[str]:
    sent, received = _by_route(log, "send"), _by_route(log, "receive")
    unmatched = [route for route in {*sent, *received} if sent[route] != received[route]]
    return [f"sends and receives differ: {route}" for route in unmatched]


def _by_route(log: Log, kind: str) -> dict[str, list[str]]:
    messages = defaultdict(list)
    for lines in log.events(kind).values():
        for route, _, message in (line.partition(" ") for line in lines):
            messages[route].append(message)
    return messages
