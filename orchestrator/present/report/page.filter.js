// Reads the filter of the trials. A condition means what it does to `show --where` (analysis/selection.py), and
// tests/test_report_page.py holds the two to the same rows. Any other word may be a part of any cell.
"use strict";

const CONDITION = /^([^=!<>]+?) *(==?|!=|[<>]=?) *(.*)$/s;
const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const SHORT_COUNT = /^(\d+(?:\.\d+)?)([kKM])$/;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

class Refusal extends Error {}

function unquoted(text) {
  return /^(['"]).*\1$/s.test(text) && text.length > 1 ? text.slice(1, -1) : text;
}

// The conditions and the words of a filter. As in a shell, quotes keep spaces, and so do brackets.
function termsOf(filter) {
  const tight = filter.replace(/'[^']*'|"[^"]*"|\s*([=!<>]=?)\s*/g, (quoted, sign) => sign ?? quoted);
  const terms = [];
  for (const word of tight.match(/(?:'[^']*'|"[^"]*"|\[[^\]]*\]|\S)+/g) ?? []) {
    const isUnit = /^([kmgt]i?b|b|[um]?s)$/i.test(word) && /[=<>].*\d$/.test(terms.at(-1) ?? "");
    if (isUnit) terms.push(`${terms.pop()} ${word}`);
    else if (word !== "--where") terms.push(unquoted(word));
  }
  return terms;
}

function amountOf(text, column, spellings) {
  const size = /^([\d.]+)\s*(?:([kmgt])(i?))?(b?)$/i.exec(text);
  if (size && (column.unit === "bytes" || (!column.unit && size[2] && size[4]))) {
    return Math.floor(size[1] * (size[3] ? 1024 : 1000) ** (size[2] ? "kmgt".indexOf(size[2].toLowerCase()) + 1 : 0));
  }
  const short = SHORT_COUNT.exec(text);
  if (short && (column.counts || column.size)) return short[1] * (short[2] === "M" ? 2 ** 20 : 2 ** 10);
  const time = /(\d+\.?\d*|\.\d+) *([a-z]+) */g;
  const times = [...text.toLowerCase().matchAll(time)];
  const mayBeTime = column.unit === "seconds" || !(column.unit || column.name.endsWith("_per_s") || /m$/i.test(text));
  const isTime = !text.toLowerCase().replace(time, "") && times.every((each) => Object.hasOwn(spellings.seconds, each[2]));
  if (mayBeTime && isTime) {
    return Number(times.reduce((sum, each) => sum + each[1] * spellings.seconds[each[2]], 0).toPrecision(15));
  }
  if (/^(true|false)$/i.test(text)) return Number(/true/i.test(text));
  if (/^[-+]?\.?inf$/i.test(text)) return text.startsWith("-") ? -Infinity : Infinity;
  if (DECIMAL.test(text.replaceAll("_", ""))) return Number(text.replaceAll("_", ""));
  const example = { bytes: "a size such as 8GiB", seconds: "a time such as 250ms" }[column.unit];
  throw new Refusal(`${column.name}: '${text}' is not ${example ?? "a number"}`);
}

// The value of a column of words that this spelling stands for: bf16 for bfloat16.
function choiceOf(text, choices, aliases) {
  const plain = (word) => word.toLowerCase().replace(/[-_ ]|^torch\./g, "");
  const spelt = (name) => (Object.hasOwn(aliases, name) ? aliases[name] : []);
  const word = plain(text);
  return (
    choices.find((choice) => choice === text) ??
    choices.find((choice) => plain(choice) === word || spelt(choice).includes(word)) ??
    choices.find((choice) => spelt(word).includes(choice))
  );
}

function itemsOf(list) {
  return list.replace(/^\[|\]$/g, "").split(",").map((item) => unquoted(item.trim())).join("\n");
}

// Whether a stored value is the one that was typed, judging by what the column holds.
function testOf(typed, column, spellings) {
  const text = unquoted(typed);
  if (text === typed && /^(null|~)$/i.test(text)) return (value) => value === null;
  if (column.kind === "flag") {
    if (!Object.hasOwn(spellings.flags, text.toLowerCase())) throw new Refusal(`${column.name}: '${text}' is not true or false`);
    return (value) => value === spellings.flags[text.toLowerCase()];
  }
  if (column.kind === "number") {
    const ends = column.counts && text.includes("..") ? text.split("..") : [text, text];
    const [low, high] = ends.map((end) => amountOf(end.trim(), column, spellings));
    if (high < low) throw new Refusal(`${column.name}: the range ${text} runs backwards`);
    return (value) => value !== null && low <= value && value <= high;
  }
  if (column.kind === "list") return (value) => value !== null && itemsOf(value) === itemsOf(text);
  if (["trial_id", "row_id"].includes(column.name)) return (value) => value.startsWith(text);
  const choice = choiceOf(text, column.values.filter((value) => typeof value === "string"), spellings.choices);
  return (value) => value === choice;
}

// `env.NAME` reaches into a mapping, which is stored as JSON.
function inside(column, name, key) {
  const values = column.values.map((text) => {
    try {
      return JSON.parse(text)[key] ?? null;
    } catch {
      return null;
    }
  });
  const kinds = new Set(values.filter((value) => value !== null).map((value) => typeof value));
  const kind = (kinds.size === 1 && { number: "number", boolean: "flag" }[[...kinds][0]]) || (kinds.size ? "text" : "empty");
  const counts = kind === "number" && values.every((value) => Number.isInteger(value ?? 0));
  return { ...column, name, values, kind, counts };
}

function columnNamed(word, { columns, shown }) {
  const named = (name) =>
    columns.find((column) => column.name === name) ??
    columns.find((column) => column.header === name) ??
    columns.find((column) => column.name === shown.find((each) => each.header === name)?.name);
  const [outer, ...path] = word.split(".");
  const whole = named(word) ?? named(word.replaceAll("-", "_"));
  const column = whole ?? (path.length ? named(outer) : undefined);
  if (!column) throw new Refusal(`there is no column '${word}'`);
  if (!column.values) throw new Refusal(`${column.name} is too large to be in this page; use vramsweep show --where`);
  return whole ?? inside(column, word, path.join("."));
}

// A test of a row's number. Each distinct value is judged once.
function rowTestOf(term, table) {
  const rowsWhere = (column, meets) => {
    const verdicts = column.values.map(meets);
    return (row) => verdicts[column.indexAt(row)];
  };
  const [, word, sign, text] = CONDITION.exec(term) ?? [];
  if (!sign) {
    const has = (cell) => cell.toLowerCase().includes(term.toLowerCase());
    const tests = table.shown.map((column) => rowsWhere(column, has));
    return (row) => tests.some((passes) => passes(row));
  }
  const column = columnNamed(word, table);
  if (!text) throw new Refusal(`${column.name}: has no value`);
  if (Object.hasOwn(ORDERS, sign)) {
    if (!["number", "flag", "empty"].includes(column.kind)) {
      throw new Refusal(`${column.name}: is not a number, so it takes only = and !=`);
    }
    const bound = amountOf(text, column, table.spellings);
    return rowsWhere(column, (value) => value !== null && ORDERS[sign](value, bound));
  }
  const pieces = text.match(/(?:'[^']*'|"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[^,])+/g) ?? [];
  if (column.kind === "number" && /(^|,)\d{1,3},0\d\d/.test(text)) {
    throw new Refusal(`${column.name}: a comma separates values; write the number without it`);
  }
  const tests = pieces.map((piece) => testOf(piece.trim(), column, table.spellings));
  return rowsWhere(column, (value) => tests.some((passes) => passes(value)) !== (sign === "!="));
}

// The rows that meet the whole filter. It throws a Refusal that says what is wrong with it.
function filtered(rows, filter, table) {
  const terms = termsOf(filter);
  // A stored value may have spaces, as NVIDIA L4 does, and need not be quoted.
  for (let at = 0; at < terms.length; at++) {
    const [, word, , text] = CONDITION.exec(terms[at]) ?? [];
    const values = word ? columnNamed(word, table).values : [];
    for (let end = terms.length; end > at + 1; end--) {
      if (values.includes([text, ...terms.slice(at + 1, end)].join(" "))) {
        terms.splice(at, end - at, terms.slice(at, end).join(" "));
        break;
      }
    }
  }
  const tests = terms.map((term) => rowTestOf(term, table));
  return rows.filter((row) => tests.every((passes) => passes(row)));
}
