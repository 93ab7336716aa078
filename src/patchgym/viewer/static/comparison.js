// Two stages side by side: of one run, or of two. A side is a run and one of its stages.

function sidesOf(runs) {
  return runs.flatMap((run) =>
    [...grouped(run.groups, (group) => group.stage)].map(([stage, groups]) => ({
      key: `${run.index}/${stage}`,
      name: runs.length === 1 ? stage : run.kind === "eval" ? run.name : `${run.name}, ${stage}`,
      run,
      stage,
      heldOut: groups[0].episodes[0].phase !== "train",
      byTask: grouped(groups, (group) => group.task),
      episodes: groups.flatMap((group) => group.episodes),
    })),
  );
}

/** Each task counts once, however many of its samples were graded. */
function meanOverTasks(episodes, measure) {
  const tasks = [...grouped(episodes.filter((e) => !e.fault), (e) => e.task_id).values()];
  return mean(tasks.map((own) => mean(own.map(measure))));
}

class Comparison {
  /** By default, each run's last held-out stage; of one run, that and where its training began. */
  constructor(runs) {
    this.sides = sidesOf(runs);
    const candidates = (run) => {
      const own = this.sides.filter((side) => side.run === run);
      return own.some((side) => side.heldOut) ? own.filter((side) => side.heldOut) : own.slice(-1);
    };
    const [ofFirst, ofLast] = [runs[0], runs.at(-1)].map(candidates);
    const earlier = ofFirst.slice(0, -1);
    const began = earlier.find((side) => side.stage === "held out, warm start") ?? earlier[0];
    const chosen = (key) => this.sides.find((side) => side.key === address.get(key));
    this.before = chosen("before") ?? (runs.length > 1 ? ofFirst.at(-1) : began);
    this.after = chosen("after") ?? ofLast.at(-1);
    this.shown = distinct(present([this.before, this.after]));
    this.byReward = this.shown.every((side) => isRewarded(side.episodes));
    this.measure = (episode) => (this.byReward ? episode.reward : Number(episode.reason === "resolved"));
  }

  /** A task's change from one side to the other. NaN unless both have graded it. */
  gain(task) {
    const [before, after] = [this.before, this.after].map((side) =>
      meanOverTasks(side?.byTask.get(task)?.flatMap((group) => group.episodes) ?? [], this.measure),
    );
    return after - before;
  }

  isAfter = (group) => group.run === this.after?.run && group.stage === this.after.stage;

  /** With a group of either side comes the other side's group on that task. */
  around(group) {
    const own = this.shown.find((side) => side.run === group.run && side.stage === group.stage);
    if (!own) return [group];
    return present(this.shown.map((side) => (side === own ? group : side.byTask.get(group.task)?.[0])));
  }

  card() {
    if (this.sides.length < 2) return null;
    const picker = (key, label) => {
      const select = withProps(h("select"), { id: `side-${key}` });
      const options = this.sides.map((side) => [side.key, side.name]);
      offer(select, this[key] ? options : [["", "Choose a stage"], ...options], this[key]?.key ?? "");
      bind(select, key);
      return h("label", h(`span.key.${key === "before" ? "c0" : "c1"}`, label), select);
    };
    const gains = [...(this.after?.byTask.keys() ?? [])].map((task) => this.gain(task));
    const both = gains.filter(Number.isFinite);
    const lister = (result, count) =>
      withProps(h("button", `${count} ${result}`), {
        id: `list-${result}`,
        onclick: () => address.go({ ...NO_FILTERS, ...UNCHOSEN, result }),
      });
    const tally = [
      lister("gained", both.filter((gain) => gain > 0).length),
      lister("lost", both.filter((gain) => gain < 0).length),
      h("span.quiet", `of ${counted(both.length, "task")} in both`),
    ];
    const body = h("div.compare", picker("before", "From"), picker("after", "To"), h("p", tally));
    return h("figure.panel", h("figcaption", h("span", "Compare")), body);
  }

  breakdowns() {
    const sides = this.shown.filter((side) => side.heldOut || address.get("after"));
    const colour = (side) => (side === this.before || sides.length === 1 ? "c0" : "c1");
    const table = (title, keyOf, part, fewest = 2) => {
      const groups = sides.map((side) => grouped(side.episodes, keyOf));
      const names = distinct(groups.flatMap((own) => [...own.keys()])).filter(Boolean).sort();
      const parts = (name) =>
        sides.map((side, n) => ({ colour: colour(side), ...part(groups[n].get(name) ?? [], side) }));
      return names.length >= fewest && meters(title, names.map((name) => [words(name), parts(name)]));
    };
    const score = (episodes) => {
      const graded = episodes.filter((episode) => !episode.fault);
      const share = meanOverTasks(graded, this.measure) || 0;
      const text = `${sum(graded.map(this.measure))} of ${graded.length}`;
      return { share, text: this.byReward ? figure(share) : text };
    };
    const count = (own, side) => ({ share: own.length / side.episodes.length, text: own.length });
    return [
      table("By source", (episode) => episode.source, score),
      table("By project", (episode) => episode.repo, score),
      table("By kind of bug", (episode) => episode.bug_kind, score),
      table("Failures", causeOf, count, 1),
    ];
  }
}
