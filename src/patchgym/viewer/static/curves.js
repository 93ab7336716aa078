// The runs' curves.

function pointsOf(run, wanted, read) {
  return run.metrics
    .filter(([phase]) => phase === wanted)
    .map(([, step, values]) => [step, read(values)])
    .filter(([, value]) => Number.isFinite(value));
}

function heldOut(runs, pickStage) {
  const scored = (run) => run.eventsOf("evaluated");
  const events = runs.flatMap(scored).sort((a, b) => a.step - b.step);
  const unresolved = runs.every((run) => isRewarded(run.episodes)) && !events.some((event) => event.score);
  const keys = [unresolved ? "reward" : "score", "accuracy", "loss"];
  const key = keys.find((name) => events.some((event) => event[name] != null));
  const stages = distinct(events.map((event) => event.stage));
  const series = runs.map((run) => ({
    colour: colourOf(run),
    points: scored(run)
      .filter((event) => event[key] != null)
      .map((event) => [stages.indexOf(event.stage), event[key]]),
  }));
  const labels = stages.map(words);
  const onPick = (at) => pickStage(`held out, ${labels[at]}`);
  return chart(`Held-out ${key}`, series, { share: ["score", "accuracy"].includes(key), labels, onPick });
}

function curves(runs, pickStage) {
  const onPick = (step) => pickStage(`step ${step}`);
  const curve = (title, phase, read, options) => {
    const series = runs.map((run) => ({ colour: colourOf(run), points: pointsOf(run, phase, read) }));
    return chart(title, series, { onPick: phase === "train" ? onPick : null, ...options });
  };
  const time = (run) =>
    chart(
      runs.length > 1 ? `Seconds, ${run.name}` : "Seconds",
      ["rollout", "update", "publish"].map((name, n) => ({
        name,
        colour: `t${n}`,
        points: pointsOf(run, "train", (values) => values[`seconds_${name}`]),
      })),
      { stacked: true, onPick, longTitle: runs.length > 1 },
    );
  const sources = distinct(runs.flatMap((run) => (run.recipe.mix ?? []).map(({ name }) => name)));
  const reward = curve("Reward", "train", (values) => values.reward);
  return [
    heldOut(runs, pickStage),
    reward ?? curve("Loss", "train", (values) => values.loss),
    sources.map((name) => curve(`Reward, ${name}`, "train", (values) => values[`${name}/reward`])),
    curve("KL to the teacher", "train", (values) => values.teacher_kl),
    curve("Value loss", "train", (values) => values.value_loss),
    curve("Accuracy", "train", (values) => values.accuracy, { share: true }),
    curve("Mixed groups", "train", (v) => v.mixed_groups / v.groups, { share: true }),
    curve("Entropy", "train", (values) => values.entropy),
    curve("Tokens in a reply", "train", (values) => values.reply_tokens),
    curve("Warm-start loss", "warm_start", (values) => values.loss) ??
      curve("Gradient norm", "train", (values) => values.grad_norm),
    curve("Log-prob gap", "train", (values) => values.logprob_gap),
    curve("Faults", "train", (values) => values.faults, { whole: true }),
    runs.map(time),
  ];
}

