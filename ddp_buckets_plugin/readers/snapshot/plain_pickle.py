"""Load a pickle of plain data. There is no code here that could import a name or call anything.

The standard loader can be told to refuse classes, but a few crafted bytes still make it reserve gigabytes, hash for
hours or overflow its stack. This one knows only the opcodes of numbers, strings, lists, tuples and dictionaries.
"""

import pickle
import re
import struct
from typing import Any

from ddp_buckets_plugin.errors import OverLimitError

#: By opcode: how its argument is laid out.
_NUMBERS = {
    ord(code): struct.Struct(layout)
    for code, layout in {pickle.BININT: "<i", pickle.BININT1: "<B", pickle.BININT2: "<H", pickle.BINFLOAT: ">d"}.items()
}
_BYTE, _WORD, _LONG = struct.Struct("<B"), struct.Struct("<I"), struct.Struct("<Q")
_TEXTS = {ord(pickle.SHORT_BINUNICODE): _BYTE, ord(pickle.BINUNICODE): _WORD, ord(pickle.BINUNICODE8): _LONG}
_BYTES = {ord(pickle.SHORT_BINBYTES): _BYTE, ord(pickle.BINBYTES): _WORD}
_PUTS = {ord(pickle.BINPUT): _BYTE, ord(pickle.LONG_BINPUT): _WORD}
_CONSTANTS = {
    ord(pickle.NONE): None,
    ord(pickle.NEWTRUE): True,
    ord(pickle.NEWFALSE): False,
    ord(pickle.EMPTY_TUPLE): (),
}
_TUPLE_SIZES = {ord(pickle.TUPLE1): 1, ord(pickle.TUPLE2): 2, ord(pickle.TUPLE3): 3}
_SKIPPED_BYTES = {ord(pickle.PROTO): 1, ord(pickle.FRAME): 8}
_NAMING = frozenset(b"cib\x81\x82\x83\x84\x92\x93oRPQ")
_GET, _LONG_GET, _MEMOIZE, _MARK, _STOP, _LONG1 = b"hj\x94(.\x8a"
_EMPTY_DICT, _EMPTY_LIST, _SETITEM, _SETITEMS, _APPEND, _APPENDS, _TUPLE = b"}]suaet"
#: A stack's frames are references to earlier ones, and make up most of a snapshot.
_RUN_OF_GETS = re.compile(rb"(?:j....){1,1000}", re.DOTALL)
_LONG_GET_LAYOUT = struct.Struct("<xI")
#: A pickler spends several bytes on each container. One for each byte would take 60 times the file's size.
_BYTES_PER_CONTAINER = 6
_SPARE_CONTAINERS = 1 << 16


class NotPlainError(Exception):
    """Its message completes "The pickle ..."."""


def load_plain(data: bytes, most_nesting: int) -> Any:
    """Raises NotPlainError or OverLimitError."""
    try:
        return _Machine(data, most_nesting).run()
    except (IndexError, struct.error):
        raise NotPlainError("is cut short or damaged") from None


class _Machine:
    def __init__(self, data: bytes, most_nesting: int) -> None:
        self._data, self._most_nesting = data, most_nesting
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._containers_left = len(data) // _BYTES_PER_CONTAINER + _SPARE_CONTAINERS

    def run(self) -> Any:
        data, stack, memo, at = self._data, self._stack, self._memo, 0
        while (code := data[at]) != _STOP:
            if code == _GET:
                stack.append(memo[data[at + 1]])
                at += 2
            elif code == _LONG_GET and (gets := _RUN_OF_GETS.match(data, at)):
                stack += [memo[index] for (index,) in _LONG_GET_LAYOUT.iter_unpack(gets[0])]
                at = gets.end()
            elif code == _MEMOIZE:
                memo.append(stack[-1])
                at += 1
            else:
                at = self._read_value(code, at + 1)
        return stack[-1]

    def _read_value(self, code: int, at: int) -> int:
        """Return where the next opcode is."""
        data, stack = self._data, self._stack
        if layout := _NUMBERS.get(code):
            stack += layout.unpack_from(data, at)
            return at + layout.size
        if code == _LONG1:
            stack.append(int.from_bytes(data[at + 1 : (end := at + 1 + data[at])], "little", signed=True))
            return end
        if layout := _TEXTS.get(code) or _BYTES.get(code):
            start = at + layout.size
            end = start + int(layout.unpack_from(data, at)[0])
            stack.append(data[start:end].decode(errors="replace") if code in _TEXTS else data[start:end])
            return end
        if layout := _PUTS.get(code):
            if layout.unpack_from(data, at)[0] != len(self._memo):
                raise NotPlainError("is damaged, or was not written by Python's `pickle`")
            self._memo.append(stack[-1])
            return at + layout.size
        if code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code not in _SKIPPED_BYTES:
            self._build(code)
        return at + _SKIPPED_BYTES.get(code, 0)

    def _build(self, code: int) -> None:
        stack = self._stack
        if code == _MARK:
            self._marks.append(len(stack))
            if len(self._marks) > self._most_nesting:
                raise OverLimitError(f"it is nested more than {self._most_nesting} deep (`--max-nesting`)")
        elif code in (_SETITEMS, _SETITEM):
            items = self._take(2 if code == _SETITEM else None)
            keys = items[::2]
            # Other keys could be made slow to hash, or to collide.
            if type(stack[-1]) is not dict or len(items) % 2 or not all(map(_is_plain_key, keys)):
                raise NotPlainError("has a dictionary that is damaged, or has keys that no snapshot has")
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif code in (_APPENDS, _APPEND):
            items = self._take(1 if code == _APPEND else None)
            if type(stack[-1]) is not list:
                raise NotPlainError("has a list that is damaged")
            stack[-1] += items
        elif code in (_EMPTY_DICT, _EMPTY_LIST, _TUPLE) or code in _TUPLE_SIZES:
            self._containers_left -= 1
            if self._containers_left < 0:
                raise OverLimitError("it has far more containers for its size than any snapshot")
            stack.append(
                {} if code == _EMPTY_DICT else [] if code == _EMPTY_LIST else tuple(self._take(_TUPLE_SIZES.get(code)))
            )
        elif code in _NAMING:
            raise NotPlainError("names a class or a function, which no allocator snapshot does. Nothing in it was run")
        else:
            raise NotPlainError("is damaged, or holds kinds of data that no allocator snapshot does")

    def _take(self, count: int | None) -> list[Any]:
        """Remove this many values from the stack, or else all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items


def _is_plain_key(key: object) -> bool:
    return type(key) is str or (type(key) is int and abs(key) < 1 << 60)
