// Draws the page, and wires its controls.

function showSignature() {
  indexNodes();
  showOverview();
  showStep();
  selectDevice(fullestDevice());
  showDevicePeaks();
  showTensorsAtPeak();
  showReplicatedOps();
  showTensors();
}

function onKey(event) {
  if (event.key === "Escape") closeExplanation();
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  goTo("tensors");
  byId("tensor-search").focus({ preventScroll: true });
}

function wireControls() {
  // Not links: in a notebook's frame, one to "#memory" would load the notebook.
  fill(
    byId("nav"),
    [...document.querySelectorAll("section:not([hidden])")].map((section) =>
      html(
        "button",
        { onclick: () => goTo(section.id) },
        section.querySelector("h2")?.textContent ?? "Overview",
      ),
    ),
  );
  fill(
    byId("signature"),
    report.signatures.map(({ key }) => html("option", {}, key)),
  );
  byId("signature").selectedIndex = state.signature;
  byId("signature-choice").hidden = report.signatures.length < 2;
  byId("signature").addEventListener("change", ({ target }) => {
    state.signature = target.selectedIndex;
    showSignature();
  });
  byId("device").max = numDevices - 1;
  byId("device").addEventListener("input", ({ target }) => {
    if (report.devices[target.valueAsNumber]) selectDevice(target.valueAsNumber);
  });
  byId("variable-search").addEventListener("input", showVariables);
  byId("tensor-search").addEventListener("input", showTensors);
  byId("tensor-filter").addEventListener("change", showTensors);
  document.addEventListener("keydown", onKey);
  window.addEventListener("resize", showTimeline);
  window.addEventListener("resize", showStageTimeline);
}

// It opens on the signature that takes longest: the training step, if there is one.
state.signature = indexOfMost(report.signatures.map(callSeconds));
document.title = `${report.model}: graphshard plan`;
dropEmptySections();
wireControls();
showCompared();
showMesh();
showVariables();
showSignature();
