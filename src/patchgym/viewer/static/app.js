// Loads the runs, draws what the address names, and follows the runs while the page is served.

const POLL_MS = 2000;

const runs = setup.names.map((name, index) => new Run(index, name));
const browser = new GroupBrowser(runs);
const drawn = { charts: "", sheet: "" };

/** The list may lie below the window, where a change would go unseen. */
function showList(filters) {
  address.go({ ...filters, ...UNCHOSEN });
  byId("browser").scrollIntoView();
}

function drawCharts(comparison) {
  const focused = byId("charts").contains(document.activeElement) && document.activeElement.id;
  const pickStage = (stage) => showList({ stage });
  const cards = present([comparison.breakdowns(), curves(runs, pickStage)]);
  comparison.showCard();
  while (byId("compare").nextSibling) byId("compare").nextSibling.remove();
  byId("charts").append(...cards);
  for (const card of cards) card.draw?.();
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

async function drawSheet() {
  const wanted = address.get("recipe") ? "recipe" : address.get("episode");
  if (wanted === drawn.sheet) return;
  drawn.sheet = wanted;
  const episode = runs.flatMap((run) => run.episodes).find(({ key }) => key === wanted);
  const body = await episode?.run.body(episode.n);
  if (wanted !== drawn.sheet) return;
  if (wanted === "recipe") showRecipe(runs);
  else if (episode) showEpisode(episode, body);
  else byId("sheet").close();
}

async function render() {
  const comparison = new Comparison(runs);
  const charts = JSON.stringify([innerWidth, runs.map((run) => run.stamp), ["before", "after"].map(address.get)]);
  if (charts !== drawn.charts) {
    showSummary(runs);
    drawCharts(comparison);
  }
  drawn.charts = charts;
  await Promise.all([browser.render(comparison), drawSheet()]);
  document.body.dataset.ready = Math.round(performance.now());
}

function notify(error) {
  const lost = error instanceof TypeError && /fetch|load/i.test(error.message);
  const text = lost ? "The viewer has stopped. Start it again with `patchgym view`." : error?.message;
  fill(byId("notice"), text).hidden = !error;
}

async function follow() {
  try {
    const news = await Promise.all(runs.map((run) => run.refresh()));
    if (news.includes(true)) await render();
    notify(null);
  } catch (error) {
    notify(error);
  }
  if (setup.live) setTimeout(follow, POLL_MS);
}

const closeSheet = () => address.go({ episode: "", recipe: "" });

for (const key of ["before", "after"]) bind(byId(`side-${key}`), key);
byId("show-recipe").onclick = () => address.go({ recipe: "shown" });
byId("skip").onclick = () => byId("group").querySelector(".card")?.focus();
byId("sheet").oncancel = (event) => (event.preventDefault(), closeSheet());
byId("sheet").onclose = () => {
  // The row that opened it has been drawn anew, so the browser cannot give the focus back.
  const lost = document.activeElement === document.body || byId("sheet").contains(document.activeElement);
  if (lost && !byId("sheet").open) byId("groups").querySelector(".chosen")?.focus({ preventScroll: true });
};
byId("sheet").addEventListener("click", (event) => event.target === byId("sheet") && closeSheet());
onpopstate = onresize = () => document.body.dataset.ready && render();
onunhandledrejection = (event) => notify(event.reason);
follow();
