"""`patchgym fix`, as a process, on real projects in real sandboxes."""

import json
import subprocess
import sys

import pytest
from support.endpoints import serving
from support.other_languages import GO, javascript, needs_go, needs_node
from support.sample_repo import FILES, MODULE, PRICES, TESTS, write_files

BUGGY = PRICES.replace("price == 0", "price != 0")
TEST_FILE = "tests/test_prices.py"


def fix(folder, *flags):
    """Without a model, unless the flags choose otherwise."""
    baseline = () if {"--agent", "--model", "--recipe"} & {*flags} else ("--agent", "search")
    command = [sys.executable, "-m", "patchgym", "fix", folder, *baseline, *flags]
    return subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")


def shop(folder, prices=BUGGY, tests=TESTS):
    return write_files(folder, FILES | {MODULE: prices, TEST_FILE: tests})


def test_it_prints_a_patch_that_git_applies_and_changes_nothing_itself(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    project = shop(tmp_path / "a shop")
    done = fix(project)
    assert done.returncode == 0, done.stderr
    assert "test_is_free" in done.stderr and "do not prove" in done.stderr
    assert (project / MODULE).read_text() == BUGGY
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=project, check=True)
    assert (project / MODULE).read_text() == PRICES


def test_with_no_flag_the_bundled_model_repairs_it(tmp_path):
    command = [sys.executable, "-m", "patchgym", "fix", shop(tmp_path), "--apply", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["attempts"] <= 4
    assert "a generic edit" not in done.stderr and (tmp_path / MODULE).read_text() != BUGGY


@pytest.mark.full
def test_an_endpoints_patch_is_not_applied_to_files_that_have_changed(tmp_path):
    def reply(prompt):
        (tmp_path / TEST_FILE).write_text(TESTS + "# meanwhile\n")
        return "-    return price != 0\n+    return price == 0"

    with serving(reply) as server:
        done = fix(shop(tmp_path), "--model", server.url, "--apply", "--json")
    result = json.loads(done.stdout)
    assert (result["fixed"], result["attempts"], result["applied"]) == (True, 1, False)
    assert done.returncode == 2 and "test_prices.py has changed" in done.stderr
    assert (tmp_path / MODULE).read_text() == BUGGY


@pytest.mark.full
def test_with_nothing_found_it_lists_the_suspect_lines(tmp_path):
    prices = PRICES.replace("price - price * percent // 100", "None")
    done = fix(shop(tmp_path, prices), "--attempts", "2")
    assert (done.returncode, done.stdout) == (1, "")
    assert "No fix was found in 2 attempts" in done.stderr
    assert f"suspect lines:\n  {MODULE}:12  return None" in done.stderr


def test_it_says_when_no_test_fails_or_the_suite_cannot_start(tmp_path):
    done = fix(shop(tmp_path, PRICES))
    assert (done.returncode, done.stdout) == (0, "") and "No test fails" in done.stderr
    done = fix(shop(tmp_path, "import nowhere\n"))
    assert done.returncode == 2 and "cannot start" in done.stderr and "nowhere" in done.stderr


def test_a_syntax_error_is_named_by_its_own_file_and_line(tmp_path):
    done = fix(shop(tmp_path, "\ndef total(prices)\n"))
    assert done.returncode == 2 and f"({MODULE}, line 2)" in done.stderr


@pytest.mark.full
def test_two_bugs_are_fixed_together_or_chosen_by_their_tests(tmp_path):
    two = BUGGY.replace("amount += price", "amount -= price")
    assert "No chosen test fails" in fix(shop(tmp_path, two), "--test", "test_discount").stderr
    assert fix(shop(tmp_path, two), "--apply").returncode == 0
    assert (tmp_path / MODULE).read_text() == PRICES
    assert fix(shop(tmp_path, two), "--apply", "--test", "test_is_free").returncode == 0
    assert (tmp_path / MODULE).read_text() == PRICES.replace("amount += ", "amount -= ")
    assert "matches no test" in fix(tmp_path, "--test", "test_fre").stderr


@pytest.mark.full
@pytest.mark.parametrize(
    "files",
    [
        pytest.param(GO, marks=needs_go, id="go"),
        *(
            pytest.param(javascript(runner), marks=needs_node, id=runner)
            for runner in ("node", "mocha", "jest", "vitest")
        ),
    ],
)
def test_it_fixes_each_language(tmp_path, files):
    write_files(tmp_path, {path: text.replace("+=", "-=") for path, text in files.items()})
    done = fix(tmp_path, "--apply", "--attempts", "8")
    assert done.returncode == 0, done.stderr
    assert {path: (tmp_path / path).read_text() for path in files} == files


@pytest.mark.full
def test_an_endless_loop_is_a_failure_that_can_be_fixed(tmp_path):
    loop = "\n\ndef halvings(n):\n    steps = 0\n    while n >= 0:\n        n //= 2\n"
    loop += "        steps += 1\n    return steps\n"
    test = "\n\ndef test_halvings():\n    from shop.prices import halvings\n\n"
    test += "    assert (halvings(8), halvings(0)) == (4, 0)\n"
    done = fix(shop(tmp_path, PRICES + loop, TESTS + test), "--test-seconds", "0.5")
    assert done.returncode == 0 and "endless" in done.stderr, done.stderr
    assert "-    while n >= 0:" in done.stdout


@pytest.mark.full
def test_flaky_tests_are_named_and_get_no_patch(tmp_path):
    flaky = "\n\nimport os, pytest\n@pytest.mark.parametrize('n', range(30))\n"
    flaky += "def test_luck(n):\n    assert os.urandom(1)[0] % 2\n"
    done = fix(shop(tmp_path, PRICES, TESTS + flaky), "--attempts", "2")
    assert (done.returncode, done.stdout) == (1, "") and "flaky" in done.stderr


@pytest.mark.full
def test_a_patch_that_edits_the_tests_never_counts(tmp_path):
    (agent := tmp_path / "cheat.py").write_text(
        "async def agent(task, sandbox, model):\n"
        f"    await sandbox.run('sed -i /assert/s/assert.*/pass/ {TEST_FILE}')\n"
        f"    await sandbox.run('echo \"# x\" >> {MODULE}')\n"
        "agent.needs_model = False\n"
    )
    result = json.loads(fix(shop(tmp_path / "shop"), "--agent", f"{agent}:agent", "--json").stdout)
    assert (result["verdict"], result["attempts"], result["patch"]) == ("not_found", 1, "")
