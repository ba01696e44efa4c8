// The headline, the main figures, and the mesh.

const inputs = () =>
  report.tensors.filter((t) => t.op === "Input" && t.signature === state.signature);

function notes() {
  const isOpen = inputs().some((input) => input.shape?.includes(-1));
  const size = numberText(report.batch);
  const guess = `the estimates count each unknown size, such as the batch's, as ${size} (--batch)`;
  return [...(isOpen ? [guess] : []), ...report.notes];
}

function splitsOfInputs() {
  const cuts = inputs().flatMap((input) => layoutOf(input).cuts);
  const ways = (isBatch) =>
    most(
      cuts.filter((cut) => (cut.dimension === 0) === isBatch),
      (cut) => numShards(cut.axes),
    );
  return [
    ways(true) > 0 && ["each batch", "is", ways(true)],
    ways(false) > 0 && ["each example", "is", ways(false)],
  ];
}

function splitOfVariables() {
  const all = report.variables.length;
  const ways = report.variables
    .map((variable) => numShards(splitAxes(layoutOf(report.tensors[variable.tensor]))))
    .filter((count) => count > 1);
  if (ways.length === 0) return false;
  const which =
    ways.length < all
      ? `${numberText(ways.length)} of ${numberText(all)} variables`
      : all === 1
        ? "the variable"
        : `all ${numberText(all)} variables`;
  return [
    which,
    ways.length === 1 ? "is" : "are",
    most(ways, (count) => count),
    new Set(ways).size > 1,
  ];
}

function headline() {
  if (numDevices === 1) return "One device runs the whole model";
  const splits = [...splitsOfInputs(), splitOfVariables()].filter(Boolean);
  const devices = counted(numDevices, "device");
  const stages = report.pipeline ? ` in ${report.stages.length} stages` : "";
  if (splits.length === 0 && stages) return `The layers run on ${devices}${stages}`;
  if (splits.length === 0) return `No input or variable is split among the ${devices}`;
  const clauses = splits.map(
    ([what, verb, ways, varies], i) =>
      `${what} ${i === 0 ? `${verb} split ` : ""}${varies ? "up to " : ""}${numberText(ways)} ways`,
  );
  return `On ${devices}${stages}, ${new Intl.ListFormat("en").format(clauses)}`;
}

function figure(section, title, value, ...details) {
  const parts = [span("quiet", title), html("strong", {}, value), details];
  return html("button", { class: "figure", onclick: () => goTo(section) }, parts);
}

function timeFigure() {
  const work = signature().compute_seconds;
  const waiting = Math.max(callSeconds() - work - signature().idle_seconds, 0);
  return figure(
    "collectives",
    "Time for a call",
    secondsText(callSeconds()),
    bar(callSeconds(), ["work", work], ["collective", waiting]),
    small(span("key collective", `${percentText(waiting, callSeconds())} of it waiting for collectives`)),
    report.pipeline &&
      small(`${percentText(signature().idle_seconds, callSeconds())} waiting for other stages`),
  );
}

function memoryFigure() {
  const device = fullestDevice();
  const peak = signature().peak_bytes[device];
  const held = report.devices[device].variable_bytes;
  const limit = report.hardware.memory_bytes;
  const isOver = limit > 0 && peak > limit;
  return figure(
    "memory",
    "Peak memory of a device",
    span(isOver ? "bad" : "", bytesText(peak)),
    isOver
      ? bar(1, ["over", 1])
      : bar(Math.max(limit, peak), ["held", held], ["work", peak - held]),
    small(
      limit > 0
        ? `${percentText(peak, limit)} of its ${bytesText(limit)}`
        : span("key held", `${percentText(held, peak)} of it variables`),
    ),
  );
}

function variablesFigure() {
  const all = sum(report.variables, (variable) => variable.bytes);
  const held = most(report.devices, (device) => device.variable_bytes);
  return figure(
    "variables",
    "Variables on a device",
    bytesText(held),
    bar(all, ["held", held]),
    small(
      all > 0 ? `${percentText(held, all)} of the model's ${bytesText(all)}` : "The model has none",
    ),
  );
}

function trafficFigure() {
  const byStage = range(report.stages.length || 1).map(collectivesOn);
  const collectives = byStage[indexOfMost(byStage.map(trafficOf))];
  return figure(
    "collectives",
    "Sent by a device",
    bytesText(trafficOf(collectives)),
    small(`in ${counted(runsOf(collectives), "collective")} a call`),
  );
}

function replicatedOpsFigure() {
  const ops = report.whole_ops;
  return figure(
    "replicated",
    "Replicated ops",
    numberText(ops.length),
    small(
      ops.length > 0
        ? `on ${bytesText(sum(ops, (op) => op.gathered_bytes))} of gathered inputs`
        : "None gathers its inputs",
    ),
  );
}

function showOverview() {
  const { key, peak_bytes: peaks } = signature();
  const peak = peaks[fullestDevice()];
  const limit = report.hardware.memory_bytes;
  const destination =
    report.output === null ? ", a dry run" : [", written to ", code(report.output)];
  fill(
    byId("overview"),
    quiet("The plan for ", code(report.model), destination),
    html("h1", {}, headline()),
    html(
      "p",
      { class: "summary" },
      "With the hardware profile ",
      code(report.hardware.name),
      ", one call of ",
      code(key),
      ` is estimated to take ${secondsText(callSeconds())}, and to need ${bytesText(peak)} on the fullest device. `,
      limit > 0 && peak > limit && span("bad", `That does not fit in its ${bytesText(limit)}.`),
    ),
    html(
      "div",
      { class: "figures" },
      timeFigure(),
      memoryFigure(),
      variablesFigure(),
      trafficFigure(),
      replicatedOpsFigure(),
    ),
    notes().map((note) => html("p", { class: "note" }, `Note: ${note}.`)),
  );
}

function meshOfButtons() {
  const columns = meshRows === 1 ? Math.min(meshColumns, 8) : meshColumns;
  const button = (device) =>
    html(
      "button",
      {
        style: `background:${deviceColour(device)}`,
        title: report.devices[device].name,
        onclick: () => selectDevice(device),
      },
      device,
    );
  return html(
    "div",
    {
      class: numDevices / columns > 3 || columns > 8 ? "grid dense" : "grid",
      style: `grid-template-columns:repeat(${columns}, minmax(0, 1fr))`,
    },
    range(numDevices).map(button),
  );
}

function meshOfPixels() {
  const onclick = ({ offsetX, offsetY, target }) => {
    const place = (offset, length, count) =>
      Math.min(Math.floor((offset / length) * count), count - 1);
    selectDevice(
      place(offsetY, target.clientHeight, meshRows) * meshColumns +
        place(offsetX, target.clientWidth, meshColumns),
    );
  };
  const canvas = html("canvas", {
    width: meshColumns,
    height: meshRows,
    role: "img",
    "aria-label": counted(numDevices, "device"),
    onclick,
  });
  const context = canvas.getContext("2d");
  for (const device of range(numDevices)) {
    context.fillStyle = deviceColour(device);
    context.fillRect(device % meshColumns, Math.floor(device / meshColumns), 1, 1);
  }
  return canvas;
}

function showMesh() {
  const label = (axes) => axes.map((name) => `${name} = ${axisByName.get(name).size}`).join(" × ");
  const down = label(splittingAxes.slice(0, -1));
  const across = label(splittingAxes.slice(-1));
  const isSmall = numDevices <= 64 && (meshColumns <= 16 || meshRows === 1);
  fill(
    byId("mesh"),
    html(
      "div",
      { class: "mesh" },
      span("across", across && `${across} →`),
      span("down", down && `${down} →`),
      isSmall ? meshOfButtons() : meshOfPixels(),
    ),
    html("p", { id: "chosen-device" }),
  );
}

function selectDevice(device) {
  state.device = device;
  if (byId("device").valueAsNumber !== device) byId("device").value = device;
  document
    .querySelectorAll(".grid button")
    .forEach((button, i) => button.setAttribute("aria-pressed", i === device));
  const place = [...axisByName.values()]
    .reverse()
    .map(({ name, size, stride }) => `${name} = ${Math.floor(device / stride) % size}`);
  fill(
    byId("chosen-device"),
    deviceChip(device),
    " ",
    code(report.devices[device].name),
    span("quiet", ` stands at ${place.join(", ")}`),
  );
  showTimeline();
  showCollectives();
}
