// The tables of `rocm-smi --showtopo` and `amd-smi topology`, as people paste them.
import { usageError } from "../core/error";
import { type Bundle, checkLanes, type Gpu, MAX_XGMI_LINKS, normalBusId, topologyFrom, xgmiRate } from "./inventory";
import type { Topology } from "./topology";
import { distinctRows, type PastedRow, wordsOfLines } from "./words";

const LABEL = /^(GPU\d{1,4}|[\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d)$/i;
const CELL = /^(\d+(-\d+)?|XGMI|PCIE|SELF|XXXX|N\/A)$/;
const TITLE = /\b(link type|\w+) (?:between|table)\b|\b(numa nodes|bandwidth)\b/i;
const NUMA_NODE = /\bGPU (\d+) (?:\D*Node: )?(-?\d+)/;
/** The driver gives a path this much weight for each xGMI link on it. */
const XGMI_WEIGHT = 15;
const AGAIN = "Paste the whole output of `rocm-smi --showtopo --shownodesbw`, unchanged.";

interface Tables {
  readonly rows: ReadonlyMap<string, readonly PastedRow[]>;
  readonly numa: ReadonlyMap<string, string>;
}

function tablesOf(text: string): Tables {
  const [rows, numa] = [new Map<string, PastedRow[]>(), new Map<string, string>()];
  let title = "";
  for (const [i, words] of wordsOfLines(text).entries()) {
    const line = words.join(" ");
    title = TITLE.exec(line)?.slice(1).join("").toLowerCase() ?? title;
    const [, gpu, node] = (title === "numa nodes" && NUMA_NODE.exec(line.slice(0, 1024))) || [];
    if (node) numa.getOrInsert(`GPU${gpu}`, node);
    const at = words.findLastIndex((word) => !CELL.test(word));
    const cells = words.slice(at + 1);
    if (!LABEL.test(words[at] ?? "") || cells.length === 0) continue;
    // These two tables are known by their cells, since a paste may lack the title.
    const hasTypes = cells.some((cell) => cell === "XGMI" || cell === "PCIE") && cells.some(isSelf);
    const table = hasTypes ? "link type" : cells.some((cell) => cell.includes("-")) ? "bw" : title;
    rows.getOrInsert(table, []).push({ label: words[at]!, line: i + 1, cells });
  }
  return { rows, numa };
}

const isSelf = (cell: string): boolean => cell === "0" || cell === "SELF";

export function holdsRocmTables(text: string): boolean {
  const { rows } = tablesOf(text);
  return ["link type", "weight", "bw"].some((table) => rows.has(table));
}

export function readRocmTables(text: string): Topology {
  const { rows, numa } = tablesOf(text);
  const [types = [], weights, speeds] = ["link type", "weight", "bw"].map((name) => {
    const table = rows.get(name);
    return table && distinctRows(table);
  });
  if (types.length === 0) throw usageError(`The table of link types is missing or cut off. ${AGAIN}`);
  for (const table of [types, weights, speeds].filter((table) => table !== undefined)) checkTable(table, types.length);

  const notes = new Set<string>();
  const bundle = (a: number, b: number): Bundle[] => {
    if (types[a]!.cells[b] !== "XGMI") return [];
    // GPUs that reach each other only through a third are listed as XGMI too.
    if (Number(weights?.[a]?.cells[b]) > XGMI_WEIGHT) return [];
    const link = { kind: "xgmi", to: normalBusId(types[b]!.label) } as const;
    const [one = 0, all = 0] = speeds?.[a]?.cells[b]?.split("-").map(Number) ?? [];
    if (one > 0 && all >= one) return [{ ...link, lanes: Math.round(all / one), bandwidth: all / 1000 }];
    if (!weights && speeds?.some(({ cells }) => cells.some((cell) => /-[1-9]/.test(cell)))) return [];
    const bandwidth = xgmiRate("");
    notes.add(`No xGMI speed is given: one link of ${bandwidth} GB/s is assumed. \`rocm-smi --shownodesbw\` tells.`);
    if (!weights && types.length > 2) notes.add("There is no table of weights, so all xGMI links are taken as direct.");
    return [{ ...link, lanes: 1, bandwidth }];
  };
  const gpus = types.map(({ label }, a): Gpu => {
    const number = Number(/^GPU(\d+)/i.exec(label)?.[1] ?? a);
    const bundles = types.flatMap((_, b) => (a === b ? [] : bundle(a, b)));
    const cause = weights ? "Partitions of a GPU share its links, so describe the whole GPUs." : AGAIN;
    checkLanes(number, bundles, MAX_XGMI_LINKS, cause);
    return { key: normalBusId(label), number, numa: numa.get(label) ?? "0", switches: [], bundles };
  });
  if (gpus.length > 1 && numa.size < gpus.length) notes.add("A GPU whose NUMA node is not given is put on the first.");
  return topologyFrom({ gpus, nics: [], notes: [...notes, "These tables show no NICs or PCIe switches."] });
}

function checkTable(table: readonly PastedRow[], size: number): void {
  const odd = table.find(({ cells }) => cells.length !== table.length || cells.length !== size);
  if (odd) {
    throw usageError(
      `This output is cut off or wrapped: the table at line ${odd.line} has ${table.length} rows, but ${odd.cells.length} cells in ${odd.label}'s. ${AGAIN}`,
    );
  }
  for (const [a, { label, line, cells }] of table.entries()) {
    const b = cells.findIndex((cell, b) => (cell === "XGMI") !== (table[b]!.cells[a] === "XGMI"));
    if (b >= 0)
      throw usageError(`This matrix is asymmetric between ${label} on line ${line} and ${table[b]!.label}. ${AGAIN}`);
  }
}
