"""The page, in headless Chromium."""

import json
import re

import pytest
from support.browser import chromium, find_chromium, serving, visit
from support.made_up_runs import PATCH, add_step, evaluation, outcome, start, training_run
from support.training import prompt_recipe

from patchgym import load_recipe, train_recipe
from patchgym.records import Call, Grade, Try
from patchgym.viewer.feed import Feed
from patchgym.viewer.page import export_page

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)
pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_chromium(), reason="needs chromium")]

MARKUP = "</script><img src=x onerror=alert(1)><!-- {style} &amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    yield page
    notice = page.locator("#notice").inner_text()
    page.close()
    lost = re.compile("net::ERR|410|Failed to fetch")  # a reload cuts requests off
    assert not [error for error in errors if not lost.search(str(error))]
    assert not notice or "viewer has stopped" in notice


def open_export(page, *runs):
    path = runs[0].parent / "export.html"
    export_page([Feed(run) for run in runs], path)
    visit(page, path.as_uri())


def test_an_export_shows_curves_groups_and_episodes_without_a_request(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_export(page, training_run(tmp_path / "run", steps=20))
    titles = page.locator("figcaption > :first-child").all_inner_texts()
    assert titles == [
        "Compare", "Held-out score", "Reward", "Mixed groups", "Entropy",
        "Log-prob gap", "Faults", "Seconds",
    ]  # fmt: skip
    cards = page.locator(".card .pill")
    expect(cards).to_have_text(["resolved", "tests failed", "tests failed", "setup fault"])
    expect(page.locator("#group .box")).to_have_text("Repair shop.task_20_0.")
    page.locator(".card").nth(1).click()
    expect(page.locator("dialog .message pre")).to_have_text(
        ["Repair shop.task_20_0.", "return a + b"]
    )
    expect(page.locator("dialog .removed")).to_have_text(["-    return a - b"])
    expect(page.locator("dialog .tests b")).to_have_text(["failed", "passed"])
    colours = page.locator("dialog .added, dialog .removed, dialog .kept").evaluate_all(
        "lines => lines.map(line => getComputedStyle(line).color)"
    )
    assert len(set(colours)) == 3
    assert [url for url in requests if not url.startswith("data:")] == [page.url.split("#")[0]]


def test_filters_narrow_the_groups_and_a_curve_picks_a_step(page, tmp_path):
    open_export(page, training_run(tmp_path / "run"))
    rows = page.locator(".row .task")
    page.select_option("#filter-result", "with a fault")
    expect(rows).to_have_text([f"shop.task_{step}_0" for step in (3, 2, 1)])
    page.get_by_role("img", name="Reward").click()
    expect(rows).to_have_text(["shop.task_2_0"])
    page.select_option("#filter-repo", "repo1")
    expect(page.locator("#group")).to_have_text("Nothing matches.")
    page.select_option("#filter-result", "")
    page.select_option("#filter-stage", "")
    page.fill("#filter-text", "TASK_3")
    expect(page.locator(".group-head h2")).to_have_text(["shop.task_3_1"])


def test_text_from_models_and_tasks_stays_text(page, tmp_path):
    played = outcome("e.0", MARKUP, 0.0, said=MARKUP)
    asked = {"function": {"name": MARKUP, "arguments": MARKUP}}
    turn = ({"role": MARKUP, "content": [{"text": MARKUP}], "tool_calls": [asked]},)
    calls = (*played.episode.calls, Call(prompt_ids=(), sampled_ids=(), turn=turn, continues=0))
    played = played.model_copy(
        update={"episode": played.episode.model_copy(update={"calls": calls})}
    )
    with start(tmp_path / "run", recipe={MARKUP: MARKUP}) as run:
        run.episode(played, phase="train", step=1, repo=MARKUP)
    open_export(page, run.path)
    page.click(".card")
    assert page.locator("dialog").inner_text().count(MARKUP) == 8
    page.keyboard.press("Escape")
    page.click("#show-recipe")
    assert page.locator("dialog").inner_text().count(MARKUP) == 2
    assert page.locator("img").count() == 0


def test_a_live_run_grows_and_a_resume_takes_steps_back(page, tmp_path):
    with start(tmp_path) as run, serving(tmp_path) as server:
        visit(page, server.url)
        expect(page.locator("#group")).to_have_text("No episodes.")
        add_step(run, 1, [[1, 0]])
        commit = run.commit()
        expect(page.locator(".card")).to_have_count(2)
        add_step(run, 2, [[1, 0, 0]])
        expect(page.locator("#count")).to_have_text("2 groups, 5 episodes")
        expect(page.locator(".group-head h2")).to_have_text("shop.task_1_0")
        run.rewind(commit)
        run.event("stopped", reason="interrupted")
        expect(page.locator("header .pill")).to_have_text("stopped")
        expect(page.locator("#count")).to_have_text("1 group, 2 episodes")


def test_two_runs_share_their_charts(page, tmp_path):
    open_export(page, training_run(tmp_path / "a"), training_run(tmp_path / "b", steps=5))
    expect(page.get_by_role("img", name="Reward").locator("polyline")).to_have_count(2)
    page.select_option("#filter-run", label="a")
    expect(page.locator(".row")).to_have_count(6)


def test_two_evaluations_are_compared_task_by_task(page, tmp_path):
    base = evaluation(tmp_path / "base", [[0, 0], [1, None]], recipe={"a": 1, "seed": 1})
    new = evaluation(tmp_path / "new", [[1, 1], [1, 1]], recipe={"a": 1, "seed": 2})
    open_export(page, base, new)
    expect(page.locator(".score b")).to_have_text(["1 of 3", "4 of 4"])
    page.get_by_role("button", name="1 gained").click()
    expect(page.locator(".row .task")).to_have_text(["task0"])
    expect(page.locator(".card .pill")).to_have_text(["tests failed"] * 2 + ["resolved"] * 2)
    page.click("#show-recipe")
    expect(page.locator(".differs th")).to_have_text(["seed"])


def test_ten_thousand_episodes_are_listed_but_not_loaded(page, tmp_path):
    run = training_run(tmp_path / "run", steps=125, groups=[[1, 0] * 4] * 10)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with serving(run) as server:
        visit(page, server.url)
        expect(page.locator("#count")).to_have_text("1,250 groups, 10,000 episodes")
        assert sum("/runs/0/" in url for url in set(requests)) == 8
        page.click(".more")
        expect(page.locator(".row")).to_have_count(600)


def changed(played, **changes):
    """The outcome with other fields of its episode, or of itself."""
    own = {key: changes.pop(key) for key in ("calls", "tries") if key in changes}
    return played.model_copy(update={"episode": played.episode.model_copy(update=own), **changes})


def staged_run(path):
    """Three stages of four held-out tasks, and a step with one slow episode."""
    stages = {"start": [0, 0, 0, 0], "warm_start": [1, 1, 1, 0], "step 1": [1, 0, 0, 1]}
    with start(path) as run:
        for stage, rewards in stages.items():
            for at, reward in enumerate(rewards):
                about = {"repo": f"repo{at % 2}", "bug_kind": f"kind_{at // 2}"}
                about["cluster"] = f"repo::src/module{at}.py::function{at}"
                played = outcome(f"{at}.0", f"task{at}", reward, said=f"return reply{at}")
                run.episode(played, phase="eval", step=0, stage=stage, **about)
        add_step(run, 1, [[1, 0], [0, 0]])
        slow = changed(outcome("slow.0", "slow", 0), seconds={"grade": 120})
        run.episode(slow, phase="train", step=1)
        run.event("warning", step=1, name="flat", message="Half of the groups are flat.")
    return path


@pytest.fixture(params=["exported", "served"])
def staged(request, page, tmp_path):
    run = staged_run(tmp_path / "run")
    with serving(run) as server:
        open_export(page, run) if request.param == "exported" else visit(page, server.url)
        yield page


def test_the_top_says_what_happened_and_any_two_stages_compare(page, tmp_path):
    open_export(page, staged_run(tmp_path / "run"))
    expect(page.locator(".score b")).to_have_text(["0 of 4", "3 of 4", "2 of 4"])
    expect(page.locator(".score").nth(1)).to_contain_text(re.compile(r"75%, 95% interval \d+ to"))
    expect(page.locator(".advice")).to_contain_text("--agent search")
    expect(page.locator("#warnings")).to_have_text("Step 1: Half of the groups are flat.")
    kinds = page.locator("figure", has_text="By kind of bug").locator("b")
    expect(kinds).to_have_text(["2 of 2", "1 of 2", "1 of 2", "1 of 2"])
    page.get_by_role("button", name="2 lost").click()
    expect(page.locator(".row .task")).to_have_text(["task2", "task1"])
    expect(page.locator(".group-head span")).to_have_text(
        ["held out, warm start", "held out, step 1"]
    )
    expect(page.locator(".card .pill")).to_have_text(["resolved", "tests failed"])
    page.select_option("#side-before", label="held out, start")
    expect(page.locator(".compare button")).to_have_text(["2 gained", "0 lost"])


def test_a_view_survives_a_reload_and_back_undoes_each_choice(staged):
    page, rows = staged, staged.locator(".row .task")
    page.select_option("#filter-repo", "repo1")
    page.locator(".row", has_text="task1").last.click()
    expect(page.locator(".group-head span")).to_have_text(["held out, start"])
    page.click(".card")
    page.reload()
    expect(page.locator("dialog h2")).to_have_text("run · held out, start · task1 · sample 0")
    expect(page.locator("#filter-repo")).to_have_value("repo1")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".group-head span")).to_have_text(["held out, start"])
    page.go_back()
    page.go_back()
    expect(rows).to_have_count(15)


def test_episodes_are_sorted_bounded_and_searched(staged):
    page, rows = staged, staged.locator(".row .task")
    for text in ("module2.py", "FUNCTION2", "reply2"):
        page.fill("#filter-text", text)
        expect(rows).to_have_text(["task2"] * 3)
        page.fill("#filter-text", "test_total[0]")
        expect(rows).to_have_count(10)
    page.fill("#filter-text", "")
    page.select_option("#filter-sort", "slowest")
    expect(page.locator(".row").first).to_contain_text("120 s")
    page.fill("#filter-least", "1")
    expect(rows).to_have_text(["slow"])
    page.select_option("#filter-cause", "tests_failed")
    page.click(".row")
    expect(page.locator(".why b")).to_have_text("Reward 0: a required test does not pass")


def test_an_episode_leads_with_its_reason_folds_its_patch_and_opens_at_its_top(page, tmp_path):
    played = outcome("e.0", "task", 0, said="x\n+" * 199)
    [call] = played.episode.calls
    again = call.model_copy(update={"continues": 0, "finish": "length"})
    tries = Try(call=0, passed=False, report="test_total still fails"), Try(call=1, report="No.")
    patch = played.submission.patch + PATCH.replace("shop.py", "till.py").encode()
    large = played.submission.model_copy(update={"patch": patch})
    empty = played.submission.model_copy(update={"patch": b""})
    with start(tmp_path / "run") as run:
        for name, work in (("e.0", large), ("e.1", empty)):
            base = outcome(name, "task", 0, sample=int(name[-1]))
            run.episode(
                changed(base, calls=(call, again), tries=tries, submission=work),
                phase="train",
                step=1,
            )
    open_export(page, run.path)
    page.locator(".card").first.click()
    expect(page.locator(".try .pill")).to_have_text(["tests fail", "not tested"])
    expect(page.locator("summary")).to_contain_text(["shop.py +200", "till.py +1"])
    expect(page.locator("dialog .added")).to_have_count(0)
    page.locator("summary").first.click()
    expect(page.locator("dialog .added")).to_have_count(200)
    assert page.locator("dialog").evaluate("sheet => (sheet.scrollTop = 200, sheet.scrollTop)")
    page.keyboard.press("Escape")
    page.locator(".card").last.click()
    expect(page.locator(".why li")).to_have_text(["a reply was cut off", "nothing changed"])
    assert page.locator("dialog").evaluate("sheet => sheet.scrollTop") == 0


def test_another_group_opens_at_its_top(page, tmp_path):
    open_export(page, training_run(tmp_path / "run", groups=[[1, 0] * 30] * 2))
    assert page.locator("#group").evaluate("pane => (pane.scrollTop = 200, pane.scrollTop)")
    page.locator(".row").last.click()
    expect(page.locator(".group-head h2")).to_have_text("shop.task_1_0")
    assert page.locator("#group").evaluate("pane => pane.scrollTop") == 0


def test_reward_functions_show_their_mean_and_no_failure(page, tmp_path):
    with start(tmp_path / "run") as run:
        for stage, rewards in (("start", [-0.3, 0.5]), ("step 1", [0.9, 0.9])):
            for at, reward in enumerate(rewards):
                scored = changed(
                    outcome(f"0.{at}", "t", 0), grade=Grade(reward=reward, reason="scored")
                )
                run.episode(scored, phase="eval", stage=stage)
    open_export(page, run.path)
    expect(page.locator(".score b")).to_have_text(["reward 0.1", "reward 0.9"])
    expect(page.locator(".compare button")).to_have_text(["1 gained", "0 lost"])
    expect(page.locator(".pill.scored")).to_have_count(4)


def test_an_open_tab_starts_afresh_when_its_port_serves_another_run(page, tmp_path):
    first, second = (training_run(tmp_path / name, groups=[[n, n]]) for n, name in enumerate("ab"))
    with serving(first) as server:
        visit(page, server.url)
    with serving(second, port=server.server_port):
        expect(page.locator("h1")).to_have_text("b")
        expect(page.locator(".card .pill")).to_have_text(["resolved"] * 2)


def test_the_keyboard_reaches_everything(page, tmp_path):
    open_export(page, training_run(tmp_path / "run"))
    for key in ("Tab", "Enter", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog h2")).to_contain_text("sample 1")
    page.keyboard.press("ArrowRight")
    expect(page.locator("dialog h2")).to_contain_text("sample 2")
    page.keyboard.press("Escape")
    page.locator(".row.chosen").press("ArrowDown")
    expect(page.locator(".group-head h2")).to_have_text("shop.task_2_1")
    for key in ("ArrowLeft", "Enter"):
        page.get_by_role("img", name="Reward").evaluate("chart => chart.focus()")
        page.keyboard.press(key)
    expect(page.locator("#filter-stage")).to_have_value("step 2")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_legends_have_contrast_and_a_phone_needs_no_sideways_scrolling(page, tmp_path, scheme):
    def luminance(colour):
        parts = (int(part) / 255 for part in re.findall(r"\d+", colour))
        linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
        return sum(c * weight for c, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))

    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390, "height": 800})
    ids = [f"someone__project.0123abcd.func_pm_remove_conditional__{end}" for end in ("a1", "b2")]
    with start(tmp_path / "run", recipe={"warm_start": {"optimizer": {"learning_rate": 1}}}) as run:
        add_step(run, 1, [[1, 0]])
        for name in ids:
            run.episode(outcome(name, name, 1), phase="train", step=1)
    open_export(page, run.path, training_run(tmp_path / "other"))
    style = "all => all.map(each => getComputedStyle(each).{})"
    colours = page.locator(".key, .pill, .quiet").evaluate_all(style.format("color"))
    for ground in set(page.locator("body, .panel").evaluate_all(style.format("backgroundColor"))):
        for low, high in (sorted(map(luminance, (ground, colour))) for colour in set(colours)):
            assert (high + 0.05) / (low + 0.05) >= 4.5
    fits = "all => all.every(each => each.scrollWidth <= each.clientWidth)"
    assert page.locator("html, .task").evaluate_all(fits)
    page.click("#show-recipe")
    assert page.locator("th", has_text="learning_rate").bounding_box()["height"] < 30


@pytest.mark.parametrize(
    ("algorithm", "chart", "score"),
    [("sft", "Loss", "loss"), ("dpo", "Accuracy", "accuracy"), ("ppo", "Value loss", "reward")],
)
def test_real_runs_of_other_algorithms_also_after_a_resume(
    page, tmp_path, model, algorithm, chart, score
):
    sides = {"sft": {"completion": "yes"}, "dpo": {"chosen": "yes", "rejected": "no"}}
    changes = {"algorithm": algorithm, "data.eval_fraction": 0.4}
    path = prompt_recipe(tmp_path, model, changes | ({"rewards": []} if algorithm in sides else {}))
    rows = ({"prompt": f"Say {at}.", **sides.get(algorithm, {})} for at in range(12))
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for steps in (1, 2):
        train_recipe(load_recipe(path, {"train.steps": steps}), tmp_path / "run", resume=True)
    open_export(page, tmp_path / "run")
    expect(page.locator(".fact")).to_contain_text([algorithm.upper(), "2 steps", "1 resume"])
    expect(page.get_by_role("img", name=chart, exact=True)).to_be_visible()
    expect(page.locator(".score").last).to_contain_text(re.compile(f"after step 2.*{score}"))


def test_gains_count_from_the_baseline_and_their_list_comes_into_view(page, tmp_path):
    model = evaluation(tmp_path / "model", [[1], [1], [1]])
    page.set_viewport_size({"width": 390, "height": 400})
    open_export(page, model, evaluation(tmp_path / "search", [[0], [0], [1]], agent="search"))
    expect(page.locator(".compare button")).to_have_text(["2 gained", "0 lost"])
    expect(page.locator(".compare .c1")).to_have_text("From")
    expect(page.locator("h1.c1")).to_have_text("search")
    page.click("#list-gained")
    expect(page.locator(".row").first).to_be_in_viewport()


def test_a_live_run_leaves_the_menus_of_the_comparison_in_place(page, tmp_path):
    with start(tmp_path) as run, serving(tmp_path) as server:
        for step in (1, 2):
            add_step(run, step, [[1, 0]])
        visit(page, server.url)
        page.select_option("#side-before", label="step 1")
        expect(page.locator("#tally")).to_have_text("No task was graded in both.")
        option = page.query_selector("#side-before option")
        run.event("warning", message="News.")
        expect(page.locator("#warnings")).to_have_text("News.")
        assert option.evaluate("option => option.isConnected")


def test_a_score_names_its_attempts_and_faults_and_a_run_without_one_says_so(page, tmp_path):
    open_export(page, evaluation(tmp_path / "eval", [[1, None]], recipe={"attempts": 4}))
    expect(page.locator(".score").first).to_contain_text(
        re.compile("within 4 attempts1 of 1.*1 fault left out")
    )
    with start(tmp_path / "new" / "run") as run:
        run.episode(outcome("e.0", "task", 1), phase="train", step=1)
    open_export(page, run.path)
    expect(page.locator(".advice span")).to_have_text("No held-out score yet")


def test_a_breakdown_shows_its_rows_with_the_largest_first_and_names_are_whole(page, tmp_path):
    with start(tmp_path / "a-long-name") as run:
        for at in range(10):
            about = {"phase": "eval", "stage": "start", "repo": f"owner__project{min(at, 8)}"}
            run.episode(outcome(f"{at}.0", f"task{at}", 1), **about)
        add_step(run, 1, [[1, 0]])
    open_export(page, run.path, run.path)
    expect(page.locator(".meters > span").first).to_have_text("owner__project8")
    fits = "all => all.every(each => each.scrollWidth <= each.clientWidth)"
    assert page.locator("figcaption > span").evaluate_all(fits)
    open_export(page, run.path)
    assert page.locator(".meters").evaluate("rows => rows.scrollHeight <= rows.clientHeight")


def test_an_episode_of_failed_tries_says_so_and_gives_each_report_once(page, tmp_path):
    played = outcome("e.0", "task", 0)
    [call] = played.episode.calls
    turn = ({"role": "user", "content": "It still fails. Go on."}, call.turn[-1])
    calls = call, call.model_copy(update={"continues": 0, "turn": turn})
    tries = Try(call=0, passed=False, report="It still fails."), Try(call=1, report="No such line.")
    grade = Grade(reward=0, reason="not_found")
    with start(tmp_path / "run") as run:
        run.episode(changed(played, calls=calls, tries=tries, grade=grade), phase="train", step=1)
    open_export(page, run.path)
    page.click(".card")
    expect(page.locator(".why b")).to_contain_text("no patch that the agent tried passes")
    expect(page.locator(".why p")).to_have_text("2 tries: 1 failed the tests, 1 not tested")
    expect(page.locator(".try pre")).to_have_text(["No such line."])


def test_the_keyboard_goes_on_in_a_sorted_list_after_an_episode_is_closed(staged):
    page = staged
    page.select_option("#filter-sort", "slowest")
    page.locator(".row", has_text="120 s").press("Enter")
    expect(page.locator("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".row.chosen")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".row").nth(1)).to_be_focused()
    page.fill("#filter-text", "test_total[1]")
    expect(page.locator(".empty")).to_contain_text("passing tests are not searched")


def test_a_long_id_wraps_between_its_parts(page, tmp_path):
    with start(tmp_path / "run") as run:
        task = "jaraco__inflect.c079a96a.func_basic__m7t7bx90m7t7bx90"
        run.episode(outcome("e.0", task, 1), phase="train", step=1)
    open_export(page, run.path)
    last_part = """task => {
        const range = new Range();
        range.selectNode([...task.childNodes].findLast(node => node.data));
        return [range.toString(), range.getClientRects().length];
    }"""
    assert page.locator(".task").evaluate(last_part) == ["m7t7bx90m7t7bx90", 1]
