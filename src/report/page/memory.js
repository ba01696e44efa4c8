// Memory over one call, and at its peak.

const fullestDevice = () => indexOfMost(signature().peak_bytes);

// Round values from 0 to `top`, in whole powers of `base`.
function ticks(top, base, count) {
  const unit = base ** Math.floor(Math.log(top) / Math.log(base));
  const rough = top / unit / count;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * decade >= rough) * decade * unit;
  return range(Math.floor(top / step) + 1).map((i) => i * step);
}

function timelineScales(held) {
  const peak = held + most(signature().timeline, (moment) => moment.live_bytes);
  const limit = report.hardware.memory_bytes;
  const showsLimit = limit > 0 && limit < 2 * peak;
  const top = Math.max(1.06 * Math.max(peak, showsLimit ? limit : 0), 8);
  const end = callSeconds() || 1;
  const width = Math.max(byId("timeline").clientWidth, 240);
  const [left, right, bottom] = [58, width - 4, 132];
  return {
    top,
    end,
    width,
    left,
    right,
    limit: showsLimit && limit,
    x: (seconds) => left + ((right - left) * seconds) / end,
    y: (bytes) => bottom - ((bottom - 4) * bytes) / top,
  };
}

function timelineAxes({ top, end, left, right, x, y }) {
  const times = ticks(end, 1000, Math.floor((right - left) / 70)).filter(
    (at) => x(at) < right - 22,
  );
  return [
    ticks(top, 1024, 5).map((bytes) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(bytes), y2: y(bytes) }),
      svg("text", { x: left - 6, y: y(bytes) + 4, "text-anchor": "end" }, bytesText(bytes)),
    ]),
    times.map((at) =>
      svg("text", { x: x(at), y: y(0) + 15, "text-anchor": "middle" }, secondsText(at)),
    ),
  ];
}

function showTimeline() {
  const { timeline } = signature();
  // Only the fullest stage is followed through time.
  const isFollowed = stageOf(state.device) === stageOf(fullestDevice());
  const held = report.devices[isFollowed ? state.device : fullestDevice()].variable_bytes;
  const scales = timelineScales(held);
  const { width, left, right, limit, x, y } = scales;
  const outline = timeline
    .map((moment) => `H${x(moment.seconds)}V${y(held + moment.live_bytes)}`)
    .join("");
  const cursor = svg("line", { class: "cursor", y1: 0, y2: y(0) });
  const readout = html("p", { class: "readout", role: "status" });
  const peak = indexOfMost(timeline.map((moment) => moment.live_bytes));
  let shown = peak;
  const pointAt = (index) => {
    shown = Math.min(Math.max(index, 0), timeline.length - 1);
    const { seconds, live_bytes: live, node } = timeline[shown];
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(seconds));
    fill(
      readout,
      html("b", {}, shown === peak && "Peak: ", bytesText(held + live)),
      ` after ${secondsText(seconds)}`,
      node && [", at ", span("name", node)],
    );
  };
  const chart = svg(
    "svg",
    {
      class: "chart",
      width,
      height: 152,
      tabindex: 0,
      role: "img",
      "aria-label": "Memory over one call. The left and right keys move through it.",
      onpointermove: ({ offsetX }) =>
        pointAt(timeline.findLastIndex((moment) => x(moment.seconds) <= offsetX)),
      onpointerleave: () => pointAt(peak),
      onkeydown: ({ key }) => pointAt(shown + (key === "ArrowRight") - (key === "ArrowLeft")),
    },
    timelineAxes(scales),
    svg("path", { class: "area held", d: `M${left} ${y(0)}V${y(held)}H${right}V${y(0)}Z` }),
    svg("path", { class: "area work", d: `M${left} ${y(held)}${outline}H${right}V${y(held)}Z` }),
    limit > 0 && svg("line", { class: "limit", x1: left, x2: right, y1: y(limit), y2: y(limit) }),
    cursor,
  );
  fill(
    byId("timeline"),
    !isFollowed &&
      quiet(
        `It holds at most ${bytesText(signature().peak_bytes[state.device])}. `,
        `The chart shows the fullest stage, ${stageOf(fullestDevice())}.`,
      ),
    chart,
    readout,
    span(
      "legend",
      span("key held", `variables: ${bytesText(held)}`),
      span("key work", `tensors: up to ${bytesText(timeline[peak].live_bytes)}`),
      limit > 0 && span("key over", `the device's memory: ${bytesText(limit)}`),
    ),
  );
  pointAt(peak);
}

function showDevicePeaks() {
  const peaks = signature().peak_bytes;
  const highest = peaks[fullestDevice()];
  const isSmall = numDevices <= 8;
  const groups = groupBy(range(numDevices), (device) =>
    isSmall ? device : bytesText(peaks[device]),
  );
  if (!isSmall) groups.sort((a, b) => peaks[b[0]] - peaks[a[0]]);
  const row = ([device, ...alike]) => {
    const held = report.devices[device].variable_bytes;
    const onclick = () => {
      selectDevice(device);
      goTo("memory");
    };
    return html(
      "button",
      { class: "row device", onclick },
      span(
        "",
        deviceChip(device),
        alike.length > 0 && span("count", `+${numberText(alike.length)}`),
      ),
      bar(highest, ["held", held], ["work", peaks[device] - held]),
      span("number", bytesText(peaks[device])),
    );
  };
  const legend = span("legend", span("key held", "variables"), span("key work", "tensors"));
  fill(
    byId("device-peaks"),
    titles("device", [isSmall ? "Device" : "Devices alike", legend, "Peak"], 2),
    paged(groups, row, 8),
  );
}

function showTensorsAtPeak() {
  const { at_peak: live } = signature();
  const row = ({ node, bytes }) =>
    html(
      "div",
      { class: "row live" },
      node ? nodeLink(node) : span("quiet", "graphshard's own"),
      bar(live[0].bytes, ["work", bytes]),
      span("number", bytesText(bytes)),
    );
  fill(
    byId("at-peak"),
    titles("live", ["Largest tensors, by the node that makes them", "", "On a device"], 2),
    paged(live, row, 8),
  );
}
