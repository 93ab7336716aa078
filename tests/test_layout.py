"""`lint-imports` holds the order of the folders. This holds that of the files."""

from graphlib import TopologicalSorter

import grimp


def test_no_two_files_import_each_other():
    """Not even through others, inside a function or for annotations only."""
    graph = grimp.build_graph("patchgym", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # The package's own names load lazily, so its version and submodules can be had from anywhere.
    imports["patchgym"] = set()
    assert len(list(TopologicalSorter(imports).static_order())) > 200  # or raises, with the circle
