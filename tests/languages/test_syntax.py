"""The functions and bugs that tree-sitter finds in Go, JavaScript and TypeScript."""

import subprocess

import pytest
from support.other_languages import needs_go, needs_node
from support.sample_repo import write_files

from patchgym.languages.registry import language_named

GO = """\
package shop

import "strings"

type Range[T any] struct{ low, high int }

// Größe is no ASCII, so bytes and characters differ below.
func (r *Range[T]) Clamp(value, spare int) int {
	if value < r.low {
		return r.low
	}
	doubled := spare * 2
	value += doubled
	return between(value, spare)
}

func between(a, b int) int { return a - b }

func Cut(name string, n int, parts []string) string {
	for i := range parts {
		name += parts[i]
	}
	if strings.HasPrefix(name, "x") && n > 0 {
		return name[:n]
	} else {
		return name
	}
}
"""
JAVASCRIPT = """\
(function () { // größe
  class Cart {
    total(prices, rebate) {
      if (!prices) throw new TypeError("none");
      const inner = () => this.low + this.high;
      this.log(prices, rebate);
      for (let i = 0; i < prices.length; i++) rebate -= prices[i];
      return Math.max(rebate, inner());
    }
  }
  Cart.prototype.name = function (text) { return text?.trim() === "" ? 0 : 1; };
  const half = (n) => n / 2;
})();
"""
TYPESCRIPT = """\
export function cut(text: string, end: number): string;
export function cut(text: string, end: number, fill: string = ""): string {
  return text.slice(0, end) + fill;
}
"""
FILES = {"shop.go": GO, "cart.js": JAVASCRIPT, "cut.ts": TYPESCRIPT}


def language(path):
    return language_named("go" if path.endswith(".go") else "javascript")


def bugs(path, text=None):
    found = language(path).mutations(path, (text or FILES[path]).encode())
    return [(bug, data.decode()) for bug in found if (data := bug.apply())]


@pytest.mark.parametrize(
    ("path", "functions"),
    [
        ("shop.go", [("Range.Clamp", 8, 15), ("between", 17, 17), ("Cut", 19, 28)]),
        ("cart.js", [("Cart.total", 3, 9), ("Cart.name", 11, 11), ("half", 12, 12)]),
        ("cut.ts", [("cut", 2, 4)]),
    ],
)
def test_functions_are_found_unless_the_file_is_broken(path, functions):
    data, found = FILES[path].encode(), language(path)
    assert found.parses(path, data) and found.functions(path, data) == functions
    assert not found.parses(path, data + b"}") and not found.functions(path, data + b"}")
    assert not found.mutations(path, data + b"// \xe9")  # Latin-1


@pytest.mark.parametrize(
    ("path", "kind", "text"),
    [
        ("shop.go", "wrong_variable", "if spare < r.low"),
        ("shop.go", "wrong_argument", "between(spare, spare)"),
        ("shop.go", "wrong_attribute", "return r.high"),
        ("shop.go", "wrong_call", "strings.HasSuffix("),
        ("shop.go", "wrong_index", "parts[i + 1]"),
        ("shop.go", "wrong_bound", "name[:n - 1]"),
        ("shop.go", "swapped_arguments", "between(spare, value)"),
        ("shop.go", "missing_term", "doubled := spare\n"),
        ("shop.go", "missing_guard", "int {\n\tdoubled"),
        ("cart.js", "wrong_variable", "rebate -= rebate[i]"),
        ("cart.js", "wrong_attribute", "this.low + this.low"),
        ("cart.js", "wrong_exception", "new RangeError"),
        ("cart.js", "wrong_bound", "i < prices.length - 1;"),
        ("cart.js", "missing_guard", "text.trim()"),
        ("cart.js", "missing_argument", "this.log(prices);"),
        ("cart.js", "missing_call", "this.high;\n      for"),
        ("cart.js", "swapped_branches", "? 1 : 0"),
        ("cut.ts", "wrong_variable", "return fill.slice"),
    ],
)
def test_a_kind_of_bug_is_offered(path, kind, text):
    assert any(bug.kind == kind and text in buggy for bug, buggy in bugs(path))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("path", FILES)
def test_a_bug_says_where_it_is_in_the_buggy_file(path, ending):
    clean = FILES[path].replace("\n", ending)
    for bug, buggy in bugs(path, clean):
        place = bug.location
        assert (place.function, *place.function_lines) in language(path).functions(
            path, buggy.encode()
        )
        pairs = enumerate(zip(clean.split("\n"), buggy.split("\n"), strict=False), 1)
        first = next(number for number, (old, new) in pairs if old != new)
        assert place.lines[0] - 1 <= first <= place.lines[1] + 1
        assert buggy.count("\n") == buggy.count(ending)


def test_no_bug_leaves_a_go_variable_or_import_unused():
    for _, buggy in bugs("shop.go"):
        assert buggy.count("doubled") == 2 and "strings." in buggy


def test_a_typescript_variable_is_mistaken_only_for_one_of_its_type():
    assert not any("end.slice" in buggy or "0, fill" in buggy for _, buggy in bugs("cut.ts"))


@pytest.mark.full
@needs_go
def test_go_compiles_every_bug(tmp_path):
    files = {f"bug{at}/shop.go": buggy for at, (_, buggy) in enumerate(bugs("shop.go"))}
    write_files(tmp_path, files | {"go.mod": "module bugs\n\ngo 1.18\n"})
    subprocess.run(["go", "build", "./..."], cwd=tmp_path, check=True)


@needs_node
def test_node_parses_every_bug():
    together = "\n".join(buggy for _, buggy in bugs("cart.js"))
    subprocess.run(["node", "--check"], input=together.encode(), check=True)
