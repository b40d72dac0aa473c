// A row of results with all that a spreadsheet needs to tell it from those of other runs.
import type { ResultsHead, RowRecord } from "./format";

type Cell = string | number | boolean | null | undefined;
type Column = readonly [name: string, cell: (head: ResultsHead, row: RowRecord) => Cell];

const halves = (["out_of_place", "in_place"] as const).flatMap((half): Column[] => [
  [`${half}_time_us`, (_, row) => row[half].time],
  ...(["alg_bw", "bus_bw", "nwrong"] as const).map((key): Column => [`${half}_${key}`, (_, row) => row[half][key]]),
  ...(["min_us", "p50_us", "p95_us", "p99_us", "max_us"] as const).map(
    (key): Column => [`${half}_${key}`, (_, row) => row[`${half}_per_iter`]?.[key]],
  ),
]);

const COLUMNS: readonly Column[] = [
  ["pattern", ({ bunccl }) => bunccl.pattern],
  ...(["transport", "size", "count", "type", "redop", "root"] as const).map(
    (key): Column => [key, (_, row) => row[key]],
  ),
  ...halves,
  ["algorithm", (_, row) => row.algorithm],
  ["memory", ({ bunccl }) => bunccl.memory],
  ["ranks", ({ bunccl }) => bunccl.ranks],
  ["hosts", ({ config }) => [...new Set(config.devices.map(({ hostname }) => hostname))].join(" ")],
  ["devices", ({ config }) => [...new Set(config.devices.map(({ device_info }) => device_info))].join("; ")],
  [
    "versions",
    ({ bunccl }) =>
      Object.entries(bunccl.versions)
        .map((pair) => pair.join(" "))
        .join("; "),
  ],
  ["shared_gpu", ({ bunccl }) => bunccl.sharedGpu],
  ["scale_model", ({ bunccl }) => bunccl.scale],
  ["start_time", (head) => head.start_time],
];

export const CSV_HEADER = `${COLUMNS.map(([name]) => name).join()}\n`;

export function csvLine(head: ResultsHead, row: RowRecord): string {
  return `${COLUMNS.map(([, cell]) => quoted(cell(head, row))).join()}\n`;
}

/** A spreadsheet takes text that starts with a sign for a formula, even in quotes, unless an apostrophe comes first. */
function quoted(cell: Cell): string {
  if (typeof cell !== "string") return String(cell ?? "");
  const text = /^\s*[=+\-@]|^[\t\r]/.test(cell) ? `'${cell}` : cell;
  return /^[\w.]*$/.test(text) ? text : `"${text.replaceAll('"', '""')}"`;
}
