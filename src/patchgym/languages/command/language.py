"""A project that is known only by its two commands, behind the `Language` protocol."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from patchgym.environments.cache import cached, key_of
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import clean_tree, source_name
from patchgym.environments.tools import run_tool
from patchgym.languages.command import junit
from patchgym.languages.mutation import Mutation
from patchgym.languages.protocol import Function
from patchgym.records import Environment, SandboxSpec, TestPlan

log = logging.getLogger(__name__)

_CODE = re.compile(
    r"\.(c|h|cc|cpp|cxx|hh|hpp|m|mm|rs|zig|go|java|kt|scala|groovy|clj|cs|fs|swift|dart|rb|php"
    r"|pl|pm|lua|[rR]|jl|exs?|erl|hs|ml|nim|d|f90|sh|bash|py|[cm]?[jt]sx?)$"
)
_TEST = re.compile(
    r"""(^|/)(
        ([tT]ests?|t|specs?|testing|testdata|fixtures|__\w+__|[^/]*[._-][tT]ests?)/.*
        | ([^/]*[._-]|run)?(tests?|spec)([._-][^/]*)?\.\w+ | [^/]*(Tests?|Spec)\.\w+
        | (GNUm|M|m)akefile | CMakeLists\.txt | meson\.build | Cargo\.(toml|lock) | build\.\w+
        | pom\.xml | [^/]*\.(gradle(\.kts)?|csproj|cabal|gemspec) | Gemfile(\.lock)? | Rakefile
        | composer\.(json|lock) | phpunit\.xml(\.dist)? | mix\.(exs|lock) | Package\.swift
        | package(-lock)?\.json
    )$""",
    re.VERBOSE,
)


class Command:
    runners = ("junit",)
    manifests = ()
    programs = ()
    image = "buildpack-deps:bookworm"
    run = staticmethod(junit.run)

    def recognise(self, root: Path) -> TestPlan | None:
        return None  # the user chooses it

    def build(self, environment: Environment) -> Prepared:
        assert environment.source is not None
        name = source_name(environment.source)
        tree = clean_tree(environment.source, environment.tree_digest)

        def set_up(draft: Path) -> None:
            shutil.copytree(tree.path, draft / "tree", symlinks=True)
            (draft / "prefix").mkdir()
            (draft / "prefix-path").write_text(str(draft / "prefix"))
            if environment.setup:
                log.info("building the environment of %s", name)
                run_tool(
                    ["bash", "-e", "-o", "pipefail", "-c", environment.setup],
                    failure=f"the set-up command fails in {name}",
                    cwd=draft / "tree",
                    env={"PREFIX": str(draft / "prefix")},
                )

        key = key_of(tree.digest, environment.setup)
        folder = cached("commands", key, set_up)
        # Programs remember where they were installed, so a sandbox has them there.
        prefix = (folder / "prefix-path").read_text()
        spec = SandboxSpec(
            environment.workdir,
            tree=folder / "tree",
            mounts={prefix: folder / "prefix"},
            env={"PREFIX": prefix, "PATH": f"{prefix}/bin"},
        )
        return Prepared(spec, spec, key_of(key, environment.workdir))

    def is_test(self, path: str) -> bool:
        return bool(_TEST.search(path))

    def is_code(self, path: str) -> bool:
        return bool(_CODE.search(path))

    def parses(self, path: str, data: bytes) -> bool:
        return True

    def functions(self, path: str, data: bytes) -> Sequence[Function]:
        return ()

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        return ()
