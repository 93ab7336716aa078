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
  /** By default, each run's last held-out stage, a baseline first; of one run, also where it began. */
  constructor(runs) {
    this.sides = sidesOf(runs);
    const candidates = (run) => {
      const own = this.sides.filter((side) => side.run === run);
      return own.some((side) => side.heldOut) ? own.filter((side) => side.heldOut) : own.slice(-1);
    };
    const ordered = runs.toSorted((a, b) => isBaseline(b) - isBaseline(a));
    const [ofFirst, ofLast] = [ordered[0], ordered.at(-1)].map(candidates);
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

  /** Sides of different runs have their runs' colours. */
  colour(key) {
    const apart = this.before && this.after && this.before.run !== this.after.run;
    return apart ? colourOf(this[key].run) : key === "before" ? "c0" : "c1";
  }

  isAfter = (group) => group.run === this.after?.run && group.stage === this.after.stage;

  /** With a group of either side comes the other side's group on that task. */
  around(group) {
    const own = this.shown.find((side) => side.run === group.run && side.stage === group.stage);
    if (!own) return [group];
    return present(this.shown.map((side) => (side === own ? group : side.byTask.get(group.task)?.[0])));
  }

  /** The card stays in the page and is updated in place, or a live run would close its menus. */
  showCard() {
    byId("compare").hidden = this.sides.length < 2;
    for (const key of ["before", "after"]) {
      const select = byId(`side-${key}`);
      const options = this.sides.map((side) => [side.key, side.name]);
      offer(select, this[key] ? options : [["", "Choose a stage"], ...options], this[key]?.key ?? "");
      select.previousElementSibling.className = `key ${this.colour(key)}`;
    }
    const gains = [...(this.after?.byTask.keys() ?? [])].map((task) => this.gain(task));
    const both = gains.filter(Number.isFinite);
    const lister = (result, count) =>
      withProps(h("button", `${count} ${result}`), {
        id: `list-${result}`,
        onclick: () => showList({ ...NO_FILTERS, result }),
      });
    const tally = [
      lister("gained", both.filter((gain) => gain > 0).length),
      lister("lost", both.filter((gain) => gain < 0).length),
      h("span.quiet", `of ${counted(both.length, "task")} in both`),
    ];
    fill(byId("tally"), both.length ? tally : this.before && h("span.quiet", "No task was graded in both."));
  }

  breakdowns() {
    const sides = this.shown.filter((side) => side.heldOut || address.get("after"));
    const colour = (side) =>
      sides.length === 1 ? colourOf(side.run) : this.colour(side === this.before ? "before" : "after");
    const table = (title, keyOf, part, labelOf = String, fewest = 2) => {
      const groups = sides.map((side) => grouped(side.episodes, keyOf));
      const size = (name) => sum(groups.map((own) => own.get(name)?.length ?? 0));
      const names = distinct(groups.flatMap((own) => [...own.keys()])).filter(Boolean).sort();
      names.sort((a, b) => size(b) - size(a));
      const parts = (name) =>
        sides.map((side, n) => ({ colour: colour(side), ...part(groups[n].get(name) ?? [], side) }));
      return names.length >= fewest && meters(title, names.map((name) => [labelOf(name), parts(name)]));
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
      table("By kind of bug", (episode) => episode.bug_kind, score, words),
      table("Failures", causeOf, count, words, 1),
    ];
  }
}
