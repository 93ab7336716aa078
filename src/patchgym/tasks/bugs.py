"""Chooses among the bugs that a language offers: in which functions, and in what order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat, zip_longest
from random import Random

from patchgym.environments.cache import key_of
from patchgym.languages.mutation import BugKind, Mutation
from patchgym.patches import make_patch
from patchgym.records import Task, derive_seed
from patchgym.tasks.settings import BugSettings

# How many of 505 small fixes in public histories undo a bug of each kind: see docs/tasks.md.
FIXES: dict[BugKind, int] = {
    "removed_condition": 75, "several_places": 35, "missing_guard": 27, "missing_call": 19,
    "missing_term": 12, "removed_assignment": 10, "missing_argument": 9, "wrong_variable": 6,
    "wrong_argument": 5, "wrong_call": 4, "wrong_condition": 4, "comparison": 4, "constant": 4,
    "extra_guard": 4, "wrong_string": 2, "wrong_attribute": 2, "inverted_condition": 2,
    "swapped_operands": 1, "removed_loop": 1, "swapped_branches": 1,
}  # fmt: skip
UNMATCHED_FIXES = 10  # each kind's even share of the 279 that match none
_MOST_MADE = 16  # for each function, of the kinds that could go on for ever


@dataclass
class Site:
    """A function that can take a bug."""

    mutations: Sequence[Mutation]
    """All that its language offers, of any kind."""
    untried: Iterator[Mutation]
    misses: int = 0
    asked: int = 0
    """How often a model was asked for one."""


def sites_of(mutations: Iterable[Mutation], settings: BugSettings) -> list[Site]:
    """The functions and the bugs of each, in the seed's order."""
    found: dict[tuple[str, str | None], list[Mutation]] = defaultdict(list)
    for mutation in mutations:
        if mutation.function_size <= (settings.max_function_lines or float("inf")):
            found[mutation.location.file, mutation.location.function].append(mutation)
    names = sorted(found, key=lambda name: derive_seed(settings.seed, name))
    randoms = {name: Random(derive_seed(settings.seed, "bugs", name)) for name in names}
    offers = {name: _by_kind(found[name], settings, randoms[name]) for name in names}
    # Or the kinds that fit into any function would crowd out the others.
    offered = Counter(kind for by_kind in offers.values() for kind in by_kind)
    weights = {kind: weight(kind) / count for kind, count in offered.items()}
    return [
        Site(found[name], _in_turns(by_kind, settings.seed))
        if settings.kinds
        else Site(found[name], _by_weight(by_kind, weights, randoms[name]))
        for name, by_kind in offers.items()
        if by_kind
    ]


def planted_in(clean: Task, mutation: Mutation) -> Task | None:
    path, buggy = mutation.location.file, mutation.apply()
    right = mutation.text.encode(mutation.encoding)
    if buggy is None or buggy == right:
        return None
    diff = partial(make_patch, path, quick=clean.kind == "unvalidated")
    bug = diff(right, buggy)
    return clean.model_copy(
        update={
            # The id says nothing of the bug, because agents and endpoints may see it.
            "id": f"{clean.id}.{key_of(bug)[:10]}",
            "location": mutation.location,
            "bug_kind": mutation.kind,
            "bug": bug,
            "fix": diff(buggy, right),
        }
    )


def weight(kind: BugKind) -> int:
    return FIXES.get(kind, 0) + UNMATCHED_FIXES


def identity(mutation: Mutation) -> str:
    return key_of(mutation.location.file, mutation.start, mutation.end, mutation.replacement)


def _by_kind(
    mutations: Sequence[Mutation], settings: BugSettings, random: Random
) -> dict[BugKind, Iterable[Mutation]]:
    own: dict[BugKind, list[Mutation]] = defaultdict(list)
    for mutation in mutations:
        own[mutation.kind].append(mutation)
    by_kind: dict[BugKind, Iterable[Mutation]] = {**own}
    changes = [mutation for mutation in mutations if mutation.replacement]
    if len({mutation.location.lines for mutation in changes}) > 1:
        by_kind["several_places"] = _pairs(changes, random)
    if settings.kinds:
        # A blank, which a model fills in when its turn comes.
        blank = replace(mutations[0], kind="model", keeps_names=False)
        by_kind["model"] = repeat(blank, _MOST_MADE)
        return {kind: each for kind, each in by_kind.items() if kind in settings.kinds}
    return by_kind


def _in_turns(by_kind: Mapping[BugKind, Iterable[Mutation]], seed: int) -> Iterator[Mutation]:
    shuffled = [
        sorted(each, key=lambda mutation: derive_seed(seed, identity(mutation)))
        for each in by_kind.values()
    ]
    kinds = sorted(filter(None, shuffled), key=lambda each: derive_seed(seed, identity(each[0])))
    yield from (mutation for turn in zip_longest(*kinds) for mutation in turn if mutation)


def _by_weight(
    by_kind: Mapping[BugKind, Iterable[Mutation]], weights: Mapping[BugKind, float], random: Random
) -> Iterator[Mutation]:
    kinds = list(by_kind)
    left: dict[BugKind, list[Mutation]] = {}
    while kinds:
        (kind,) = random.choices(kinds, [weights[each] for each in kinds])
        if kind not in left:
            left[kind] = list(by_kind[kind])
        if left[kind]:
            yield left[kind].pop(random.randrange(len(left[kind])))
        else:
            kinds.remove(kind)


def _pairs(mutations: Sequence[Mutation], random: Random) -> Iterator[Mutation]:
    """Two bugs on different lines. People repeat a mistake, so where it can be, it is the same."""

    def mistake(mutation: Mutation) -> tuple[str, str]:
        return mutation.text[mutation.start : mutation.end], mutation.replacement

    counts = Counter(mutation.kind for mutation in mutations)
    weights = [weight(each.kind) / counts[each.kind] for each in mutations]
    drawn = random.choices(mutations, weights, k=2 * _MOST_MADE)
    for one in islice(drawn, _MOST_MADE):
        same = (other for other in mutations if mistake(other) == mistake(one))
        for other in (*same, *random.sample(drawn, 4)):
            if joined := one.joined(other):
                yield joined
                break
