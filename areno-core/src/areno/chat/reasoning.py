"""Where a model's reasoning ends and its reply begins."""

Markers = tuple[str, str]  # what opens the reasoning, and what closes it
USUAL_MARKERS: Markers = ("<think>", "</think>")


def opens_reasoning(prompt: str, markers: Markers) -> bool:
    """Some templates write the opening marker themselves, at the end of the prompt."""
    return prompt.rstrip().endswith(markers[0].rstrip())


def reply_in(text: str, markers: Markers = USUAL_MARKERS, is_open: bool = False) -> str:
    """What follows the last reasoning. Empty if that never ends."""
    _, closed, rest = text.rpartition(markers[1])
    return "" if markers[0].rstrip() in rest or (is_open and not closed) else rest.strip()
