"""math-verify in a process of its own, as nothing else can stop sympy on a reply like 9^9^9^9."""

import atexit
import json
import logging
import signal
import subprocess
import sys
import threading

_CPU_S = 5.0  # processor time, so that a busy machine costs no reward

_turn = threading.Lock()
_worker: subprocess.Popen[str] | None = None


def equivalent(gold: str, reply: str, decimals: int) -> bool:
    """Whether math-verify finds the same value in both. Floats are rounded to `decimals`."""
    global _worker
    with _turn:
        if _worker is None:
            _worker = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for the run
            )
        assert _worker.stdin and _worker.stdout
        print(json.dumps([gold, reply, decimals]), file=_worker.stdin, flush=True)
        if verdict := _worker.stdout.readline():
            return json.loads(verdict)
        if (status := _stop()) != -signal.SIGPROF:
            raise RuntimeError(f"math-verify's process ended with status {status}")
        return False


@atexit.register
def _stop() -> int | None:
    global _worker
    worker, _worker = _worker, None
    if worker is None:
        return None
    worker.communicate()
    return worker.returncode


def _serve() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    from math_verify import parse, verify

    for line in sys.stdin:
        gold, reply, decimals = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # which ends the process
        values = (parse(text, parsing_timeout=0) for text in (gold, reply))
        same = verify(*values, float_rounding=decimals, timeout_seconds=None)
        print(json.dumps(bool(same)), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
