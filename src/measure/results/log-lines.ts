// Takes out of a log what nccl-tests did not print: colour, launchers' labels and NCCL's debug output.
import { splitLabels } from "./log-labels";

export interface LogLine {
  readonly number: number;
  readonly text: string;
}

/** Several times nccl-tests' longest. It bounds the work of the patterns that read a line. */
const MAX_LINE = 1024;

/** What a web page or a padded export leaves for a space. */
const BLANK = /[\0\u00a0]/g;
/** Open MPI's `[1,0]<stdout>:` starts every write, even in mid-line. */
const MPI_TAG = /(\[[^[\]\s]{1,200},\d+\]<std\w+>:)/;
/** What follows the host's name in a line of NCCL's: its process, its thread and its device. */
const DEBUG = /:\d+:\d+ (?:\[-?\d+\]|NCCL )/;
const HOST = /^ ?([\w.-]+):\d+:\d+ |\bRank +\d+ .*?\bon +(\S+)/;
const VERSION = /[NR]CCL version[ :]+\d/;

/**
 * The lines of each process that a launcher labelled, since several may be printing tables at once. `headingAt` says
 * where in a line a table's heading starts, or gives -1.
 */
export function streamsOf(log: string, headingAt: (line: string) => number): LogLine[][] {
  const streams = new Map<string, LogLine[]>();
  const hosts = new Set<string>();
  const add = (label: string, number: number, text: string): void => {
    const [, writer, listed] = HOST.exec(text) ?? [];
    const host = writer ?? listed;
    if (host) hosts.add(host).add(host.split(".")[0]!);
    const pieces = withoutDebug(text, hosts).filter((piece) => piece.trim() !== "");
    for (const piece of pieces) streams.getOrInsertComputed(label, () => []).push({ number, text: piece.trim() });
  };
  const writes = log.split(/(?<!\r)\r*\n|\r/).flatMap((line, i) => {
    const parts = Bun.stripANSI(line.slice(0, MAX_LINE)).replace(BLANK, " ").split(MPI_TAG);
    return parts.flatMap((text, at) => (at % 2 ? [] : { number: i + 1, tag: parts[at - 1] ?? "", text }));
  });
  const splits = splitLabels(
    writes.map(({ text }) => text),
    headingAt,
  );
  for (const [i, { writer, label, text }] of splits.entries()) {
    const { number, tag } = writes[i]!;
    // MPICH too labels every write.
    for (const piece of /^\[\d+\]$/.test(label) && !DEBUG.test(text) ? text.split(`${label} `) : [text])
      add(tag + writer, number, piece);
  }
  return [...streams.values()];
}

/** NCCL may start a line in the middle of a row, with no space between a cell and the host's name. */
function withoutDebug(text: string, hosts: ReadonlySet<string>): string[] {
  const version = VERSION.exec(text);
  const kept = version ? [text.slice(version.index)] : [];
  const debug = DEBUG.exec(text);
  if (!debug) return [text.slice(0, version?.index), ...kept];
  const before = text.slice(0, debug.index);
  const word = before.lastIndexOf(" ") + 1;
  let start = word;
  while (start < before.length && !hosts.has(before.slice(start))) start++;
  // With an unknown host the whole word goes. Its row is then a cell short, and is reported.
  return [before.slice(0, start < before.length ? start : word).replace(/\[\d{4}-[^\]]*\] $/, ""), ...kept];
}
