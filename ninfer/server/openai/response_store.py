"""Keeps Responses in memory with LRU eviction, for later requests to read or continue."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable

import attrs

from ninfer.server.errors import ApiError
from ninfer.server.parsing.fields import Fields, Json, describe

_PAGE_SIZES = range(1, 101)
_INPUT_ITEM_ID = re.compile(r"(?:msg|item)_(.+)_[0-9]+")
_ITEM_OVERHEAD = 256  # bytes that Python spends on an entry, which is more than many items hold


def input_item_id(prefix: str, response_id: str, index: int) -> str:
    """Makes an id for an input item that came without one. It names the Response, so it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@attrs.frozen
class StoredResponse:
    """Holds the whole history, so that it outlives the Responses that it continues."""

    response: Json
    input_items: list[Json]
    preserve_thinking: bool | None

    def page(self, query: Fields) -> Json:
        """Returns the page of input items that the query's `after`, `limit` and `order` ask for."""
        limit = query.get("limit", str, default="20")
        if limit not in map(str, _PAGE_SIZES):
            raise query.error("limit", f"must be an integer from {_PAGE_SIZES[0]} to {_PAGE_SIZES[-1]}")
        items = self.input_items[:: 1 if query.choice("order", ("asc", "desc"), "desc") == "asc" else -1]
        if (after := query.get("after", str)) is not None:
            places = {item["id"]: index for index, item in enumerate(items)}
            if after not in places:
                raise query.error("after", "is not the id of one of this response's input items")
            items = items[places[after] + 1 :]
        data = items[: int(limit)]
        first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": data != items}


class ResponseStore:
    """A thread-safe store. Records are kept as JSON, whose size is exact and which the garbage collector never walks.

    Output items are also kept on their own, in up to a quarter of the bytes. A client that sends references needs the
    items of all its turns, long after the records, which each hold a whole history, have pushed one another out.
    """

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._records: OrderedDict[str, bytes] = OrderedDict()
        self._items: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = self._item_bytes = 0

    def put(self, stored: StoredResponse) -> bool:
        """Stores a Response. Returns False if it is larger than the whole store."""
        record = json.dumps(attrs.astuple(stored, recurse=False), ensure_ascii=False).encode()
        if len(record) > self._max_bytes:
            return False
        items = {item["id"]: json.dumps(item, ensure_ascii=False).encode() for item in stored.response["output"]}
        with self._lock:
            self._records[stored.response["id"]] = record
            self._bytes += len(record)
            self._items |= items
            self._item_bytes += sum(len(item) + _ITEM_OVERHEAD for item in items.values())
            while self._item_bytes > min(self._max_bytes // 4, self._max_bytes - len(record)):
                self._drop_item(next(iter(self._items)))
            while len(self._records) > self._max_records or self._bytes + self._item_bytes > self._max_bytes:
                self._bytes -= len(self._records.popitem(last=False)[1])
        return True

    def items(self, item_ids: Iterable[str]) -> dict[str, Json]:
        """Returns those of the items that are still stored, by id."""
        wanted = dict.fromkeys(item_ids)
        owners = {f"resp_{named[1]}" for each in wanted if (named := _INPUT_ITEM_ID.fullmatch(each))}
        with self._lock:
            outputs = {each: self._items[each] for each in wanted if each in self._items}
            for each in outputs:
                self._items.move_to_end(each)
            records = [self._records[each] for each in owners if each in self._records]
        inputs = (item for record in records for item in StoredResponse(*json.loads(record)).input_items)
        found = {item["id"]: item for item in inputs if item["id"] in wanted}
        return found | {each: json.loads(item) for each, item in outputs.items()}

    def get(self, response_id: str, field: str | None = None) -> StoredResponse:
        with self._lock:
            record = self._find(response_id, field)
            self._records.move_to_end(response_id)
        return StoredResponse(*json.loads(record))

    def delete(self, response_id: str) -> None:
        outputs = self.get(response_id).response["output"]
        with self._lock:
            self._bytes -= len(self._records.pop(response_id, b""))
            for item in outputs:
                self._drop_item(item["id"])

    def _drop_item(self, item_id: str) -> None:
        if item := self._items.pop(item_id, None):
            self._item_bytes -= len(item) + _ITEM_OVERHEAD

    def _find(self, response_id: str, field: str | None) -> bytes:
        if response_id not in self._records:
            message = (
                f"no response has the id {describe(response_id)}; it was never stored, or was deleted, evicted or "
                "lost in a restart, so send the whole history instead"
            )
            raise ApiError(404, message, "response_not_found", field)
        return self._records[response_id]
