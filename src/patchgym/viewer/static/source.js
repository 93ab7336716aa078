// A run's data, from the server or from the blocks of an exported page.

const setup = JSON.parse(byId("setup").textContent);

async function ask(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, of: setup.identity })}`);
  if (response.status === 410) {
    // Other runs are served here now, and nothing on this page belongs to them.
    history.replaceState(null, "", location.pathname);
    location.reload();
    return new Promise(() => {});
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

class Run {
  stamp = "";
  #rows = [];
  #blocks = new Map();
  #found = {};

  constructor(index, name) {
    Object.assign(this, { index, name });
  }

  /** Resolves to whether anything is new. */
  async refresh() {
    const data = setup.live
      ? await ask(`runs/${this.index}`, { known: this.#rows.length, stamp: this.stamp })
      : JSON.parse(byId(`run-${this.index}`).textContent);
    if (!data) return false;
    const { columns, episodes, void: taken, ...rest } = data;
    Object.assign(this, rest);
    for (const values of episodes) {
      const episode = { run: this };
      columns.forEach((column, place) => (episode[column] = values[place]));
      this.#rows.push(withProps(episode, { key: `${this.index}.${episode.n}` }));
    }
    // Of an evaluation's episode that was played again after a fault, the new one counts.
    const isVoid = new Set(taken);
    const live = this.#rows.filter((episode) => !isVoid.has(episode.n));
    const newest = new Map(live.map((episode) => [`${stageOf(episode)}/${episode.id}`, episode]));
    this.episodes = [...newest.values()];
    this.groups = [...grouped(this.episodes, groupKey).values()].map((members) => {
      const [{ key, task_id: task }] = members;
      const group = { key, task, run: this, stage: stageOf(members[0]), episodes: members };
      for (const episode of members.sort((a, b) => a.sample - b.sample)) episode.group = group;
      return group;
    });
    return true;
  }

  eventsOf(kind) {
    return this.events.filter((event) => event.kind === kind);
  }

  get started() {
    return this.eventsOf("started")[0] ?? {};
  }

  async body(number) {
    if (setup.live) return ask(`runs/${this.index}/${number}`);
    return (await this.#block(Math.floor((number - 1) / setup.chunk)))[(number - 1) % setup.chunk];
  }

  /** The numbers of the episodes that hold this lower-case text. */
  find(text) {
    const search = async () =>
      setup.live
        ? ask(`runs/${this.index}/find`, { text })
        : (await this.#block("texts")).flatMap((own, at) => (own.includes(text) ? [at + 1] : []));
    if (this.#found.text !== text || this.#found.stamp !== this.stamp) {
      this.#found = { text, stamp: this.stamp, numbers: search().then((found) => new Set(found)) };
      this.#found.numbers.catch(() => (this.#found = {}));
    }
    return this.#found.numbers;
  }

  #block(name) {
    if (!this.#blocks.has(name)) this.#blocks.set(name, unpack(`run-${this.index}-${name}`));
    return this.#blocks.get(name);
  }
}

function stageOf(episode) {
  if (episode.phase === "train") return `step ${episode.step}`;
  return episode.stage ? `held out, ${words(episode.stage)}` : "evaluation";
}

// A task may be drawn twice in one step; an id is its group's name, a dot and the sample.
const groupKey = (episode) =>
  [episode.run.index, stageOf(episode), episode.task_id, episode.id.replace(/\.\d+$/, "")].join("/");

function resultOf(episode) {
  if (episode.fault) return "fault";
  if (episode.reason === "resolved") return "resolved";
  if (isScored(episode)) return "scored";
  return episode.reason === "partial" ? "partial" : "failed";
}

// A reward function has no pass mark, so a low or negative reward from one is no failure.
const isScored = ({ reason }) => reason === "scored" || reason === "unscored";
const isRewarded = (episodes) => episodes.some(isScored) && episodes.every((e) => resultOf(e) !== "failed");
const projectOf = (episode) => episode.repo || episode.source;

function causeOf(episode) {
  if (episode.fault) return `${episode.fault} fault`;
  return episode.cause ?? (resultOf(episode) === "failed" ? episode.reason : null);
}
