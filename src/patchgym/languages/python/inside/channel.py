"""Carries results out of the sandbox as numbered, signed lines.

The code under test can write to the same pipe, but a line that it makes up, changes or repeats
does not carry the signature that is due next.
"""

import json
import os
from hashlib import sha512
from typing import Any, Callable, Dict, List

_DIGITS = 32  # of the hash. Cut short, it cannot be extended to sign a longer line


def open_channel(key: bytes) -> Callable[..., None]:
    """Take standard output for results. What is printed from now on goes to standard error."""
    stream, owner, count = os.fdopen(os.dup(1), "wb"), os.getpid(), 0
    os.dup2(2, 1)
    # Bound now, because tests and patches replace such functions.
    getpid, sign, quote = os.getpid, sha512, json.encoder.encode_basestring_ascii

    def encode(value: Any) -> str:
        if isinstance(value, dict):
            return "{%s}" % ",".join(quote(str(k)) + ":" + encode(v) for k, v in value.items())
        if isinstance(value, (list, tuple, set)):
            return "[%s]" % ",".join(map(encode, value))
        return quote(value) if isinstance(value, str) else "%d" % value

    def send(kind: str, **fields: Any) -> None:
        nonlocal count
        if getpid() == owner:  # a forked copy of the runner has no say
            body = encode(dict(fields, kind=kind)).encode()
            signature = sign(b"%b %d %b" % (key, count, body)).hexdigest()[:_DIGITS]
            stream.write(b"\n%b %b\n" % (signature.encode(), body))
            stream.flush()
            count += 1

    return send


def read_channel(output: bytes, key: bytes) -> List[Dict[str, Any]]:
    """The messages in order, up to the first that is lost or unreadable."""
    messages: List[Dict[str, Any]] = []
    for line in output.split(b"\n"):
        signature, _, body = line.partition(b" ")
        due = sha512(b"%b %d %b" % (key, len(messages), body)).hexdigest()[:_DIGITS]
        if signature == due.encode():
            try:
                messages.append(json.loads(body))
            except (ValueError, RecursionError):
                break
    return messages
