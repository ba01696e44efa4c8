// Tensors drawn as tiles, and a card for each kind of variable.

// Where a shard begins, as a part of its dimension. It is `Split::bound` in sharding/layout.h.
function shardStart(cut, size, shard) {
  const shards = numShards(cut.axes);
  if (size <= 0) return shard / shards;
  return (Math.ceil((Math.floor(size / cut.unit) * shard) / shards) * cut.unit) / size;
}

// One side of a picture, cut by each of `cuts` in turn. Past `limit`, a band stands for many shards.
function bands(shape, cuts, limit) {
  let all = [{ start: 0, length: 1, offset: 0, places: [], isOneShard: true }];
  for (const cut of cuts) {
    const shards = numShards(cut.axes);
    const size = shape[cut.dimension];
    const count = Math.max(1, Math.min(shards, Math.floor(limit / all.length)));
    all = all.flatMap((outer) =>
      range(count).map((i) => {
        const [shard, next] = [i, i + 1].map((at) => Math.floor((at * shards) / count));
        const [from, to, end] = [shard, shard + 1, next].map((at) => shardStart(cut, size, at));
        const place =
          size < 0
            ? `shard ${shard} of ${shards}`
            : `${Math.round(from * size)}:${Math.round(to * size)}`;
        return {
          start: outer.start + outer.length * from,
          length: outer.length * (end - from),
          offset: outer.offset + deviceOffset(cut.axes, shard),
          isOneShard: outer.isOneShard && count === shards,
          places: [...outer.places, [cut.dimension, place]],
        };
      }),
    );
  }
  return all.filter((band) => band.length > 0);
}

function tilesOf(shape, layout) {
  const hasRows = shape.length > 1 && (layout.cuts.length > 1 || layout.cuts[0]?.dimension === 0);
  const [down, across] = hasRows
    ? [layout.cuts.slice(0, 1), layout.cuts.slice(1)]
    : [[], layout.cuts];
  const rows = bands(shape, down, across.length > 0 ? 8 : 16);
  const columns = bands(shape, across, down.length > 0 ? 16 : 32);
  return rows.flatMap((row) =>
    columns.map((column) => {
      const places = new Map([...row.places, ...column.places]);
      const slice = shape.map((_, d) => places.get(d) ?? ":").join(", ");
      return {
        row,
        column,
        slice,
        device: row.offset + column.offset,
        isOneShard: row.isOneShard && column.isOneShard,
      };
    }),
  );
}

function devicesText(first, copies, limit) {
  const listed = copies
    .slice(0, limit)
    .map((offset) => first + offset)
    .join(", ");
  return copies.length > limit ? `${listed}, …` : listed;
}

// `copies` has what each copy adds to the number of a tile's first device.
function tilePicture(tensor, copies) {
  const shape = tensor.shape ?? [];
  const tiles = tilesOf(shape, layoutOf(tensor));
  const sheets = Math.min(copies.length, tiles.length > 32 ? 2 : tiles.length > 8 ? 4 : 8);
  const step = Math.min(8, 21 / Math.max(sheets - 1, 1));
  const depth = step * (sheets - 1);
  const width = shape.length === 0 ? 70 : 200 - depth;
  const height = shape.length < 2 ? 28 : 92 - depth;
  const top = (92 - height + depth) / 2;
  const box = ({ row, column }, sheet) => ({
    x: column.start * width + sheet * step,
    y: top + row.start * height - sheet * step,
    width: column.length * width,
    height: row.length * height,
  });
  const rectangle = (tile, sheet) => {
    const copy = copies[Math.round((sheet * (copies.length - 1)) / Math.max(sheets - 1, 1))];
    return svg(
      "rect",
      { ...box(tile, sheet), fill: deviceColour(tile.device + copy) },
      sheet === 0 &&
        svg(
          "title",
          {},
          `[${tile.slice}] on device ${devicesText(tile.device, copies, 8)}`,
          !tile.isOneShard && ", and the shards that follow it",
        ),
    );
  };
  const label = (tile) => {
    const { x, y, width: room, height: headroom } = box(tile, 0);
    const texts = [
      copies.length === numDevices && numDevices > 2 ? `all ${numberText(numDevices)}` : null,
      ...[4, 2, 1].map((limit) => devicesText(tile.device, copies, limit)),
    ];
    const text = texts.find((each) => each && 5.6 * each.length + 3 < room);
    return text && headroom >= 11 && svg("text", { x: x + room / 2, y: y + headroom / 2 }, text);
  };
  return svg(
    "svg",
    {
      class: tiles.length > 16 ? "tiles fine" : "tiles",
      viewBox: "0 0 200 92",
      "aria-hidden": true,
    },
    range(sheets)
      .reverse()
      .map((sheet) => tiles.map((tile) => rectangle(tile, sheet))),
    tiles.filter((tile) => tile.isOneShard).map(label),
  );
}

function copiesOf(index) {
  if (report.variables[index]?.first_device_only) return [0];
  const stage = report.variables[index]?.stage ?? null;
  const used = splitAxes(layoutOf(report.tensors[index]));
  if (stage !== null) used.push(report.pipeline);
  const first = stage === null ? 0 : deviceOffset([report.pipeline], stage);
  const others = splittingAxes.filter((name) => !used.includes(name));
  return range(numShards(others)).map((place) => first + deviceOffset(others, place));
}

function shardsText(index) {
  const shards = numShards(splitAxes(layoutOf(report.tensors[index])));
  const stage = report.variables[index]?.stage ?? null;
  if (shards > 1) return `in ${counted(shards, "shard")}${stage === null ? "" : ` on stage ${stage}`}`;
  if (stage !== null) return `whole on stage ${stage}`;
  if (report.pipeline && !report.variables[index]) return "whole on each device that has it";
  return copiesOf(index).length === 1 ? "only on the first device" : "replicated on every device";
}

function lookOf(variable) {
  const { shape, type, layout } = report.tensors[variable.tensor];
  return JSON.stringify([shape, type, layout, variable.first_device_only, variable.stage]);
}

function variableCard(variables) {
  const families = groupBy(variables, (variable) => withoutNumbers(variable.name));
  // A weight goes before its optimizer's slots, which have longer names.
  families.sort((a, b) => a[0].name.length - b[0].name.length);
  const { tensor: index, bytes } = families[0][0];
  const others = variables.length - families[0].length;
  const names = families
    .slice(0, 12)
    .map((family) => commonName(family.map((variable) => variable.name)));
  return html(
    "button",
    { class: "card", title: names.join("\n"), onclick: () => explain(index) },
    span(
      "",
      span("name", names[0]),
      families[0].length > 1 && span("count", `× ${numberText(families[0].length)}`),
      " ",
      others > 0 && span("count", `and ${numberText(others)} alike`),
    ),
    tilePicture(report.tensors[index], copiesOf(index)),
    shapeView(report.tensors[index]),
    small(bytes > 0 && `${bytesText(bytes)}, `, shardsText(index)),
  );
}

function showVariables() {
  const matches = matcher(byId("variable-search").value);
  const groups = groupBy(
    report.variables.filter((variable) => matches(variable.name)),
    lookOf,
  );
  groups.sort((a, b) => b[0].bytes * b.length - a[0].bytes * a.length);
  const none =
    report.variables.length > 0 ? "No variable has such a name." : "The model has no variables.";
  fill(byId("variable-cards"), groups.length > 0 ? paged(groups, variableCard, 10) : quiet(none));
}
