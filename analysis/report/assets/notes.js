// The dialog that explains a measure or a value. It opens by click, tap or keyboard.

const dialog = find("dialog");
const EXPLANATIONS = new Map(
  findAll("#measures [data-explains]").map((e) => [e.dataset.explains, e]),
);

// A copy of the measure's entry in the section "Measures".
function explanationOf(measure) {
  const entry = EXPLANATIONS.get(measure);
  if (!entry) return element("p", { className: "hint" }, "This measure has no description here.");
  const sentence = element("p", {}, find(".meaning", entry).textContent);
  return element("div", {}, sentence, find(".explanation", entry).cloneNode(true));
}

function showDialog(title, ...parts) {
  find("h2", dialog).textContent = title;
  find(".body", dialog).replaceChildren(...parts.filter(Boolean));
  if (!dialog.open) dialog.showModal();
  find(".close", dialog).focus();
}

function showMeasure(measure) {
  const series = MEASURED.find((each) => each.measure === measure);
  const plot = () => {
    dialog.close();
    document.dispatchEvent(new CustomEvent("explore", { detail: series }));
  };
  showDialog(
    measure,
    explanationOf(measure),
    series && DATA.opening && button("action", plot, "Plot it"),
  );
}

function measureButton(measure, label = measure) {
  const made = button("term", () => showMeasure(measure), label);
  made.ariaHasPopup = "dialog";
  return made;
}

// What the summary says of one measure in one run.
function showCell(cell) {
  const paragraph = (text, className = "") => text && element("p", { className }, text);
  showDialog(
    `${cell.series.label}: ${cellText(cell)}`,
    paragraph(settingsOf(KEYS, cell.run).join(", "), "hint"),
    ...meaningsOf(cell.marks).map((meaning) => paragraph(meaning)),
    paragraph(cell.note),
    paragraph(
      cell.level && `On shuffled data it reads ${cell.level}${cell.p && ` (p = ${cell.p})`}.`,
    ),
    paragraph(cell.seeds && `From ${counted(cell.seeds, "seed")}.`, "hint"),
    element("p", {}, measureButton(cell.series.measure, `What is ${cell.series.measure}?`)),
  );
}

find(".close", dialog).onclick = () => dialog.close();
// A click on the backdrop has the dialog itself as its target.
dialog.onclick = (event) => event.target === dialog && dialog.close();
for (const term of findAll("button[data-measure]"))
  term.onclick = () => showMeasure(term.dataset.measure);
