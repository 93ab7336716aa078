// The top of the page: who the runs are, what they scored, and what they warned of.

const colourOf = (run) => `c${run.index}`;
const isBaseline = (run) => run.started.agent === "search";

function statusOf(run) {
  const last = run.events.at(-1)?.kind;
  return last === "finished" || last === "stopped" ? last : "unfinished";
}

function runLine(run) {
  const { model, algorithm, agent, hint, episodes } = run.started;
  const [steps, resumes] = ["step", "resumed"].map((kind) => run.eventsOf(kind).length);
  const facts = [
    isBaseline(run) ? "no model" : model,
    algorithm?.toUpperCase(),
    agent && run.episodes.some((episode) => episode.repo) && `${agent} agent`,
    hint && `hint: ${hint}`,
    steps > 0 && counted(steps, "step"),
    resumes > 0 && counted(resumes, "resume"),
    episodes > run.episodes.length
      ? `${run.episodes.length} of ${counted(episodes, "episode")}`
      : run.episodes.length > 0 && counted(run.episodes.length, "episode"),
  ];
  const status = statusOf(run);
  return h(
    "div.run",
    h(`h1.key.${colourOf(run)}`, run.name),
    withProps(h(`span.pill.${status}`, status), { title: run.events.at(-1)?.reason ?? "" }),
    present(facts).map((fact) => h("span.fact", fact)),
  );
}

function stageName(run, stage) {
  if (isBaseline(run) || stage === "search") return "baseline, no model";
  return stage === "start" ? "before training" : stage ? `after ${words(stage)}` : "evaluation";
}

/** Of many stages: those that come before the first step, the best and the last. */
function notable(scores, merit) {
  const best = scores.reduce((a, b) => (merit(b) > merit(a) ? b : a), scores[0]);
  return scores.filter((one) => !one.stage?.startsWith("step ") || one === best || one === scores.at(-1));
}

function scoreTiles(run, isAlone) {
  const attempts = (run.kind === "eval" ? run.recipe : run.recipe.eval)?.attempts;
  const budget = attempts > 0 && `, within ${counted(attempts, "attempt")}`;
  const tile = (stage, value, detail) =>
    h(
      "div.score.panel",
      h(isAlone ? "span.quiet" : `span.key.${colourOf(run)}`, stageName(run, stage), budget),
      h("b", value),
      h("span.quiet", detail),
    );
  if (!run.scores.length) {
    const losses = run.eventsOf("evaluated").filter((event) => event.loss != null);
    return notable(losses, (event) => -event.loss).map(({ stage, loss, accuracy }) =>
      tile(stage, `loss ${figure(loss)}`, accuracy == null ? "held out" : `accuracy ${percent(accuracy)}`),
    );
  }
  const byReward = isRewarded(run.episodes);
  return notable(run.scores, (score) => (byReward ? score.reward : score.value)).map((score) => {
    const { stage, resolved, graded, value, low, high, reward, faults } = score;
    const leftOut = faults ? `, ${counted(faults, "fault")} left out` : "";
    if (byReward && !run.scores.some((one) => one.resolved)) {
      return tile(stage, `reward ${figure(reward)}`, `mean of ${counted(graded, "episode")}${leftOut}`);
    }
    const interval = `${percent(value)}, 95% interval ${Math.round(100 * low)} to ${percent(high)}`;
    const shaped = Math.abs(reward - value) > 1e-9 ? `, mean reward ${figure(reward)}` : "";
    return tile(stage, `${resolved} of ${graded}`, interval + shaped + leftOut);
  });
}

const advice = (title, ...text) => h("div.score.advice", h("span", title), h("p", text));

function missingScores(runs) {
  if (runs.some((run) => run.scores.length || run.eventsOf("evaluated").length)) return null;
  const ended = runs.every((run) => statusOf(run) === "finished");
  const note = runs.some((run) => run.kind === "train") && "The curves are of training tasks.";
  return advice(ended ? "No held-out score" : "No held-out score yet", note);
}

function missingBaseline(runs) {
  const repairs = runs.some((run) => run.scores.length && run.episodes.some((e) => e.repo));
  const has = (run) => isBaseline(run) || run.scores.some((score) => score.stage === "search");
  const how = ["Run ", h("code", "patchgym eval"), " with ", h("code", "--agent search"), ", and view both folders."];
  return repairs && !runs.some(has) && advice("No baseline to compare with", how);
}

function showSummary(runs) {
  document.title = `${runs.map((run) => run.name).join(" vs ")} · patchgym`;
  fill(byId("runs"), runs.map(runLine));
  fill(byId("scores"), runs.map((run) => scoreTiles(run, runs.length === 1)), missingScores(runs), missingBaseline(runs));
  const warnings = (run) =>
    [
      ...run.damaged,
      ...run.eventsOf("warning").map(({ step, message }) => `${step ? `Step ${step}: ` : ""}${message}`),
      statusOf(run) === "stopped" && `Stopped: ${run.events.at(-1).reason}`,
    ].map((text) => text && h("li", runs.length > 1 && `${run.name}: `, text));
  fill(byId("warnings"), runs.map(warnings));
}

function flatten(table, prefix = "") {
  return Object.entries(table).flatMap(([key, value]) =>
    value?.constructor === Object
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, JSON.stringify(value)]],
  );
}

/** Of two runs, the settings that differ come first. */
function showRecipe(runs) {
  const recipes = runs.map((run) => new Map(flatten(run.recipe)));
  const differs = (key) => distinct(recipes.map((recipe) => recipe.get(key))).length > 1;
  const keys = distinct(recipes.flatMap((recipe) => [...recipe.keys()]));
  const row = (key) =>
    h(differs(key) ? "tr.differs" : "tr", h("th", key), recipes.map((r) => h("td", r.get(key))));
  const head = h("tr", h("th"), runs.map((run) => h("td", h(`b.${colourOf(run)}`, run.name))));
  openSheet("Recipe", h("table", head, keys.sort((a, b) => differs(b) - differs(a)).map(row)));
}
