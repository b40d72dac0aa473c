// Finds and reads results: files, folders and standard input.

import { readdirSync, realpathSync, statSync } from "node:fs";
import { join, resolve } from "node:path";
import { checkOptionNames } from "../../core/arguments";
import { onFile, usageError } from "../../core/error";
import { MiB } from "../../core/size";
import { parseJson, readStored } from "../../topology/stored";
import type { LoadedRun, UnnamedRun } from "./loaded";
import { parseLog } from "./log";
import { checkPattern } from "./log-pattern";
import { joinRepeats } from "./repeats";

/** A table takes kilobytes, but NCCL_DEBUG on many ranks can surround it with a great deal. */
export const MAX_RESULTS_BYTES = 256 * MiB;

const JSON_NAME = /\.json(\.\d+)?$/i;
const LOG_NAME = /(\.json(\.\d+)?)?\.(log|out|txt)(\.\d+)?$/i;
const NOTHING = "holds neither results in JSON nor a table of nccl-tests or OSU with its header";

/** For `loadResults`. */
export interface LoadOptions {
  /** The collective of logs that do not name theirs, and whose figures fit several. */
  readonly pattern?: string | undefined;
  /** Hears of each file that is passed over. */
  readonly onSkip?: ((note: string) => void) | undefined;
}

/** The runs in the text of a results file, of nccl-tests' JSON, or of a log of nccl-tests or OSU. Other text has none. */
export async function parseResults(text: string, { pattern }: LoadOptions = {}): Promise<UnnamedRun[]> {
  const given = pattern === undefined ? undefined : checkPattern(pattern);
  if (!/^\s*(```\w*\s+)?(\/\/.*\n\s*)*\{/.test(text.slice(0, 4096))) return parseLog(text, given);
  return (await import("./schema")).checkResults(parseJson(text), given);
}

/**
 * Reads the runs in files, in folders, or on standard input for "-". The jobs of a sweep's run become one run.
 *
 * @example
 * const [run] = await loadResults("all_reduce.log");
 * const peak = Math.max(...run.rows.map((row) => row.outOfPlace?.busbw ?? 0));
 */
export async function loadResults(inputs: string | readonly string[], options: LoadOptions = {}): Promise<LoadedRun[]> {
  checkOptionNames(options, ["pattern", "onSkip"]);
  if (options.pattern !== undefined) checkPattern(options.pattern);
  const named = [inputs].flat();
  if (named.length === 0) throw usageError("Name at least one results file, log or folder.");
  const listed = named.map((input) => ({ input, paths: filesIn(input) }));
  const found = new Map<string, LoadedRun[]>();
  const withJson = new Set<string>();
  // JSON comes first: it has all that the log beside it has.
  const paths = listed.flatMap(({ input, paths }) => paths ?? [input]);
  for (const path of paths.toSorted((a, b) => Number(JSON_NAME.test(b)) - Number(JSON_NAME.test(a)))) {
    if (found.has(identityOf(path))) continue;
    found.set(identityOf(path), []);
    if (LOG_NAME.test(path) && withJson.has(resolve(path).replace(LOG_NAME, ""))) {
      if (named.includes(path)) options.onSkip?.(`${path} is taken to be the log of the JSON beside it, and skipped.`);
      continue;
    }
    const name = path === "-" ? "Standard input" : path;
    const runs = await readStored(path, MAX_RESULTS_BYTES, (text) => parseResults(text, options));
    if (runs.length === 0 && named.includes(path)) throw usageError(`${name} ${NOTHING}.`);
    if (runs.length === 0) options.onSkip?.(`${name} ${NOTHING}, and is skipped.`);
    else if (JSON_NAME.test(path)) withJson.add(resolve(path).replace(JSON_NAME, ""));
    const numbered = runs.map((run, i) => ({ ...run, name: runs.length > 1 ? `${name} #${i + 1}` : name }));
    found.set(identityOf(path), numbered);
  }
  const empty = listed.find(({ paths }) => paths?.every((path) => found.get(identityOf(path))!.length === 0));
  if (empty) throw usageError(`The folder ${empty.input} has no results in a .json, .log, .out or .txt file.`);
  return joinRepeats([...new Set(paths.map(identityOf))].flatMap((identity) => found.get(identity)!));
}

/** The files to read in a folder. For anything else it is undefined, and reading will say what is wrong. */
function filesIn(input: string): string[] | undefined {
  return onFile(`${input} cannot be read`, () => {
    if (input === "-" || !statSync(input, { throwIfNoEntry: false })?.isDirectory()) return undefined;
    return readdirSync(input)
      .filter((name) => !name.startsWith(".") && (JSON_NAME.test(name) || LOG_NAME.test(name)))
      .sort((a, b) => a.localeCompare(b, "en", { numeric: true }))
      .map((name) => join(input, name))
      .filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile());
  });
}

/** A link, such as latest.json, is the file that it points to. */
const identityOf = (path: string): string =>
  path !== "-" && statSync(path, { throwIfNoEntry: false })?.isFile() ? realpathSync(path) : path;
