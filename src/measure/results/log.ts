// What nccl-tests prints, in any of its versions, and what `bunccl bench` prints for one transport.
import { usageError } from "../../core/error";
import { cannotCarry } from "../../core/transports";
import {
  hasWrongData,
  type LoadedRank,
  type LoadedRow,
  ncclRelease,
  sharesGpu,
  timingsOf,
  type UnnamedRun,
} from "./loaded";
import { type LogLine, streamsOf } from "./log-lines";
import { identify } from "./log-pattern";
import { countRanks } from "./log-ranks";
import { headerAt, LogTable, notesOnDamage } from "./log-table";
import { osuHeadingAt, osuRuns } from "./osu";

/** Lines that a run prints once, before its table. To meet one again, or after the table, is to meet the next run. */
const OPENERS = [/^(?:[nr]ccl-tests|bunccl) version /, /^Collective test starting/, /^nThread /, /^Using devices/];
const RANK =
  /^Rank\s+(\d+)(?:\s+Group\s+(-?\d+))?(?:\s+Pid\s+\S+)?\s+on\s+(\S+)(?:\s+device\s+(-?\d+))?\s*(?:\[([^\]]*)\])?\s*(.*)/;
const OLDEST_RANK = /^(?:Rank|Device)\s+(\d+)\s+(?:uses device|->)\s+(\d+)\s+\[([^\]]*)\]\s*(.*)/;
const FOOTER = /^Out of bounds values\s*:\s*(\d+)/;
const ELLIPSIS = /^\W*(?:\.{3}|…|⋮|snip\b|truncated\b)/i;
const COMMAND = /\b\w+_perf(?=\w*\s+-\w)/;

/** One run's part of a log. */
interface Section {
  /** Whatever is not a row, without its `#`. */
  readonly lines: LogLine[];
  readonly openers: Set<RegExp>;
  command?: string;
  table?: LogTable;
  /** The line of its footer. */
  ended?: number;
}

const mixedError = (line: number): Error =>
  usageError(
    `Line ${line} shows that several runs printed at once, so their rows cannot be told apart. If they were meant ` +
      "to be one job, build nccl-tests with MPI=1. If not, label them with mpirun --tag-output or srun --label.",
  );

/** The runs in a log, which are none if it holds no table. */
export function parseLog(log: string, pattern: string | undefined): UnnamedRun[] {
  const streams = streamsOf(log, (line) => Math.max(headerAt(line), line.indexOf("# nThread "), osuHeadingAt(line)));
  const sections = streams.flatMap(sectionsOf);
  const ofNccl = sections.some(({ table }) => table)
    ? sections.filter(({ table, openers }) => table || openers.size > 0)
    : [];
  const lines = streams.flat().sort((a, b) => a.number - b.number);
  return [
    ...ofNccl.map((section) => ({ line: section.lines[0]!.number, run: runOf(section, pattern) })),
    ...streams.flatMap((stream) => osuRuns(stream, lines, pattern)),
  ]
    .sort((a, b) => a.line - b.line)
    .map(({ run }) => run);
}

function sectionsOf(stream: readonly LogLine[]): Section[] {
  const sections: Section[] = [];
  let command: string | undefined;
  for (const { number, text: printed } of stream) {
    const line = { number, text: printed.replace(/^#\s*/, "") };
    if (/^#\s*transports:/.test(printed)) {
      throw usageError(
        `Line ${number} starts a table of several transports, which is not read. Run bunccl bench with -J FILE.json, and name that file.`,
      );
    }
    let section = sections.at(-1);
    const opener = OPENERS.find((pattern) => pattern.test(line.text));
    const isHeader = headerAt(printed) === 0;
    const caption = section?.lines.at(-1)?.text ?? "";
    if (!section || (opener && section.openers.has(opener)) || ((opener || isHeader) && section.table)) {
      section = { lines: [], openers: new Set() };
      sections.push(section);
    }
    if ((opener || isHeader) && command) [section.command, command] = [command, undefined];
    if (opener) section.openers.add(opener);
    if (isHeader) section.table = new LogTable(line.text, number, caption);
    const rows = section.table?.rows.length;
    const isRow = section.table?.add(line);
    const isFooter = FOOTER.test(line.text);
    if (section.ended && (isFooter || section.table?.rows.length !== rows)) throw mixedError(number);
    if (isFooter) section.ended = number;
    if (isRow) continue;
    section.lines.push(line);
    command = COMMAND.exec(line.text)?.[0] ?? command;
  }
  for (const { table } of sections) table?.finish();
  return sections;
}

function runOf({ lines, table, command, ended }: Section, given: string | undefined): UnnamedRun {
  const find = (pattern: RegExp): string | undefined =>
    lines
      .values()
      .map(({ text }) => pattern.exec(text)?.[1])
      .find(Boolean);
  const library = find(/\bnccl-library=(\d+)/);
  const versions = {
    bunccl: find(/^bunccl version (\S+)/),
    bun: find(/^bunccl version \S+ bun (\S+)/),
    "nccl-tests": find(/^[nr]ccl-tests:? version (\S+)/i),
    nccl: library ? ncclRelease(Number(library)) : find(/^[NR]CCL version[ :]+(\d[\d.]*(?:\+\S+)?)/),
  };
  const transport = find(/^transport:\s*([\w-]+)/) ?? "nccl";
  const rows = table?.rows.map((row): LoadedRow => ({ ...row, transport })) ?? [];
  const damaged = table?.damaged.filter((line) => !ended || line < ended) ?? [];
  if (rows.length === 0 && damaged.length > 0 && ended)
    throw usageError(
      `No row fits the table's columns, starting with line ${damaged[0]}. Use the log as it was printed.`,
    );
  const devices = ranksIn(lines);
  const lastRank = lines.findLastIndex(({ text }) => RANK.test(text));
  const { ranks, notes: onRanks } = countRanks({
    devices,
    rows,
    perProcess: Number(find(/^nThread (\d+)/)) * Number(find(/^nThread \d+ nGpus (\d+)/)) || 1,
    trailsOff: ELLIPSIS.test(lines[lastRank + 1]?.text ?? ""),
  });
  const program = find(/^Collective test (?:starting|concluded):\s*(\S+)/);
  const { pattern, notes } = identify(
    {
      rows,
      ranks,
      program: versions.bunccl && program ? `${program}_perf` : program,
      command,
      columns: table?.columns,
    },
    given,
  );
  const failure = find(/^error: (.+)/) ?? find(/\b(Test (?:NCCL|CUDA|HIP) failure .*)/);
  const scale = Number(find(/^A scale model: every link is ([\d.,]+) times slower/)?.replaceAll(",", ""));
  const average = Number(find(/^Avg bus bandwidth\s*:\s*(\S+)/));
  return {
    program: versions.bunccl ? "bunccl" : "nccl-tests",
    pattern,
    memory: cannotCarry(transport, "gpu") || devices.some(({ device }) => device < 0) ? "host" : "gpu",
    ranks,
    devices,
    trimmed: onRanks.length > 0,
    versions: Object.fromEntries(Object.entries(versions).flatMap(([name, text]) => (text ? [[name, text]] : []))),
    rows,
    sharedGpu: Boolean(find(/^(Ranks share a GPU)/)) || sharesGpu(devices),
    // The oldest tests had no footer.
    interrupted: !ended && (table?.columns[0] !== "bytes" || Boolean(find(/^(nThread) /))),
    stoppedEarly: Boolean(find(/^(Stopping below) /)),
    wrongData: Number(find(FOOTER)) > 0 || rows.some(hasWrongData),
    scale: scale > 0 ? scale : undefined,
    notes: [
      ...notes,
      ...onRanks,
      ...notesOnRows(rows, damaged, average),
      ...(failure ? [`It reported: ${failure}`] : []),
    ],
  };
}

function ranksIn(lines: readonly LogLine[]): LoadedRank[] {
  const ranks = new Map<number, LoadedRank>();
  for (const { number, text } of lines) {
    const oldest = OLDEST_RANK.exec(text);
    const fields = oldest ? [oldest[1], "0", "", ...oldest.slice(2)] : RANK.exec(text)?.slice(1);
    if (!fields) continue;
    const [rank, group = "0", host = "", device = "-1", busId = "", model = ""] = fields;
    if (ranks.has(Number(rank))) throw mixedError(number);
    ranks.set(Number(rank), { rank: Number(rank), group: Number(group), host, device: Number(device), busId, model });
  }
  return [...ranks.values()];
}

function notesOnRows(rows: readonly LoadedRow[], damaged: readonly number[], average: number): string[] {
  if (damaged.length > 0) return notesOnDamage(damaged);
  // The footer is the only witness of rows that were lost whole, or changed.
  const timings = rows.flatMap(timingsOf);
  const mean = timings.reduce((sum, { busbw = 0 }) => sum + busbw, 0) / timings.length;
  return Math.abs(mean - average) > 0.01 + 0.02 * average
    ? [`Its rows average ${mean.toFixed(2)} GB/s, but its footer says ${average}. Some may be missing.`]
    : [];
}
