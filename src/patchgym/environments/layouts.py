"""Shell scripts that bring a fresh sandbox to a task's tree and clear away copies of the fix.

They run under `set -e -o pipefail`. A step that may fail still ends the script if it was killed.
"""

import re
from shlex import join, quote

from patchgym.patches import parse_patch, touched_paths
from patchgym.records import Task

_ACTIVATE = """\
for conda in /opt/miniconda3 /opt/conda /root/miniconda3; do
  if [ -d "$conda/envs/testbed" ]; then
    export CONDA_PREFIX="$conda/envs/testbed" CONDA_DEFAULT_ENV=testbed
    export PATH="$CONDA_PREFIX/bin:$PATH"
    for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$hook" &>/dev/null || :; done
    break
  fi
done
if [ -d /usr/local/go/bin ]; then export PATH="$PATH:/usr/local/go/bin"; fi
"""
# Before 3.7, Python takes files and their names for ASCII in an image that sets no locale.
_LOCALE = 'export LANG="${LANG:-C.UTF-8}"\n'
# SWE-smith tests this repository alone with `uv run`, and not in the conda environment.
_UV_PROJECT = "pydantic__pydantic."
_ACTIVATE_UV = 'export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"\n'

# The branch holds the clean tree, then the bug, then a commit that deletes the failing tests.
_CHECK_OUT = """\
git() {{ command git -c safe.directory='*' "$@"; }}
commit=$(git rev-parse -q --verify refs/heads/{branch} ||
         git rev-parse -q --verify refs/remotes/origin/{branch}) ||
  {{ echo "the image has no branch" {branch}; exit 1; }}
subject=$(git log -1 --format=%s "$commit")
case $subject in "Remove F2P Tests"*) commit="$commit^";; esac
git checkout -q -f --detach "$commit"
"""
_DROP_BYTECODE = "find . -name .git -prune -o -name '*.py[co]' -type f -exec rm -f {} +\n"

# Each copy of the project becomes a link to the tree, which takes over what only a build makes.
_LINK_COPIES = """\
python=$(command -v python || command -v python3 || echo false)
sites=$(cd / && "$python" -c \
    'import sys; print(" ".join(p for p in sys.path if p.endswith("-packages")))' 2>/dev/null) ||
  (($? < 128))
for site in $sites /opt/miniconda3/lib/*/site-packages /opt/miniconda3/pkgs/*/site-packages \
    /opt/miniconda3/pkgs/*/lib/*/site-packages; do
  for ours in {tops}; do
    name=${{ours##*/}}
    case $ours in *.py) [ -f "$ours" ];; *) [ -f "$ours/__init__.py" ];; esac || continue
    for theirs in "$site/$name" "$site"/*.egg/"$name" \
        "$site"/*/_vendor/"$name" "$site"/*/vendor/"$name" "$site"/*/extern/"$name"; do
      if [ -e "$theirs" ] && [ ! "$theirs" -ef "$ours" ]; then
        [ ! -d "$theirs" ] || find "$theirs/" -name '*.so' -o -name '*version.py' |
          while read -r built; do
            target="$ours/${{built#"$theirs/"}}"
            [ -e "$target" ] || cp "$built" "$target" || (($? < 128)) || exit
          done
        rm -rf "$theirs" "${{theirs%/*}}/__pycache__/${{name%py}}"*pyc &&
          ln -s "$PWD/$ours" "$theirs" ||
          {{ echo "cannot remove $theirs, a copy of the project" >&2; exit 1; }}
      fi
    done
  done
done
"""
_DROP_BUILDS = """\
rm -rf build/lib build/lib.* build/bdist.* .tox .nox .mypy_cache .pytest_cache htmlcov
rm -rf dist/*.whl dist/*.tar.gz dist/*.egg dist/*.zip
"""
# Agents are used to `git diff`, so a tree that had history gets one commit in its place.
_DROP_HISTORY = """\
if [ -e .git ]; then had_history=1; else had_history=; fi
find . -name .git -prune -exec rm -rf {} +
if [ "$had_history" ]; then
  git() { command git -c safe.directory='*' -c user.name=task -c user.email=task@localhost "$@"; }
  { git init -q && git add -A && git -c gc.auto=0 commit -qnm "The task"; } >&2 ||
    { (($? < 128)); rm -rf .git; }
fi
"""


def arrive(task: Task) -> str:
    """Runs first in every sandbox.

    A SWE-smith image stands at the clean tree, and may lack a task's branch. So a task that holds
    its bug needs none: the bug is applied, as it was when the task's tests were listed.
    """
    if task.environment.layout != "swesmith" or task.bug:
        return ""
    return _CHECK_OUT.format(branch=quote(task.id)) + _DROP_BYTECODE


def hide_tests(task: Task) -> str:
    """A dataset's ids of Go tests name no file, so the files are found by what they declare."""
    bare = [test for test in task.tests.fail_to_pass if "::" not in test]
    if task.tests.runner != "go" or task.tests.visible or task.tests.test_patch or not bare:
        return ""
    names = "|".join(sorted({test.partition("/")[0] for test in bare}))
    declares = quote(rf"^func ({names})\(")
    return (  # xargs says 123 where grep found nothing
        "find . -name '*_test.go' -print0 |\n"
        f"  {{ xargs -0r grep -lZE {declares} || (($? == 123)); }} | xargs -0r rm\n"
    )


def clear_copies(task: Task, *, bytecode: bool) -> str:
    """Runs once the tree is in place, also for grading: a patch can look for the fix too."""
    fixed = touched_paths(parse_patch(task.fix))
    tops = {found[0] for path in fixed if (found := re.match(r"((src|lib)/)?\w+(\.py)?", path))}
    if task.environment.source:  # our own install no copy, and their trees have no history
        return _DROP_BUILDS
    script = _LINK_COPIES.format(tops=join(sorted(tops))) if tops else ""
    return script + _DROP_BUILDS + (_DROP_BYTECODE if bytecode else "") + _DROP_HISTORY


def activate(task: Task) -> str:
    if task.environment.source:
        return ""
    layout = task.environment.layout
    uses_uv = layout == "swesmith" and task.id.startswith(_UV_PROJECT)
    return _ACTIVATE + (_LOCALE if layout != "plain" else "") + (_ACTIVATE_UV if uses_uv else "")
