// Fills the page's sections. What lies in a closed part is made when that is opened.

function whenShown(root, make) {
  const part = root?.closest("details");
  if (part && !part.open) part.addEventListener("toggle", () => make(root), { once: true });
  else if (root) make(root);
}

if (DATA.opening) {
  openingPlot(find("#answer figure"));
  openingTable(find("#overview"));
  new Explorer(find("#explore"));
  runTable(find("#runs"), find("#results .commands"));
}
whenShown(find("#values"), valueTable);
for (const name of Object.keys(DATA.tables)) sideTable(find(`[data-table=${name}]`), name);

for (const box of findAll(".command:not(:has(button))"))
  box.append(copyButton(() => find("code", box).textContent));
for (const figure of findAll("#figures figure")) {
  const saveFigure = () => save(figure.dataset.file, find("img", figure).src);
  const fit = button("action narrow", toggleFit, "Fit to screen");
  function toggleFit() {
    fit.textContent = figure.classList.toggle("whole") ? "Enlarge" : "Fit to screen";
  }
  const actions = [fit, button("action png", saveFigure, "Save PNG")];
  figure.append(element("div", { className: "actions" }, ...actions));
}

// Paper has nothing to click, so the parts that are meant for it open while it is printed.
let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = findAll("details.print:not([open])");
  for (const part of openedForPrint) part.open = true;
});
addEventListener("afterprint", () => openedForPrint.forEach((part) => (part.open = false)));
