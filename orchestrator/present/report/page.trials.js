// The table of trials: unpacks what packing.py wrote, and draws, sorts and filters it. Users' text is only ever set as text.
"use strict";

const PAGE_ROWS = 200;
const LONGEST_CELL = 60; // characters; a longer one is folded

function dataOf(element) {
  return JSON.parse(element.querySelector("script").textContent);
}

async function unpack(column) {
  let data = column.data;
  if (typeof data === "string") {
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  }
  if (!data) return;
  column.values = column.kind === "number" ? data.values.map((value) => value && Number(value)) : data.values;
  column.indexAt = data.at ? (row) => data.at[row] : data.values.length === 1 ? () => 0 : (row) => row;
  column.valueAt = (row) => column.values[column.indexAt(row)];
}

function fill(cell, text) {
  if (text.length <= LONGEST_CELL && !text.includes("\n")) return cell.append(text);
  const details = cell.appendChild(document.createElement("details"));
  details.appendChild(document.createElement("summary")).textContent = text.slice(0, 2 * LONGEST_CELL);
  details.appendChild(document.createElement("pre")).textContent = text;
}

async function setUpTrials(root) {
  if (!root) return;
  const table = dataOf(root);
  await Promise.all([...table.shown, ...table.columns].map(unpack));
  const [input, output, head, body, more] = ["input", "output", "thead tr", "tbody", ".more"].map((selector) =>
    root.querySelector(selector),
  );
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = Array.from({ length: table.count }, (_, row) => row);
  let limit = PAGE_ROWS;

  function find() {
    try {
      const found = filtered(rows, input.value, table);
      const [some, all, total] = [found.length, table.count, table.total].map((count) => count.toLocaleString("en"));
      const cut = all === total ? "" : `. The page has room for only these of the ${total}; vramsweep show has all.`;
      return { found, said: `${some} of ${all} trials${cut}` };
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      return { found: [], said: error.message, refused: true };
    }
  }

  function draw() {
    const { found, said, refused } = find();
    body.replaceChildren();
    for (const row of found.slice(0, limit)) {
      const line = body.insertRow();
      for (const column of table.shown) {
        const cell = line.insertCell();
        fill(cell, column.valueAt(row));
        cell.className = column.numeric ? "number" : "";
        if (column.name === "status") cell.dataset.status = column.valueAt(row);
      }
    }
    output.textContent = said;
    output.className = refused ? "refused" : "";
    more.hidden = found.length <= limit;
  }

  function sort(column, header) {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of head.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const value = (column.numeric ? table.columns.find((stored) => stored.name === column.name) : column).valueAt;
    const absent = (row) => [null, "-", NaN].includes(value(row));
    const compare = column.numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
    rows.sort((a, b) => (absent(a) || absent(b) ? absent(a) - absent(b) : sign * compare(value(a), value(b))));
    draw();
  }

  for (const column of table.shown) {
    const header = head.appendChild(document.createElement("th"));
    header.className = column.numeric ? "number" : column.name === "status" ? "status" : "";
    header.appendChild(document.createElement("button")).textContent = column.header;
    header.addEventListener("click", () => sort(column, header));
  }
  input.addEventListener("input", () => {
    limit = PAGE_ROWS;
    draw();
  });
  more.addEventListener("click", () => {
    limit += 5 * PAGE_ROWS;
    draw();
  });
  draw();
}
