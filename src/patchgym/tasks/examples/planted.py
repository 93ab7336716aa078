"""Examples from any source tree: bugs that are planted and never run."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from patchgym.environments.sources import fetch_source, source_name
from patchgym.records import Environment, Task, derive_seed
from patchgym.tasks.bugs import Site, planted_in, sites_of
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.examples.trees import in_language, source_files
from patchgym.tasks.splits import split_of


def planted(source: str, settings: ExampleSettings, skipped: Counter[str]) -> Iterator[Task]:
    """File by file, in the seed's order, so that a tree of any size fits in memory."""
    source, tree = fetch_source(source)
    repo = source_name(source)
    blank = Task(
        id=f"{repo}.planted",
        kind="unvalidated",
        statement="Find the bug and fix it.",
        repo=repo,
        hint=settings.hint,
        environment=Environment(source=source, tree_digest=tree.digest),
    )
    files = source_files(tree.path, skipped)
    for path in sorted(files, key=lambda path: derive_seed(settings.seed, path)):
        clean = in_language(blank, files[path])
        sites = sites_of(files[path].mutations(path, (tree.path / path).read_bytes()), settings)
        skipped["file_without_a_place"] += not sites
        for site in sites:
            for example in islice(_of_site(site, clean, settings, skipped), settings.per_function):
                yield example.model_copy(update={"split": split_of(example, settings)})


def _of_site(
    site: Site, clean: Task, settings: ExampleSettings, skipped: Counter[str]
) -> Iterator[Task]:
    for mutation in site.untried:
        if example := planted_in(clean, mutation):
            if settings.keeps_undefined_names or not mutation.leaves_undefined_name():
                yield example
            else:
                skipped["undefined_name"] += 1
