// How a call is spread over time, and how the plan compares with the standard ones.

const SPAN_TINTS = new Map([
  ["steady", ["steady", "micro-batches not drawn"]],
  ["other", ["held", "outside the pipeline"]],
  ["forward", ["work", "forward"]],
  ["backward", ["backward", "backward"]],
  ["forward and backward", ["both", "forward and backward"]],
  ["weight gradients", ["weights", "weight gradients"]],
]);

const tintOf = (kind) => SPAN_TINTS.get(kind)?.[0] ?? "held";

function spanView(each, { x, y, laneHeight }) {
  const { stage, kind, start, end, micro_batch: microBatch, recomputed_seconds: again } = each;
  const box = (tint, seconds, ...children) => {
    const width = Math.max(x(start + seconds) - x(start), 0.5);
    const place = { x: x(start), y: y(stage), width, height: laneHeight };
    return svg("rect", { class: width > 4 ? `${tint} apart` : tint, ...place }, children);
  };
  const title = svg(
    "title",
    {},
    `Stage ${stage}: ${SPAN_TINTS.get(kind)?.[1] ?? kind}`,
    microBatch !== null && `, micro-batch ${microBatch}`,
    `, ${secondsText(end - start)}`,
    again > 0 && `, of which ${secondsText(again)} recomputing`,
  );
  const label = microBatch === null ? "" : String(microBatch);
  const middle = { x: x((start + again + end) / 2), y: y(stage) + laneHeight / 2 };
  const fits = laneHeight >= 14 && x(end) - x(start + again) > 7 * label.length + 2;
  return [
    box(tintOf(kind), end - start, title),
    again > 0 && box("again", again),
    label && fits && svg("text", { class: "label", ...middle }, label),
  ];
}

function showStageTimeline() {
  const { stages, spans } = signature();
  if (stages.length === 0) return fill(byId("stage-timeline"));
  const width = Math.max(byId("stage-timeline").clientWidth, 240);
  const pitch = Math.min(Math.max(Math.floor(380 / stages.length), 3), 30);
  const [left, right, bottom] = [58, width - 4, pitch * stages.length];
  const end = callSeconds() || 1;
  const x = (seconds) => left + ((right - left) * seconds) / end;
  const y = (stage) => stage * pitch;
  const laneHeight = pitch - Math.ceil(pitch / 8);
  const named = range(stages.length).filter((stage) => stage % Math.ceil(14 / pitch) === 0);
  const beneathFirst = spans.toSorted((a, b) => (b.kind === "steady") - (a.kind === "steady"));
  const kinds = [...SPAN_TINTS].filter(([kind]) => spans.some((each) => each.kind === kind));
  fill(
    byId("stage-timeline"),
    svg(
      "svg",
      {
        class: "chart lanes",
        width,
        height: bottom + 20,
        role: "img",
        "aria-label": "What each stage does during one call",
      },
      named.map((stage) => svg("text", { y: y(stage) + Math.max(laneHeight / 2 + 4, 9) }, `stage ${stage}`)),
      ticks(end, 1000, Math.floor((right - left) / 90))
        .filter((at) => x(at) < right - 22)
        .map((at) => svg("text", { x: x(at), y: bottom + 14, "text-anchor": "middle" }, secondsText(at))),
      beneathFirst.map((each) => spanView(each, { x, y, laneHeight })),
    ),
    span(
      "legend",
      kinds.map(([, [tint, text]]) => span(`key ${tint}`, text)),
      spans.some((each) => each.recomputed_seconds > 0) && span("key again", "recomputing"),
      span("", "Gaps are the bubble."),
    ),
  );
}

function stageRow(index) {
  const { busy_seconds: busy, peak_bytes: peak } = signature().stages[index];
  const { devices } = report.stages[index];
  const variables = report.variables.filter((variable) => variable.stage === index);
  const cells = [
    span("", `Stage ${index}`),
    span("", deviceChip(devices[0]), devices.length > 1 && span("count", `+${numberText(devices.length - 1)}`)),
    span("", counted(variables.length, "variable")),
    bar(callSeconds(), ["work", busy]),
    span("number", secondsText(busy)),
    span("number", bytesText(peak)),
  ];
  const link = ({ tensor }) => html("div", { class: "node" }, tensorLink(tensor));
  return fold("stage", cells, () => paged(variables, link, 20));
}

function barrierRow({ node, op, kept_bytes: kept, repeated_share: repeated }) {
  return html(
    "div",
    { class: "row barrier" },
    nodeLink(node),
    span("op", op),
    span("number", bytesText(kept)),
    span("number", percentText(repeated, 1)),
  );
}

function recomputedRow(ops) {
  const nodes = [...new Set(ops.map((op) => op.node))];
  const cells = [
    span("name", commonName(nodes)),
    span("op", ops[0].op),
    span("number", numberText(ops.length)),
    span("number", secondsText(secondsOf(ops))),
  ];
  return fold("barrier", cells, () =>
    paged(nodes, (node) => html("div", { class: "node" }, nodeLink(node)), 20),
  );
}

function stepSentences() {
  const { stages, barriers, idle_seconds: idle, recomputed_seconds: again } = signature();
  const share = (seconds) => percentText(seconds, callSeconds());
  return [
    report.micro_batches > 1 &&
      `Each device works through its rows in ${numberText(report.micro_batches)} micro-batches. `,
    barriers.length > 0 && "At a barrier, all of them must have come before any goes on. ",
    stages.length > 0 && `The busiest of the ${stages.length} stages is idle for ${share(idle)} of the call. `,
    again > 0 && `Computing activations again takes ${share(again)} of the call.`,
  ].filter(Boolean);
}

function showStep() {
  const { stages, barriers, recomputed } = signature();
  const alike = groupBy(recomputed, ({ node, op }) => `${op} ${withoutNumbers(node)}`);
  alike.sort((a, b) => secondsOf(b) - secondsOf(a));
  const sentences = stepSentences();
  fill(byId("step-lead"), sentences.length > 0 ? sentences : "Nothing is recomputed.");
  showStageTimeline();
  fill(
    byId("stage-list"),
    stages.length > 0 && [
      titles("stage", ["", "Devices", "Holds", "", "Busy", "Peak"], 4),
      paged(range(stages.length), stageRow, 8),
    ],
  );
  fill(
    byId("barrier-list"),
    barriers.length > 0 && [
      titles("barrier", ["Barriers", "Op", "Kept on a device", "Products repeated"], 2),
      paged(barriers, barrierRow, 8),
    ],
  );
  fill(
    byId("recomputed-list"),
    alike.length > 0 && [
      titles("barrier", ["Recomputed", "Op", "Nodes", "Time, all stages"], 2),
      paged(alike, recomputedRow, 8),
    ],
  );
}

function showCompared() {
  const slowest = most(report.compared, (plan) => plan.seconds);
  const row = ({ name, mesh, flags, seconds, peak_bytes: peak, share_of_peak: share, fits }, i) =>
    html(
      "div",
      { class: "row plan" },
      span("", html(i === 0 ? "b" : "span", {}, name), " ", small(flags.replace(/^--mesh \S+ ?/, ""))),
      code(mesh),
      bar(slowest, [i === 0 ? "work" : "held", seconds]),
      span("number", secondsText(seconds)),
      span(fits ? "number" : "number bad", bytesText(peak)),
      span("number", percentText(share, 1)),
    );
  fill(
    byId("compared-list"),
    titles("plan", ["Plan", "Mesh", "", "Time", "Memory", "Of peak"], 3),
    report.compared.map(row),
  );
}

function dropEmptySections() {
  if (report.micro_batches === 1 && report.stages.length === 0 && !report.recomputes)
    byId("step").hidden = true;
  if (report.compared.length === 0) byId("compared").hidden = true;
}
