// Collectives by cost, and the ops that are replicated on gathered inputs.

const COLLECTIVE_MEANINGS = new Map([
  ["all-reduce", "Devices add up their partial results, and each gets the total."],
  ["all-gather", "Devices join their shards, and each gets all of them."],
  ["reduce-scatter", "Devices add up their partial results, and each keeps a shard of the total."],
  ["all-to-all", "Devices trade parts of their shards, so that another dimension is split."],
  ["permute", "Each device passes data to one other, such as the border of its shard."],
  ["send", "Each device gets a tensor from its counterpart in another stage."],
]);

const collectivesOn = (stage) =>
  signature().exchanges.filter((each) => each.stage === null || each.stage === stage);

const kindText = ({ kind, axes }) => `${kind} along ${axesText(axes)}`;
const secondsOf = (collectives) => sum(collectives, (each) => each.seconds);
const trafficOf = (collectives) => sum(collectives, (each) => each.bytes * each.times);
const runsOf = (collectives) => sum(collectives, (each) => each.times);

function costCells(collectives) {
  const whole = secondsOf(collectivesOn(stageOf(state.device)));
  return [
    span("number", bytesText(trafficOf(collectives))),
    bar(whole, ["collective", secondsOf(collectives)]),
    span("number", secondsText(secondsOf(collectives))),
  ];
}

function kindRow(collectives) {
  return html(
    "div",
    { class: "row kind" },
    span(
      "",
      html("b", {}, kindText(collectives[0])),
      " ",
      span("quiet", COLLECTIVE_MEANINGS.get(collectives[0].kind)),
    ),
    costCells(collectives),
  );
}

function collectiveRow(collectives) {
  const nodes = [...new Set(collectives.flatMap((collective) => collective.nodes))];
  const others = nodes.length > 1 && span("count", `and ${numberText(nodes.length - 1)} more`);
  const cells = [
    span("", span("name", nodes[0]), others),
    span("quiet", kindText(collectives[0])),
    span("number", `${numberText(runsOf(collectives))}×`),
    costCells(collectives),
  ];
  return fold("sent", cells, () =>
    paged(nodes, (node) => html("div", { class: "node" }, nodeLink(node)), 20),
  );
}

function showCollectives() {
  const stage = stageOf(state.device);
  const collectives = collectivesOn(stage);
  fill(byId("collective-stage"), stage !== null && `On stage ${stage}, that of the chosen device.`);
  const byCost = (keyOf) => groupBy(collectives, keyOf).sort((a, b) => secondsOf(b) - secondsOf(a));
  const alike = (each) =>
    JSON.stringify([kindText(each), each.bytes, withoutNumbers(each.nodes[0] ?? "")]);
  fill(
    byId("collective-kinds"),
    collectives.length === 0
      ? quiet("None: the devices never wait for each other.")
      : [
          titles("kind", ["By kind", "From a device", "", "Time"], 1),
          byCost(kindText).map(kindRow),
        ],
  );
  fill(
    byId("collective-list"),
    collectives.length > 0 && [
      titles("sent", ["By node", "Kind", "Runs", "From a device", "", "Time"], 2),
      paged(byCost(alike), collectiveRow, 8),
    ],
  );
}

function showReplicatedOps() {
  const row = ({ node, op, reason, gathered_bytes: bytes }) =>
    html(
      "div",
      { class: "row replicated" },
      nodeLink(node),
      span("op", op),
      span("", reason),
      span("number", bytesText(bytes)),
    );
  fill(
    byId("replicated-list"),
    report.whole_ops.length === 0
      ? quiet("None.")
      : [
          titles("replicated", ["Node", "Op", "Why", "Gathered inputs"], 3),
          paged(report.whole_ops, row, 10),
        ],
  );
}
