"""Opens a snapshot's pickle, and runs no code from it."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

from ..._text import size_text

MOST_BYTES = 256 * 2**20  # reading takes about ten times a file's size in memory
HOW_TO_RECORD = (
    "Write one with PyTorch's `_record_memory_history` and `_dump_snapshot`, in `torch.cuda.memory`."
)

_NUMBERS = {"BININT", "BININT1", "BININT2", "LONG1", "INT", "LONG"}
_MEMOS = {"MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT"}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2}
_PLAIN_DATA = {
    *("PROTO", "FRAME", "STOP", "MARK", "NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT", "BINGET", "LONG_BINGET"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES", "EMPTY_TUPLE", "TUPLE1", "TUPLE2"),
    *("EMPTY_DICT", "SETITEM", "SETITEMS", "EMPTY_LIST", "APPEND", "APPENDS", *_NUMBERS, *_MEMOS),
}


class BadSnapshot(ValueError):
    pass


def load(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {HOW_TO_RECORD}")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise BadSnapshot(
            f"{path.name} has {size_text(size)}, and the most is {size_text(MOST_BYTES)}. Record fewer "
            "steps, or pass a smaller `max_entries`."
        )
    data = path.read_bytes()
    try:
        _require_plain_data(data, path.name)
        return pickle.Unpickler(io.BytesIO(data)).load()
    except BadSnapshot:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadSnapshot(f"{path.name} is damaged, cut short or no pickle. {HOW_TO_RECORD}") from error


def _require_plain_data(data: bytes, name: str) -> None:
    """No opcode may name code, ask for a huge table, or nest tuples, whose hash can take for ever."""
    numbers = 0  # how many were pushed last, in a row
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name in _MEMOS:
            is_plain = argument is None or argument <= count
        else:
            is_plain = opcode.name in _PLAIN_DATA and numbers >= _TUPLE_LENGTHS.get(opcode.name, 0)
            if opcode.name != "FRAME":
                numbers = numbers + 1 if opcode.name in _NUMBERS else 0
        if not is_plain:
            raise BadSnapshot(
                f"{name} holds more than a snapshot's plain data, and was not opened. {HOW_TO_RECORD}"
            )
