// The matrix of `nvidia-smi topo -m`, as people paste it.
import { show, usageError } from "../core/error";
import { type Bundle, checkLanes, type Gpu, MAX_NVLINKS, type Nic, type Plugged, topologyFrom } from "./inventory";
import { groupsOf, showGpus, type Topology } from "./topology";
import { distinctRows, type PastedRow, wordsOfLines } from "./words";

/** How far apart two devices are on PCIe. SOC is the old name of SYS. */
const DISTANCE: Readonly<Record<string, number>> = { PIX: 1, PXB: 2, PHB: 3, NODE: 3, SYS: 4, SOC: 4 };
const CELL = /^(X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS|SOC)$/;
/** The cells of `nvidia-smi topo -p2p`, whose table is often pasted beside the matrix. */
const PEER_STATUS = /^(OK|NS|CNS|GNS|TNS|DR|U)$/;
const GPU = /^GPU(0|[1-9]\d{0,3})$/;
const MAX_COLUMNS = 512;
const ASSUMED_NVLINK = 25;
const AGAIN = "Paste the whole output of `nvidia-smi topo -m`, unchanged.";
export const SOURCES =
  "Give NCCL's XML, the output of `nvidia-smi topo -m` or `rocm-smi --showtopo`, or the JSON of `bunccl topo --json`.";

interface Row extends PastedRow {
  /** Its CPU and NUMA columns. */
  readonly affinity: string;
}

interface Matrix {
  readonly columns: readonly string[];
  readonly rows: ReadonlyMap<string, Row>;
  cell(a: string, b: string): string;
}

/** The words of each line. A row of peer statuses has none. */
function linesOf(text: string): string[][] {
  const isStatusRow = (words: readonly string[]): boolean =>
    words.some(
      (word, i) => word === "X" && [words[i - 1], words[i + 1]].some((next) => PEER_STATUS.test(next ?? "")),
    ) && words.every((word) => word === "X" || !CELL.test(word));
  return wordsOfLines(text).map((words) => (isStatusRow(words) ? [] : words));
}

/** Where a row's label stands: a GPU's, before an unbroken run of cells with its own X. It is -1 for other text. */
function gpuRowAt(words: readonly string[]): number {
  let label = -1;
  for (const [i, word] of words.entries()) {
    if (word === "X" && GPU.test(words[label] ?? "")) return label;
    if (!CELL.test(word)) label = i;
  }
  return -1;
}

const isGpuRow = (words: readonly string[]): boolean => gpuRowAt(words) >= 0;

/** The cells that follow a row's label. */
function cellsAfter(words: readonly string[], at: number): string[] {
  const stop = words.findIndex((word, i) => i > at && !CELL.test(word));
  return words.slice(at + 1, stop < 0 ? undefined : stop);
}

export const holdsMatrix = (text: string): boolean => linesOf(text).some(isGpuRow);

export function readSmiMatrix(text: string): Topology {
  const lines = linesOf(text);
  const matrix = findMatrix(lines);
  const labels = matrix.columns.filter((label) => GPU.test(label));
  const notes: string[] = [];
  const rowless = matrix.columns.filter((label) => !matrix.rows.has(label));
  if (rowless.length > 0)
    notes.push(`The matrix is cut off: ${rowless.join(", ")} have no rows, so the GPUs' rows place them.`);

  const last = matrix.rows.get(labels.at(-1)!)!;
  const endsText = last.line === lines.findLastIndex((words) => words.length > 0) + 1;
  const continues = ({ affinity }: Row): boolean => affinity !== last.affinity && affinity.startsWith(last.affinity);
  if (endsText && matrix.rows.values().some(continues))
    notes.push(`The matrix seems cut off in ${last.label}'s CPU affinity, so its NUMA node may be wrong.`);

  const plugged = placeOnPcie(matrix);
  const nvlinks = readNvlinks(matrix, labels, notes);
  // The legend has lines such as `NIC0: mlx5_0`. The first below the rows counts.
  const below = lines.slice(last.line).reverse();
  const names = new Map(below.map((words) => [words.at(-2), words.at(-1)]));
  const gpus = labels.map((label): Gpu => ({ ...plugged(label), number: numberOf(label), ...nvlinks.get(label)! }));
  const nics = matrix.columns
    .filter((label) => !GPU.test(label))
    .map((label): Nic => ({ ...plugged(label), details: { name: names.get(`${label}:`) ?? label } }));
  return topologyFrom({ gpus, nics, notes });
}

const numberOf = (label: string): number => Number(label.slice("GPU".length));

function findMatrix(lines: readonly string[][]): Matrix {
  const first = lines.findIndex(isGpuRow);
  if (first < 0) {
    throw usageError(
      lines.some((words) => words.some((word) => GPU.test(word)))
        ? `This matrix is cut off, or is another table: no GPU has a row of links such as NV2 or SYS. ${AGAIN}`
        : `This is not a topology. ${SOURCES}`,
    );
  }
  distinctRows(
    lines.flatMap((words, i) => {
      const at = gpuRowAt(words);
      return at < 0 ? [] : { label: words[at]!, line: i + 1, cells: cellsAfter(words, at) };
    }),
  );
  const header = lines.slice(0, first).findLast((words) => words.some((word) => GPU.test(word)));
  if (!header || header.some((word) => CELL.test(word))) {
    throw usageError(`This matrix is cut off: the line of column names above line ${first + 1} is missing. ${AGAIN}`);
  }
  const named = header.slice(header.findIndex((word) => GPU.test(word)));
  const end = named.findIndex((word) => /^(CPU|NUMA|GPU)$/.test(word));
  const columns = end < 0 ? named : named.slice(0, end);
  if (columns.length > MAX_COLUMNS)
    throw usageError(`A matrix may have ${MAX_COLUMNS} columns, but this has ${columns.length}.`);
  const position = new Map(columns.map((label, i) => [label, i]));
  if (position.size < columns.length) throw usageError(`The matrix names a column twice. ${AGAIN}`);

  const rows = new Map<string, Row>();
  for (let i = first; i < lines.length; i++) {
    // Once the matrix is whole, a line without an X is talk about it, such as "why GPU0 SYS?".
    if (rows.size === columns.length && !lines[i]!.includes("X")) continue;
    const row = readRow(lines[i]!, i + 1, position);
    if (!row) continue;
    distinctRows([rows.getOrInsert(row.label, row), row]);
  }
  const missing = columns.filter((label) => GPU.test(label) && !rows.has(label));
  if (missing.length > 0)
    throw usageError(`This matrix is cut off: there is no row for ${missing.join(", ")}. ${AGAIN}`);

  const cell = (a: string, b: string): string =>
    rows.get(a)?.cells[position.get(b)!] ?? rows.get(b)?.cells[position.get(a)!] ?? "";
  for (const a of rows.values()) {
    for (const b of rows.values()) {
      const [there, back] = [cell(a.label, b.label), cell(b.label, a.label)];
      if (there !== back) {
        throw usageError(
          `This matrix is asymmetric: ${a.label} to ${b.label} is ${there} on line ${a.line}, but the way back is ${back} on line ${b.line}. ${AGAIN}`,
        );
      }
      if ((there === "X") !== (a === b)) {
        throw usageError(
          `Line ${a.line} has ${there} under ${b.label}, but X belongs under ${a.label} alone. ${AGAIN}`,
        );
      }
    }
  }
  return { columns, rows, cell };
}

/** Undefined for a line of other text. */
function readRow(words: readonly string[], line: number, columns: ReadonlyMap<string, number>): Row | undefined {
  const at = words.findIndex((word, i) => (columns.has(word) || GPU.test(word)) && CELL.test(words[i + 1] ?? ""));
  if (at < 0) return undefined;
  const [label = "", ...rest] = words.slice(at);
  const cells = cellsAfter(words, at);
  const stop = cells.length;
  // A sentence such as "GPU0 NV2 looks slow".
  if (cells.length === 1 && columns.size > 1 && cells[0] !== "X" && rest.length > 1) return undefined;
  if (!columns.has(label))
    throw usageError(`This matrix is cut off: ${label} has a row on line ${line}, but no column. ${AGAIN}`);
  if (
    cells.length < columns.size &&
    /^[A-Z]/i.test(rest[stop] ?? "") &&
    rest.slice(stop).some((word) => CELL.test(word))
  ) {
    throw usageError(`Line ${line} has ${show(rest[stop])} where a link such as NV2, PIX or SYS belongs. ${AGAIN}`);
  }
  if (cells.length !== columns.size) {
    throw usageError(
      `This matrix is cut off or wrapped: ${label}'s row on line ${line} has ${cells.length} links for ${columns.size} columns. ${AGAIN}`,
    );
  }
  const affinity = rest.slice(cells.length).filter((word) => /^\d+(-\d+)?$/.test(word));
  return { label, line, cells, affinity: affinity.join() };
}

/** Recovers the PCIe tree from distances. An NV cell hides one, so shared NICs and CPU affinity fill in. */
function placeOnPcie({ columns, rows, cell }: Matrix): (label: string) => Plugged {
  const within = (limit: number) => (a: string, b: string) =>
    (DISTANCE[cell(a, b)] ?? Number.POSITIVE_INFINITY) <= limit;
  const affinity = (label: string): string | undefined => (GPU.test(label) ? rows.get(label)!.affinity : undefined);
  const sameCpu = (a: string, b: string): boolean =>
    within(DISTANCE.NODE!)(a, b) || (Boolean(affinity(a)) && affinity(a) === affinity(b));
  const [cpus, outer, inner] = [sameCpu, within(DISTANCE.PXB!), within(DISTANCE.PIX!)].map((related) =>
    groupsOf(columns, related),
  );
  return (label) => {
    const [cpu, far, near] = [cpus, outer, inner].map((groups) => groups!.find((group) => group.includes(label))!);
    const switches = [...(far!.length > near!.length ? [far!] : []), ...(near!.length > 1 ? [near!] : [])];
    return { key: label, numa: cpu![0]!, switches: switches.map((group) => ({ key: group.join() })) };
  };
}

function readNvlinks(
  { cell }: Matrix,
  labels: readonly string[],
  notes: string[],
): Map<string, Pick<Gpu, "bundles" | "fabric">> {
  const lanesOf = (a: string, b: string): number => Number(/^NV(\d+)$/.exec(cell(a, b))?.[1] ?? 0);
  const bundle = (to: string, lanes: number): Bundle => ({
    kind: "nvlink",
    to,
    lanes,
    bandwidth: lanes * ASSUMED_NVLINK,
  });
  const result = new Map<string, Pick<Gpu, "bundles" | "fabric">>();
  const islands = groupsOf(labels, (a, b) => lanesOf(a, b) > 0);
  for (const [fabric, island] of islands.entries()) {
    const which = showGpus(island.map(numberOf).sort((a, b) => a - b));
    const rowOf = (a: string): number[] => island.filter((b) => b !== a).map((b) => lanesOf(a, b));
    const ports = new Map(island.map((a) => [a, Math.max(...rowOf(a))]));
    // Through a switch, a pair gets the lanes of whichever has fewer.
    const fitsSwitch = island.every((a) =>
      island.every((b) => a === b || lanesOf(a, b) === Math.min(ports.get(a)!, ports.get(b)!)),
    );
    const tooMany = island.length > 2 && island.some((a) => rowOf(a).reduce((sum, lanes) => sum + lanes) > MAX_NVLINKS);
    const switched = tooMany && island.every((a) => rowOf(a).every((lanes) => lanes > 0));
    if (switched) {
      notes.push(`${which} are taken to share an NVSwitch: direct links would need more than a GPU's ${MAX_NVLINKS}.`);
      if (!fitsSwitch) notes.push(`Some pairs of ${which} show fewer NVLinks than a switch would give them.`);
    } else if (island.length > 1 && fitsSwitch) {
      notes.push(
        `The links of ${which} are taken as direct. Part of an NVSwitch board would look the same in a matrix.`,
      );
    }
    for (const a of island) {
      const direct = island.filter((b) => lanesOf(a, b) > 0).map((b) => bundle(b, lanesOf(a, b)));
      const bundles = switched ? [bundle("switch", ports.get(a)!)] : direct;
      checkLanes(numberOf(a), bundles, MAX_NVLINKS, AGAIN);
      result.set(a, { fabric, bundles });
    }
  }
  if (islands.length < labels.length) {
    notes.push(`A matrix gives no NVLink speed: ${ASSUMED_NVLINK} GB/s a link is assumed, as from V100 to H200.`);
  }
  return result;
}
