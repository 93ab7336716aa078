// The filters, the list of groups or of episodes, and the chosen group's episodes side by side.

const PAGE = 100;
const MOST_CARDS = 64;
const FILTERS = ["text", "run", "stage", "repo", "kind", "result", "cause", "sort", "least", "most"];
const NO_FILTERS = Object.fromEntries(FILTERS.map((key) => [key, ""]));

const has = (result) => (group) => group.episodes.some((episode) => resultOf(episode) === result);
const isMixed = (group) => distinct(group.episodes.map((e) => e.reward).filter((r) => r !== null)).length > 1;

const RESULTS = {
  "mixed rewards": isMixed,
  "with a success": has("resolved"),
  "without a success": (group) => !has("resolved")(group),
  "with a fault": has("fault"),
  "out of budget": (group) => group.episodes.some((e) => !e.fault && e.ended !== "finished"),
  gained: (group, comparison) => comparison.isAfter(group) && comparison.gain(group.task) > 0,
  lost: (group, comparison) => comparison.isAfter(group) && comparison.gain(group.task) < 0,
};

/** The column that each order sorts episodes by, its direction and its unit. */
const ORDERS = {
  slowest: ["seconds", -1, "s"],
  fastest: ["seconds", 1, "s"],
  longest: ["sampled_tokens", -1, "tokens"],
  shortest: ["sampled_tokens", 1, "tokens"],
  "highest reward": ["reward", -1, "reward"],
  "lowest reward": ["reward", 1, "reward"],
};

class GroupBrowser {
  #shown = PAGE;
  #filters = "";
  #drawn = {};
  #turn = 0;
  #items = [];
  #chosen = null;

  constructor(runs) {
    this.runs = runs;
    for (const key of FILTERS) bind(byId(`filter-${key}`), key);
    byId("groups").onkeydown = onArrows((by) => this.#step(by), "ArrowUp", "ArrowDown");
    byId("group").onkeydown = onArrows((by) => {
      const cards = [...byId("group").querySelectorAll(".card")];
      cards[cards.indexOf(document.activeElement) + by]?.focus();
    });
  }

  async render(comparison) {
    const turn = ++this.#turn;
    this.comparison = comparison;
    this.groups = this.runs.toReversed().flatMap((run) => run.groups.toReversed());
    this.#offerFilters();
    const items = await this.#matching();
    if (turn !== this.#turn) return;
    const filters = JSON.stringify(FILTERS.map(address.get));
    if (filters !== this.#filters) [this.#shown, byId("groups").scrollTop] = [PAGE, 0];
    [this.#filters, this.#items] = [filters, items];
    this.#list();
    await this.#show(this.#chosen?.group);
  }

  #offerFilters() {
    const episodes = this.runs.flatMap((run) => run.episodes);
    const values = (items, read) => distinct(items.map(read)).filter(Boolean);
    const menu = (key, everything, names, labelOf = words) => {
      const select = byId(`filter-${key}`);
      offer(select, [["", everything], ...names.map((name) => [name, labelOf(name)])], address.get(key));
      select.hidden = names.length < (key === "cause" ? 1 : 2) && !address.get(key);
    };
    const results = Object.keys(RESULTS).slice(0, this.comparison.before ? undefined : -2);
    menu("run", "Both runs", this.runs.map((run) => `${run.index}`), (index) => this.runs[index].name);
    menu("stage", "All stages", values(this.groups, (group) => group.stage));
    menu("repo", "All projects", values(episodes, projectOf).sort(), String);
    menu("kind", "All kinds of bug", values(episodes, (episode) => episode.bug_kind).sort());
    menu("result", "All results", results);
    menu("cause", "Any cause", values(episodes, causeOf).sort());
    menu("sort", "Newest groups", Object.keys(ORDERS), (name) => `Episodes: ${name}`);
    for (const key of ["text", "least", "most"]) {
      const input = byId(`filter-${key}`);
      if (input.value !== address.get(key)) input.value = address.get(key);
    }
    const unit = ORDERS[address.get("sort")]?.[2];
    byId("range").hidden = !unit;
    fill(byId("unit"), unit);
  }

  /** Groups that hold a matching episode; or, in an order, those episodes themselves. */
  async #matching() {
    const [text, run, stage, repo, kind, result, cause, sort, least, most] = FILTERS.map(address.get);
    const sought = text.trim().toLowerCase();
    const found = sought && (await Promise.all(this.runs.map((one) => one.find(sought))));
    const [column, direction] = ORDERS[sort] ?? [];
    const within = (value) => value !== null && (!least || value >= +least) && (!most || value <= +most);
    const matches = (episode) =>
      (!sought || episode.task_id.toLowerCase().includes(sought) || found[episode.run.index].has(episode.n)) &&
      (!repo || projectOf(episode) === repo) &&
      (!kind || episode.bug_kind === kind) &&
      (!cause || causeOf(episode) === cause) &&
      (!column || within(episode[column]));
    const groups = this.groups.filter(
      (group) =>
        (!run || group.run.index === Number(run)) &&
        (!stage || group.stage === stage) &&
        (RESULTS[result]?.(group, this.comparison) ?? true),
    );
    if (!column) {
      return groups.filter((group) => group.episodes.some(matches)).map((group) => ({ key: group.key, group }));
    }
    return groups
      .flatMap((group) => group.episodes.filter(matches).map((episode) => ({ key: episode.key, group, episode })))
      .sort((a, b) => direction * (a.episode[column] - b.episode[column]));
  }

  #list() {
    const items = this.#items;
    const named = (key) => items.find((item) => item.key === key);
    const first = items.slice(0, PAGE).find((item) => item.episode || isMixed(item.group)) ?? items[0];
    this.#chosen = named(address.get("group")) ?? first;
    // Pinned, or each new step of a live run would move the reader on.
    if (this.#chosen && setup.live) history.replaceState(null, "", address.with({ group: this.#chosen.key }));
    this.#shown = Math.max(this.#shown, items.indexOf(this.#chosen) + 1);
    const list = byId("groups");
    const focused = list.contains(document.activeElement);
    const more = withProps(h("button.more", "Show more"), {
      onclick: () => ((this.#shown += 5 * PAGE), this.#list()),
    });
    fill(list, items.slice(0, this.#shown).map((item) => this.#row(item)), items.length > this.#shown && more);
    const row = list.querySelector(".chosen");
    if (focused) row?.focus({ preventScroll: true });
    if (row && this.#drawn.row !== this.#chosen.key) reveal(row, list);
    this.#drawn.row = this.#chosen?.key;
    const episodes = counted(sum(items.map(({ group, episode }) => (episode ? 1 : group.episodes.length))), "episode");
    fill(byId("count"), ORDERS[address.get("sort")] ? episodes : `${counted(items.length, "group")}, ${episodes}`);
  }

  #row({ key, group, episode }) {
    const isChosen = key === this.#chosen.key;
    const [column, , unit] = ORDERS[address.get("sort")] ?? [];
    const dots = (episode ? [episode] : group.episodes.slice(0, 16)).map((one) => h(`i.${resultOf(one)}`));
    const row = h(
      isChosen ? "button.row.chosen" : "button.row",
      h("span.task", breakable(group.task)),
      this.#stage(group),
      h("span.dots", episode && h("b", `${figure(episode[column])} ${unit}`), dots),
    );
    const onclick = () => address.go({ group: key, episode: episode?.key });
    return withProps(row, { tabIndex: isChosen ? 0 : -1, onclick });
  }

  #step(by) {
    const next = this.#items[this.#items.indexOf(this.#chosen) + by];
    if (next) address.go({ group: next.key }, { replace: true });
  }

  #stage({ run, stage }) {
    if (this.runs.length === 1) return h("span.quiet", stage);
    return h(`span.key.${colourOf(run)}`, run.kind === "eval" ? run.name : `${run.name}, ${stage}`);
  }

  async #show(group) {
    const groups = group ? this.comparison.around(group) : [];
    const wanted = JSON.stringify(groups.map((one) => one.episodes.map(({ key }) => key)));
    if (wanted === this.#drawn.cards && group) return;
    this.#drawn.cards = wanted;
    const section = async (one) =>
      h(
        "section",
        h("div.group-head", h("h2", breakable(one.task)), this.#stage(one)),
        h("div.cards", await Promise.all(one.episodes.slice(0, MOST_CARDS).map(episodeCard))),
        one.episodes.length > MOST_CARDS && h("p.quiet", `The first ${MOST_CARDS} are shown.`),
      );
    const parts = [Promise.all(groups.map(section)), group && promptOf(group.episodes[0])];
    const [sections, prompt] = await Promise.all(parts).catch((error) => {
      this.#drawn.cards = "";
      throw error;
    });
    if (wanted !== this.#drawn.cards) return;
    const scope = address.get("text") && " Prompts, tool output and passing tests are not searched.";
    const empty = h("p.empty", this.groups.length ? ["Nothing matches.", scope] : "No episodes.");
    fill(byId("group"), group ? [h("div.sides", sections), prompt] : empty);
    if (this.#drawn.group !== group?.key) byId("group").scrollTop = 0;
    this.#drawn.group = group?.key;
  }
}
