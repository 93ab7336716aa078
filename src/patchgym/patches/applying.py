"""Applies a diff to files in memory."""

from collections.abc import Iterable, Mapping

from patchgym.patches.diffs import Changes, FilePatch, PatchError, split_lines

MAX_REREAD_BYTES = 64 << 20


class _Allowance:
    """Keeps a patch from taking the time of its hunks times the size of its files."""

    def __init__(self) -> None:
        self._left = MAX_REREAD_BYTES
        self._seen: set[str | None] = set()

    def open(self, file: FilePatch, size: int) -> None:
        if file.old_path not in self._seen and file.old_path:
            self._left += 4 * size  # to read it, and for one search through all of it
        self._seen |= {file.old_path, file.new_path}
        self.spend(size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise PatchError(
                f"placing its hunks would read its files again for over {MAX_REREAD_BYTES >> 20} "
                "MiB; give each file one diff, with the right line numbers"
            )


def apply_patch(files: Iterable[FilePatch], tree: Mapping[str, bytes | None]) -> Changes:
    """What the patch changes in `tree`, which needs to hold only the files that it touches."""
    changes: Changes = {}
    allowance = _Allowance()
    for file in files:
        before = changes.get(file.old_path, tree.get(file.old_path)) if file.old_path else b""
        # `diff -N` gives a new file an old name.
        is_new = len(file.hunks) == 1 and not (file.hunks[0].old_start or file.hunks[0].side(b"-"))
        if before is None and not is_new:
            raise PatchError(f"{file.old_path} does not exist")
        allowance.open(file, len(before or b""))
        after = _apply_hunks(file, split_lines(before or b""), allowance)
        if file.old_path and not file.is_copy:
            changes[file.old_path] = None
        if file.new_path:
            changes[file.new_path] = after
    return {path: data for path, data in changes.items() if data != tree.get(path)}


def _apply_hunks(file: FilePatch, lines: list[bytes], allowance: _Allowance) -> bytes:
    result: list[bytes] = []
    done = shift = 0
    for number, hunk in enumerate(file.hunks, 1):
        wanted = hunk.side(b"-")
        start = _locate(wanted, lines, hunk.old_start + shift, done, allowance)
        if start is None:
            raise PatchError(f"hunk {number} does not match {file.path}")
        result += lines[done:start]
        done, shift = start, start - hunk.old_start
        exact = lines[start : start + len(wanted)] == wanted
        ending = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
        for line in hunk.lines:
            if line[:1] == b"+":
                as_it_is = exact or not line.endswith(b"\n")
                result.append(line[1:] if as_it_is else line[1:].rstrip(b"\r\n") + ending)
            elif line[:1] == b" ":
                result.append(lines[done])
            done += line[:1] != b"+"
    return b"".join(result + lines[done:])


def _locate(
    wanted: list[bytes], lines: list[bytes], near: int, first: int, allowance: _Allowance
) -> int | None:
    """The nearest match, whatever an editor did to the patch's line ends and trailing blanks."""
    near, needle = min(max(near, first), len(lines)), _trimmed(wanted)
    if _trimmed(lines[near : near + len(wanted)]) == needle:
        return near
    # In ever wider windows, so that a hunk costs as much as it is off.
    reach = len(wanted)
    while True:
        low, high = max(near - reach, first), near + reach + len(wanted)
        window = lines[low:high]
        allowance.spend(sum(map(len, window)))
        if (start := _nearest(needle, window, near - low)) is not None:
            return low + start
        if low == first and high >= len(lines):
            return None
        reach *= 4


def _nearest(needle: bytes, lines: list[bytes], near: int) -> int | None:
    # As one text, since comparing lines at every start is quadratic where they repeat. So is rfind.
    text, middle = _trimmed(lines), len(_trimmed(lines[:near])) - 1
    before = text[: middle + len(needle)]
    back = before[::-1].find(needle[::-1])
    hits = len(before) - back - len(needle) if back >= 0 else -1, text.find(needle, middle)
    starts = [text.count(b"\n", 0, hit) for hit in hits if hit >= 0]
    return min(starts, key=lambda start: abs(start - near), default=None)


def _trimmed(lines: list[bytes]) -> bytes:
    """Without trailing blanks, and with a newline on both sides of each line."""
    return b"\n".join([b"", *map(bytes.rstrip, lines), b""])
