"""Results for people and for other programs. It draws records: plain values, as in JSON."""

from typing import Any

Record = dict[str, Any]
