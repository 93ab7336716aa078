import gc
import time
from concurrent.futures import ThreadPoolExecutor

from patchgym.languages.python.functions import find_functions


def test_threads_can_parse_at_once():
    """CPython 3.11 shares one count of depth between them, and a collection lets another in."""
    code = b"".join(b"def f%d(a):\n    return [a + (a * (a - 1))]\n" % n for n in range(200))

    def give_way(phase, info):
        time.sleep(0.0001)

    def count(depth):
        return count(depth - 1) if depth else len(find_functions("a.py", code))

    gc.callbacks.append(give_way)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(count, range(12))) == [200] * 12
    finally:
        gc.callbacks.remove(give_way)
