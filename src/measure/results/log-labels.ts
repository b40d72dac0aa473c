// What launchers, loggers and containers put before each line. Its form is learnt from the line that heads a table.
import { usageError } from "../../core/error";

/** What a label may say of the time, which never tells one process from another. */
const TIME = /\d{4}[-/]\d\d[-/]\d\d|\d+(?::\d\d){2}(?:[.,]\d+)?|(?<![\d.])\d+\.\d+(?![\d.])|\d+(?=m?s\b)/;
const TOKEN = new RegExp(`(${TIME.source})|(\\d+)|[^\\s\\d]+`, "g");
const MAX_FORMS = 1024;

interface Split {
  /** The same for all the lines of one process. */
  readonly writer: string;
  readonly label: string;
  readonly text: string;
}

/** Matches the labels that differ from this one only in their numbers, and captures those that are not times. */
function formOf(label: string): string {
  const parts = Array.from(label.matchAll(TOKEN), ([text, time, number]) => {
    if (time) return `(?:${TIME.source}|\\d+)(?!\\d)`;
    return number ? "(\\d+)(?!\\d)" : RegExp.escape(text);
  });
  return `^\\s*${parts.join("\\s*")}`;
}

/** Matches the labels that have this one's punctuation. */
function looseFormOf(label: string): string {
  const parts = Array.from(label.matchAll(/(\w+)|\S/g), ([text, word]) => (word ? "\\w+\\b" : RegExp.escape(text)));
  return `^\\s*${parts.join("\\s*")}`;
}

/** `headingAt` says where in a line a table's heading starts, or gives -1. */
export function splitLabels(lines: readonly string[], headingAt: (line: string) => number): Split[] {
  const found = new Set(lines.map((line) => line.slice(0, Math.max(0, headingAt(line))).trim()).filter(Boolean));
  const labels = [...found].sort((a, b) => b.length - a.length);
  const sources = new Set(labels.map(formOf));
  if (sources.size > MAX_FORMS) throw usageError(`A log may have ${MAX_FORMS} kinds of label. Split this one.`);
  const splits = lines.map((text): Split => ({ writer: "", label: "", text }));
  for (const source of sources) {
    const matches = matchesOf(source, lines).filter(({ at }) => !splits[at]!.label);
    if (matches.length === 0) continue;
    const ranks = [...matches[0]!.numbers.keys()].filter((field) => !onlyRises(matches, field));
    for (const { at, label, numbers } of matches) {
      const writer = [source, ...ranks.map((field) => numbers[field])].join();
      splits[at] = { writer, label: label.trim(), text: lines[at]!.slice(label.length) };
    }
  }
  // Words may change too, such as a day's name or a logger's level. Such a line goes with the one before it.
  for (const source of new Set(labels.filter((label) => /[^\w\s]/.test(label)).map(looseFormOf))) {
    const matches = matchesOf(source, lines);
    let writer = splits[matches.find(({ at }) => splits[at]!.label)?.at ?? -1]?.writer ?? source;
    for (const { at, label } of matches) {
      if (splits[at]!.label) writer = splits[at]!.writer;
      else splits[at] = { writer, label, text: lines[at]!.slice(label.length) };
    }
  }
  return splits;
}

/** None unless several stand before a comment or a number: a sentence that quotes a heading is no label. */
function matchesOf(source: string, lines: readonly string[]): { at: number; label: string; numbers: string[] }[] {
  const form = new RegExp(source);
  const matches = lines.flatMap((line, at) => {
    const [label, ...numbers] = form.exec(line) ?? [];
    return label ? { at, label, numbers } : [];
  });
  return matches.filter(({ at, label }) => /^\s*(#|\d)/.test(lines[at]!.slice(label.length))).length > 1 ? matches : [];
}

/** Such a number counts lines or seconds. If it is a rank, then the ranks printed in turn, and need not be told apart. */
function onlyRises(labels: readonly { readonly numbers: readonly string[] }[], field: number): boolean {
  const last = new Map<string, number>();
  return labels.every(({ numbers }) => {
    const [before, number] = [numbers.slice(0, field).join(), Number(numbers[field])];
    return number >= (last.get(before) ?? 0) && last.set(before, number);
  });
}
