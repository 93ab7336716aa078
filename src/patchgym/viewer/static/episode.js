// One episode: as a card beside its group, and in full.

function contentText(content) {
  if (!Array.isArray(content)) return asText(content ?? "");
  return content.map((part) => part?.text ?? asText(part)).join("\n");
}

function toolCall({ function: { name, arguments: given } = {} }) {
  let values = given;
  try {
    values = typeof given === "string" ? JSON.parse(given) : given;
  } catch {
    // A malformed call is shown as it was written.
  }
  const pairs = values?.constructor === Object ? Object.entries(values) : [["", values ?? ""]];
  const rows = pairs.map(([key, value]) => [h("span.quiet", key), h("pre", asText(value))]);
  return h("div.tool-call", h("b", name), h("div.arguments", rows));
}

function message({ role, content, reasoning_content: thought, tool_calls: calls }, note) {
  const text = contentText(content);
  return h(
    role === "assistant" ? "div.message.assistant" : "div.message",
    h("div.role", h("span", role), note && h("span", note)),
    thought && h("pre.thought", asText(thought)),
    text && (role === "system" && text.length > 400 ? folded(`${text.slice(0, 60)}…`, () => h("pre", text)) : h("pre", text)),
    (calls ?? []).map(toolCall),
  );
}

/** A report that the model is `told` next is left to that message. */
function tryOf({ source, patch, passed, report }, told) {
  const [colour, result] = passed === null ? ["quiet", "not tested"] : passed ? ["resolved", "tests pass"] : ["failed", "tests fail"];
  return h(
    "div.try",
    h("div.verdict", h(`span.pill.${colour}`, result), source && h("span.quiet", source)),
    source && patch && briefDiff(blobText(patch)),
    report && !told.includes(report) && h("pre", report),
  );
}

function conversation({ calls, tries }) {
  const toldAfter = (call) =>
    call !== null && calls[call + 1]?.continues === call ? calls[call + 1].turn.slice(0, -1) : [];
  const triesAfter = (call) => {
    const next = toldAfter(call).map(({ content }) => contentText(content)).join("\n");
    return tries.filter((tried) => tried.call === call).map((tried) => tryOf(tried, next));
  };
  const told = calls.map(({ turn, continues, tokens: [prompt, sampled], finish, policy_version }, n) => {
    const facts = [
      `${prompt} in, ${sampled} out`,
      policy_version !== null && `policy ${policy_version}`,
      finish === "length" && "cut off",
    ];
    const from = continues === null ? " starts afresh" : ` goes on from call ${continues + 1}`;
    return [
      calls.length > 1 && h("h4", `Call ${n + 1}`, n > 0 && continues !== n - 1 && from),
      turn.map((each, m) => message(each, m === turn.length - 1 && present(facts).join(" · "))),
      triesAfter(n),
    ];
  });
  return [...triesAfter(null), ...told.flat()];
}

const TEST_COLOURS = ["failed", "resolved", "quiet"];
const rankOf = (status) => ({ passed: 1, xpassed: 1, xfailed: 1, not_run: 2 })[status] ?? 0;

// The grader stops at the first failure, so the tests that it did not run say nothing.
const testCounts = ({ test_counts: { not_run, ...ran } }) =>
  Object.entries(ran).map(([status, count]) => `${count} ${words(status)}`).join(", ");

function testList({ tests, test_counts: counts }) {
  const unlisted = sum(Object.values(counts)) - tests.length;
  const row = ([name, status]) =>
    h("li", h(`b.${TEST_COLOURS[rankOf(status)]}`, words(status)), h("span", name));
  const failedFirst = tests.toSorted(([, a], [, b]) => rankOf(a) - rankOf(b));
  return h("ul.tests", failedFirst.map(row), unlisted > 0 && h("li.quiet", `and ${unlisted} more`));
}

function verdictOf(episode) {
  const { fault, reason, reward, advantage } = episode;
  return [
    h(`span.pill.${resultOf(episode)}`, fault ? `${fault} fault` : words(reason)),
    reward !== null && h("span", h("span.quiet", "reward "), figure(reward)),
    advantage !== null && h("span", h("span.quiet", "adv. "), advantage > 0 && "+", advantage.toFixed(2)),
  ];
}

const costOf = ({ calls, sampled_tokens: tokens, seconds }) =>
  present([calls !== 1 && counted(calls, "call"), counted(tokens, "token"), seconds > 0 && `${figure(seconds)} s`]).join(" · ");

const VERDICTS = {
  resolved: "it passes",
  partial: "it mends some of the failing tests, and breaks none",
  tests_failed: "a required test does not pass",
  timed_out: "the tests ran out of time",
  crashed: "the test process ended before the tests did",
  tampered: "the patch tampers with the tests",
  not_found: "no patch that the agent tried passes the tests",
  unchanged: "there was no patch to test",
  duplicate: "the same patch had been tested before",
  does_not_parse: "the patched code does not parse",
  bad_patch: "the patch cannot be applied",
  no_reward: "the test script wrote no reward",
  unscored: "no reward function gave a score",
  scored: "the sum of the reward functions",
};

/** What went wrong before the grader saw anything. */
function mishapsOf({ ended, fault }, { calls, submission: { patch, text, files = {} } }) {
  return present([
    calls.some(({ finish }) => finish === "length") && "a reply was cut off",
    calls.some(({ unparsed }) => unparsed) && "a reply could not be parsed",
    !fault && !patch && !text && !Object.keys(files).length && "nothing changed",
    !fault && ended !== "finished" && (ended === "crashed" ? "the agent crashed" : `out of ${ended}`),
  ]);
}

function triesOf({ tries }) {
  const count = (result) => tries.filter(({ passed }) => passed === result).length;
  const results = [[true, "passed"], [false, "failed the tests"], [null, "not tested"]];
  const told = results.map(([result, label]) => count(result) > 0 && `${count(result)} ${label}`);
  return tries.length > 1 && `${tries.length} tries: ${present(told).join(", ")}`;
}

function reasonFor(episode, body) {
  const { fault, reward, reason, refused, hint } = episode;
  const lead = fault
    ? `No reward: a ${fault} fault is not the model's doing`
    : `Reward ${figure(reward)}: ${VERDICTS[reason] ?? words(reason)}`;
  const notes = [
    ...mishapsOf(episode, body),
    Boolean(body.shaping) && `reward functions add ${figure(body.shaping)}`,
    hint && `hint: ${hint}`,
    refused && !fault && `not trained on: ${refused}`,
  ];
  const detail = fault ? body.faults.at(-1).cause : body.detail;
  const [tries, list] = [triesOf(body), h("ul", present(notes).map((note) => h("li", note)))];
  return h(`div.why.${resultOf(episode)}`, h("b", lead), tries && h("p.quiet", tries), list, detail && h("pre", detail));
}

function showEpisode(episode, body) {
  const title = `${episode.run.name} · ${stageOf(episode)} · ${episode.task_id} · sample ${episode.sample}`;
  openSheet(title, body.damaged ?? wholeEpisode(episode, body));
  const siblings = episode.group.episodes;
  byId("sheet").onkeydown = onArrows((by) => {
    const next = siblings[siblings.indexOf(episode) + by];
    if (next) address.go({ episode: next.key }, { replace: true });
  });
}

function wholeEpisode(episode, body) {
  const { patch, text, files = {}, dropped = [] } = body.submission;
  const part = (title, content) => content && [h("h3", title), content];
  const times = Object.entries(body.seconds).map(([phase, spent]) => `${phase} ${figure(spent)} s`);
  const faults = body.faults.map(({ stage, cause, notes }) => [`${stage}: ${cause}`, ...notes].join("\n"));
  return [
    reasonFor(episode, body),
    h("div.verdict", verdictOf(episode), h("span.quiet", [costOf(episode), ...times].join(" · "))),
    h(
      "div.halves",
      h("div", h("h3", "Conversation"), conversation(body)),
      h(
        "div",
        part("Faults", faults.length > 0 && h("pre.box", faults.join("\n"))),
        part("Patch", patch && wholeDiff(blobText(patch))),
        part("Answer", text && h("pre.box", text)),
        Object.entries(files).map(([path, blob]) => part(path, h("pre.box", blobText(blob)))),
        part("Changes that do not count", dropped.length > 0 && h("pre.box", dropped.join("\n"))),
        part(`Tests: ${testCounts(body)}`, body.tests.length > 0 && testList(body)),
      ),
    ),
  ];
}

async function episodeCard(episode) {
  const body = await episode.run.body(episode.n);
  if (body.damaged) return h("p.card.fault", h("span.said", body.damaged));
  const { patch, text } = body.submission;
  const said = text || contentText(body.calls.at(-1)?.turn.at(-1)?.content);
  const instead = episode.fault ? body.faults.at(-1).cause : said.slice(0, 400);
  const card = h(
    "button.card",
    h("div.verdict", verdictOf(episode)),
    patch ? briefDiff(blobText(patch)) : instead && h("pre.said", instead),
    h("div.mishaps.fault", mishapsOf(episode, body).join(", ")),
    h("div.foot", h("span", testCounts(body)), h("span", costOf(episode))),
  );
  return withProps(card, { onclick: () => address.go({ episode: episode.key }) });
}

/** What the episode was first asked, which its whole group shares. */
async function promptOf(episode) {
  const { calls } = await episode.run.body(episode.n);
  const asked = calls?.[0]?.turn.findLast(({ role }) => role === "user");
  return asked && [h("h3", "Prompt"), h("pre.box", contentText(asked.content))];
}
