// Making elements, and getting text and files out of the page. No text is ever parsed as HTML.

const find = (selector, root = document) => root.querySelector(selector);
const findAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const range = (count) => Array.from({ length: count }, (_, place) => place);
const distinct = (items) => [...new Set(items)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Children that are strings become text, and falsy ones are left out.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, onclick, ...children) {
  return element("button", { type: "button", className, onclick }, ...children);
}

function labelled(title, control) {
  return element("label", {}, element("span", {}, title), control);
}

function groupBy(items, nameOf) {
  const groups = new Map();
  for (const item of items) {
    const name = nameOf(item);
    if (groups.has(name)) groups.get(name).push(item);
    else groups.set(name, [item]);
  }
  return groups;
}

function save(name, href) {
  element("a", { download: name, href }).click();
}

// As in gapscope's CSV files, text that a spreadsheet would run gets a leading apostrophe.
function sheet(rows, separator) {
  const field = (value) => {
    let text = Number.isNaN(value) ? "" : String(value);
    if (/^[=+\-@\t\r]/.test(text) && !/^[+-][\d.]+(e[+-]?\d+)?$/.test(text)) text = `'${text}`;
    return /["\r\n]/.test(text) || text.includes(separator)
      ? `"${text.replaceAll('"', '""')}"`
      : text;
  };
  return rows.map((row) => `${row.map(field).join(separator)}\n`).join("");
}

function saveSheet(name, rows) {
  const url = URL.createObjectURL(new Blob([sheet(rows, ",")], { type: "text/csv;charset=utf-8" }));
  save(`${name}.csv`, url);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function copyButton(textOf) {
  const made = button("action copy", copy, "Copy");
  made.ariaLive = "polite";
  async function copy() {
    try {
      await navigator.clipboard.writeText(textOf());
      made.textContent = "Copied";
    } catch {
      made.textContent = "Clipboard blocked";
    }
    setTimeout(() => (made.textContent = "Copy"), 2000);
  }
  return made;
}

// A command of gapscope on this study, quoted for a POSIX shell.
function commandLine(name, words) {
  const quote = (word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
  return ["gapscope", name, document.body.dataset.folder, ...words].map(quote).join(" ");
}

function commandBox(purpose, command) {
  const box = element("div", { className: "command" }, element("code", {}, command));
  box.append(copyButton(() => command));
  return [element("p", { className: "hint" }, purpose), box];
}
