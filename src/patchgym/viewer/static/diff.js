// A patch: in brief for a card, and whole, folded by file.

const MOST_DIFF_LINES = 5000;
const UNFOLDED_LINES = 120;

function diffLines(patch) {
  let inHunk = false;
  return patch.replace(/\n$/, "").split("\n").map((text) => {
    if (text.startsWith("diff --git ")) inHunk = false;
    else if (text.startsWith("@@")) inHunk = true;
    const kind = inHunk ? ({ "+": "added", "-": "removed", "@": "hunk" }[text[0]] ?? "kept") : "file";
    return { kind, text };
  });
}

const blobText = (blob) => (typeof blob === "string" ? blob : atob(blob.base64));
const diffBlock = (lines) => h("pre.diff", lines.map(({ kind, text }) => h(`div.${kind}`, text || " ")));

function wholeDiff(patch) {
  const files = patch.split(/^(?=diff --git )/m).map(diffLines);
  const open = sum(files.map((lines) => lines.length)) <= UNFOLDED_LINES;
  return files.map((lines) => {
    const count = (kind) => lines.filter((line) => line.kind === kind).length;
    const name = lines[0].text.replace(/^diff --git .* "?b\//, "");
    const rest = lines.length - MOST_DIFF_LINES;
    const note = rest > 0 ? [{ kind: "hunk", text: `${counted(rest, "more line")} in episodes.jsonl` }] : [];
    const shown = lines.slice(0, MOST_DIFF_LINES).filter(({ text, kind }) => kind !== "file" || !/^(diff|index|---|\+\+\+) /.test(text));
    const title = [name, h("span.resolved", ` +${count("added")}`), h("span.failed", ` −${count("removed")}`)];
    return folded(title, () => diffBlock([...shown, ...note]), open);
  });
}

/** The changed lines with one line around them, and without their common indentation. */
function briefDiff(patch) {
  const all = diffLines(patch);
  const changed = (n) => ["added", "removed"].includes(all[n]?.kind);
  const near = all.filter(({ kind }, n) => changed(n) || (kind === "kept" && changed(n + 1)));
  const lines = near.slice(0, 8);
  if (!lines.length) return diffBlock(all.slice(0, 4));
  const indent = Math.min(...lines.map(({ text }) => text.slice(1).search(/\S/)).filter((n) => n >= 0));
  const shown = lines.map(({ kind, text }) => ({ kind, text: `${text[0]} ${text.slice(1 + indent)}` }));
  const rest = near.length - lines.length;
  return diffBlock(rest ? [...shown, { kind: "hunk", text: counted(rest, "more line") }] : shown);
}
