// Damaged copies of a valid input, for the property tests of readers.
import * as fc from "fast-check";

const NUMBERS = [0, -1, 1, 2, 7, 0.5, 513, 4096, 65_536, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 1e308, 5e-324];
const NAMES = ["", "__proto__", "constructor", "toString", "\0", "\ud800", "x".repeat(5000)];
const MARKS = [..." \t\n\r\"'<>/{}[],:=#-.\\", "```", "//", "/*", "<!--", "&#0;", "\x1b[4m", "\ufeff", "NaN", "1e999"];
const LOG_WORDS = ["null", "N/A", "time", "0: ", "[1,0]<stdout>:", "9".repeat(400)];

const splice = (text, at, length, insert) => {
  const start = at % (text.length + 1);
  return text.slice(0, start) + insert + text.slice(start + length);
};

/** Replaces one of the matches of a pattern. `change` gets that match and all of them. */
function atMatch(text, pattern, which, change) {
  const all = [...text.matchAll(pattern)];
  const match = all[which % all.length];
  if (!match) return text;
  const texts = all.map(([each]) => each);
  return splice(text, match.index, match[0].length, change(match[0], texts));
}

const where = fc.noBias(fc.nat());
const word = fc.oneof(fc.constantFrom(...MARKS, ...NAMES, ...LOG_WORDS), fc.string({ unit: "binary" }));

const TEXT_EDITS = {
  overwrite: (text, { at, other, word }) => splice(text, at, other % 30, word),
  cutOff: (text, { at }) => splice(text, at, text.length, ""),
  number: (text, { at, other }) => atMatch(text, /\d+(\.\d+)?/g, at, () => NUMBERS[other % NUMBERS.length]),
  rename: (text, { at, word }) => atMatch(text, /[\w-]+/g, at, () => word),
  borrowWord: (text, { at, other }) => atMatch(text, /[\w:.-]+/g, at, (_, all) => all[other % all.length]),
  borrowLine: (text, { at, other }) => atMatch(text, /.*\n/g, at, (line, all) => line + all[other % all.length]),
  dropLine: (text, { at }) => atMatch(text, /.*\n/g, at, () => ""),
};

export function mangledText(sources) {
  const edit = fc.record({ name: fc.constantFrom(...Object.keys(TEXT_EDITS)), at: where, other: where, word });
  return fc
    .tuple(fc.constantFrom(...sources), fc.array(edit, { minLength: 1, maxLength: 3 }))
    .map(([source, edits]) => edits.reduce((text, edit) => TEXT_EDITS[edit.name](text, edit), source));
}

/** Text with a piece that is repeated until a reader that backtracks, or that recurses, would not come back. */
export function stretchedText(sources, bytes = 500_000) {
  const piece = fc.oneof(fc.constantFrom(...MARKS, "0", "a", "<a>", '{"a":'), fc.integer({ min: 1, max: 60 }));
  return fc.tuple(fc.constantFrom(...sources), fc.oneof(fc.constant(0), where), piece).map(([source, at, given]) => {
    const start = at % source.length;
    const repeated = typeof given === "string" ? given : source.slice(start, start + given);
    return splice(source, start, 0, repeated.repeat(bytes / repeated.length));
  });
}

/** Every [holder, key] within a value. */
const placesIn = (value) =>
  Object.entries(value ?? {}).flatMap(([key, item]) => [
    [value, key],
    ...(typeof item === "object" ? placesIn(item) : []),
  ]);

/** JSON that still parses, with some values replaced, removed or taken from elsewhere in it. */
export function mangledJson(sources) {
  const value = fc.oneof(
    { arbitrary: fc.constantFrom(...NUMBERS), weight: 4 },
    fc.constantFrom(...NAMES, null, true, [], {}, [[]], [null], { toString: 1 }),
    fc.jsonValue({ maxDepth: 2 }),
  );
  const edit = fc.record({ name: fc.constantFrom("set", "set", "remove", "borrow"), at: where, other: where, value });
  const apply = (text, { name, at, other, value }) => {
    const data = JSON.parse(text);
    const places = placesIn(data);
    if (places.length === 0) return text;
    const [holder, key] = places[at % places.length];
    const alike = places.map(([h, k]) => h[k]).filter((item) => typeof item === typeof holder[key]);
    if (name === "remove" && Array.isArray(holder)) holder.splice(Number(key), 1);
    else holder[key] = structuredClone({ set: value, borrow: alike[other % alike.length] }[name]);
    return JSON.stringify(data);
  };
  return fc
    .tuple(fc.constantFrom(...sources), fc.array(edit, { minLength: 1, maxLength: 3 }))
    .map(([source, edits]) => edits.reduce(apply, source));
}
