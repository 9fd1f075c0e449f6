"""One device's events, and its state before the first of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

ALLOCATE = "alloc"
FREE = "free_requested"  # allocated memory falls at the request, as in torch.cuda's counter
GROW, SHRINK = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")


class Piece(NamedTuple):
    """A block in use, with the size that was asked for; or a segment."""

    size: int
    stream: int
    frames: Any


class History(NamedTuple):
    blocks: dict[int, Piece]  # by address
    segments: dict[int, Piece]
    events: list[dict[str, Any]]


def devices_in(data: Any) -> dict[int, int]:
    """For each device that was used, a measure of how much."""
    use = {number: sum(_size(e) for e in events) for number, events in enumerate(_traces(data)) if events}
    for segment in _segments(data):
        use[segment.get("device", 0)] = use.get(segment.get("device", 0), 0) + _size(segment, "total_size")
    return use


def history_of(data: Any, device: int) -> History:
    """A snapshot holds the state at its end. Undoing the events gives the one at their start."""
    traces = _traces(data)
    events = list(traces[device]) if device < len(traces) else []
    events = [event | {"action": FREE} if event["action"] == "free" else event for event in events]
    blocks, segments = {}, {}
    for segment in (one for one in _segments(data) if one.get("device", 0) == device):
        address, stream = segment["address"], segment.get("stream", 0)
        segments[address] = Piece(_size(segment, "total_size"), stream, None)
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                older = (block.get("history") or [{}])[0]  # before torch 2.1
                size = block.get("requested_size") or older.get("real_size") or _size(block)
                blocks[address] = Piece(int(size), stream, block.get("frames") or older.get("frames"))
            address += _size(block)
    for event in reversed(events):
        action, piece = event["action"], Piece(_size(event), event.get("stream", 0), None)
        if action == ALLOCATE:
            blocks.pop(event["addr"], None)
        elif action == FREE:
            blocks[event["addr"]] = piece
        elif action in GROW:
            cut_out(segments, event["addr"], piece.size)
        elif action in SHRINK:
            segments[event["addr"]] = piece
    return History(blocks, segments, events)


def cut_out(segments: dict[int, Piece], start: int, size: int) -> None:
    """An expandable segment grows and shrinks by parts."""
    if start in segments and segments[start].size == size:
        del segments[start]
        return
    for address, piece in list(segments.items()):
        end = address + piece.size
        if address < start + size and start < end:
            del segments[address]
            if address < start:
                segments[address] = piece._replace(size=start - address)
            if start + size < end:
                segments[start + size] = piece._replace(size=end - start - size)


def _segments(data: Any) -> list[dict[str, Any]]:
    """The oldest files are only this list."""
    return _unshared(data if isinstance(data, list) else data["segments"], lambda segment: segment["blocks"])


def _traces(data: Any) -> list[list[dict[str, Any]]]:
    return [] if isinstance(data, list) else _unshared(data.get("device_traces") or [], lambda events: events)


def _unshared(entries: list[Any], inner: Callable[[Any], list[Any]]) -> list[Any]:
    """A small pickle can name one long list many times over, and so take hours to read."""
    lists = [id(items) for items in map(inner, entries) if items]
    if len(set(lists)) < len(lists):
        raise ValueError("a list is used twice")
    return entries


def _size(entry: dict[str, Any], key: str = "size") -> int:
    if type(size := entry.get(key, 0)) is not int or not 0 <= size < 2**63:
        raise ValueError("a size is no count of bytes")
    return size
