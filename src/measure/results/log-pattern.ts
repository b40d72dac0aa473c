// Which collective a table of nccl-tests measured. Old versions do not say.
import { show, usageError } from "../../core/error";
import { busFactorOf, PATTERNS, type Pattern } from "../timing/patterns";
import { type LoadedRow, timingsOf } from "./loaded";

/** nccl-tests' programs. The oldest tables were of the first five. */
const KNOWN: readonly Pattern[] = [
  "all_reduce",
  "all_gather",
  "reduce_scatter",
  "broadcast",
  "reduce",
  "alltoall",
  "gather",
  "scatter",
  "sendrecv",
  "hypercube",
];

const TYPE_BYTES = new Map(
  ["int8 uint8 f8e4m3 f8e5m2 fp8_e4m3 fp8_e5m2", "half bfloat16", "int32 uint32 float", "int64 uint64 double"].flatMap(
    (names, power) => names.split(" ").map((name) => [name, 2 ** power] as const),
  ),
);

/** NaN for a type that nccl-tests does not have. */
export const bytesOfType = (type: string): number => TYPE_BYTES.get(type) ?? Number.NaN;

interface Evidence {
  readonly rows: readonly LoadedRow[];
  readonly ranks: number | undefined;
  /** The program's own name for itself. */
  readonly program: string | undefined;
  /** The program on a command line above the table, which may belong to something else. */
  readonly command?: string | undefined;
  /** The names of a log's columns, of which each collective once had its own. */
  readonly columns?: readonly string[] | undefined;
}

export function checkPattern(name: string): string {
  const pattern = String(name).replace(/_perf$/, "");
  if (KNOWN.includes(pattern as Pattern)) return pattern;
  throw usageError(`The pattern must be one of: ${KNOWN.join(", ")}, but got ${show(name)}.`);
}

const patternIn = (program: string | undefined): string | undefined => /(?:^|\/)(\w+?)_perf/.exec(program ?? "")?.[1];

/** `given` settles only what the table leaves open, so that one flag can serve a folder of different logs. */
export function identify(evidence: Evidence, given: string | undefined): { pattern: string; notes: string[] } {
  const named = patternIn(evidence.program);
  if (named) return { pattern: named, notes: [] };
  const fitting: string[] = KNOWN.filter((name) => fitsColumns(name, evidence) && fitsRows(name, evidence));
  const told = [patternIn(evidence.command), given].find((name) => name && fitting.includes(name));
  if (told) return { pattern: told, notes: [] };
  if (fitting.length === 0 && given)
    return { pattern: given, notes: [`Its figures fit no collective of nccl-tests. It is taken to be ${given}.`] };
  if (fitting.length === 0 || evidence.rows.length === 0)
    return { pattern: "unknown", notes: ["It does not name its collective. Say which it is with --pattern."] };
  const pattern = fitting.join(" or ");
  const advice = given ? `, and not ${given}` : fitting.length > 1 ? ". Say which with --pattern" : "";
  return { pattern, notes: [`It does not name its collective. Its columns and bandwidths fit ${pattern}${advice}.`] };
}

function fitsColumns(name: Pattern, { columns = [] }: Evidence): boolean {
  if (columns[0] === "bytes") return KNOWN.indexOf(name) <= KNOWN.indexOf("reduce");
  if (!columns.includes("error") || columns.includes("root")) return true;
  // Of those with nothing to reduce, all_gather and sendrecv had no redop column, and alltoall had a blank one.
  if (name === "alltoall") return columns.includes("redop");
  return !(columns.includes("redop") && (name === "all_gather" || name === "sendrecv"));
}

function fitsRows(name: Pattern, { rows, ranks, columns = [] }: Evidence): boolean {
  const { reduces = false, rooted = false, inBlocks: divided } = PATTERNS[name];
  const checksInPlace = name !== "alltoall" && name !== "sendrecv";
  const factor = (size: number): number => busFactorOf(name, size);
  // Until 2020 the algbw of these two had the factor in it already.
  const mayBeOne = (name === "all_gather" || name === "reduce_scatter") && !columns.includes("#wrong");
  return rows.every((row) => {
    // sendrecv may print an operator without using it.
    if ((name !== "sendrecv" && reduces !== (row.redop !== "none")) || rooted !== row.root >= 0) return false;
    const [outside, inside] = [row.outOfPlace, row.inPlace].map((t) => (t?.wrong ?? t?.error) !== undefined);
    if (outside && row.inPlace && inside !== checksInPlace) return false;
    const parts = row.size / (row.count * bytesOfType(row.type));
    // In the oldest tables, an all-gather's size is one rank's part too.
    const mayBeWhole = !divided || ranks === 1 || columns[0] === "bytes";
    if (parts === 1 ? !mayBeWhole : parts > 1 && !divided) return false;
    const size = parts > 1 ? parts : ranks;
    const [least, most] = size ? [factor(size), factor(size)] : [factor(2), factor(1e6)];
    return timingsOf(row).every(({ algbw, busbw }) => {
      if (algbw === undefined || busbw === undefined) return true;
      const slack = 0.02 + 0.005 * busbw;
      const fits = busbw >= least * algbw - slack && busbw <= most * algbw + slack;
      return fits || (mayBeOne && Math.abs(busbw - algbw) <= slack);
    });
  });
}
