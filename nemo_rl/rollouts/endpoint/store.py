"""The responses that one key can continue, within a bound on their size."""

import json
from collections import OrderedDict
from typing import Any

from nemo_rl.errors import one_line
from nemo_rl.rollouts.chat import ChatError


class ResponseStore:
    """Keeps JSON values by id. Past `max_bytes` it drops the least recently used, but never the newest."""

    def __init__(self, max_bytes: float) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._free = max_bytes

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._texts

    def put(self, response_id: str, value: dict[str, Any]) -> None:
        self._free += len(self._texts.pop(response_id, ""))
        text = self._texts[response_id] = json.dumps(value)
        self._free -= len(text)
        while self._free < 0 and len(self._texts) > 1:
            self._free += len(self._texts.popitem(last=False)[1])

    def get(self, response_id: str, code: str | None = None, status: int = 404) -> dict[str, Any]:
        """Return a value, or raise a `ChatError` with this code and status."""
        if response_id not in self._texts:
            cause = "another key made it, it had `store: false`, or it was dropped to stay within `max_stored_mb`"
            raise ChatError(f"The response `{one_line(response_id, 60)}` was not found: {cause}", code, status)
        self._texts.move_to_end(response_id)
        return json.loads(self._texts[response_id])
