"""A worker's reply. Students' code can write it, so it is JSON, which the grader validates."""

import json
from dataclasses import dataclass
from typing import Literal, get_args

Status = Literal["right", "wrong", "unanswered", "error"]

MAX_MESSAGE = 10_000  # characters
MAX_BYTES = 12 * MAX_MESSAGE + 100  # JSON needs up to 12 bytes for a character


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str = ""

    def encode(self) -> bytes:
        """One line of JSON."""
        reply = {"status": self.status, "message": self.message[:MAX_MESSAGE]}
        return json.dumps(reply).encode() + b"\n"


def decode(line: bytes) -> Verdict:
    """Parse a reply. An invalid one counts as an error in the answer that was being graded."""
    try:
        verdict = Verdict(**json.loads(line))
    except (ValueError, TypeError, RecursionError):
        pass
    else:
        if verdict.status in get_args(Status) and isinstance(verdict.message, str):
            return Verdict(verdict.status, verdict.message[:MAX_MESSAGE])
    return Verdict("error", "The answer wrote to the grader's connection.")
