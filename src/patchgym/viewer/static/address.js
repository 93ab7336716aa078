// All that the reader has chosen is in the address, so a reload, a shared link and Back just work.

const address = {
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "",

  /** An empty value removes its key. */
  with(changes) {
    const next = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) {
      if (value === "" || value == null) next.delete(key);
      else next.set(key, value);
    }
    return `#${next}`;
  },

  /** With `replace`, Back skips the view that is left. */
  go(changes, { replace = false } = {}) {
    const next = this.with(changes);
    if (next === (location.hash || "#")) return;
    history[replace ? "replaceState" : "pushState"](null, "", next);
    render();
  },
};

/** What a change of the filters leaves behind. */
const UNCHOSEN = { group: "", episode: "" };

/** Binds a control to a key of the address. */
function bind(control, key) {
  const typed = control.tagName === "INPUT";
  control.oninput = () =>
    address.go({ [key]: control.value, ...UNCHOSEN }, { replace: typed && !!address.get(key) });
}

/** Options are [value, label]. They are replaced only if they differ, or an open menu would close. */
function offer(select, options, value) {
  const wanted = JSON.stringify(options);
  if (select.offered !== wanted) fill(select, options.map(([own, label]) => new Option(label, own)));
  select.offered = wanted;
  select.value = value;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}
