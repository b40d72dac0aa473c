// What the words after `bunccl run`'s own flags start.
import { closeSync, openSync, readSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { attempt, show, usageError } from "../core/error";

const SCRIPT_NAME = /\.[cm]?[jt]sx?$/;

/** Whether this `bunccl` was made by `bun build --compile`, so that its executable is not Bun. */
const isCompiled = (): boolean => Bun.main.startsWith("/$bunfs/");

/** What starts this `bunccl` again. */
export function ownCommand(): string[] {
  return isCompiled() ? [process.execPath] : [process.execPath, Bun.main];
}

/** `ownNames` are bunccl's commands. A file comes before a command of the same name. */
export function resolveCommand(words: readonly string[], ownNames: readonly string[]): string[] {
  const [first = "", ...rest] = words;
  if (first.startsWith("-")) {
    checkBunFlags(words);
    return [bun(), ...words];
  }
  // As a path, it cannot be taken for one of Bun's own commands or a package script.
  if (attempt(() => statSync(first))?.isFile())
    return isProgram(resolve(first)) ? [resolve(first), ...rest] : [bun(), resolve(first), ...rest];
  if (first === "bun") return [bun(), ...rest];
  // The shell's `test` would succeed, and run nothing.
  if (first === "test") return [bun(), ...words];
  if (first === "bunccl") return [...ownCommand(), ...rest];
  if (ownNames.includes(first)) return [...ownCommand(), ...words];
  const program = Bun.which(first);
  if (program) return [program, ...rest];
  throw usageError(`There is no file ${show(first)}, and no command of that name.`);
}

function bun(): string {
  const path = isCompiled() ? Bun.which("bun") : process.execPath;
  if (path) return path;
  throw usageError("A script needs bun, which is not on the PATH.");
}

/** Whether the kernel is to run the file, and not Bun. */
function isProgram(path: string): boolean {
  if (SCRIPT_NAME.test(path)) return false;
  // A program need not allow reading.
  const start = attempt(() => startOf(path)) ?? "";
  const isBinary = start.startsWith("\x7fELF");
  if (!Bun.which(path)) {
    if (isBinary) throw usageError(`${show(path)} is not executable. Allow that with chmod +x.`);
    return false;
  }
  return isBinary || start === "" || (start.startsWith("#!") && !/^.*\b(bun|node)\b/.test(start));
}

function startOf(path: string): string {
  using cleanup = new DisposableStack();
  const bytes = Buffer.alloc(128);
  return bytes.toString("latin1", 0, readSync(cleanup.adopt(openSync(path, "r"), closeSync), bytes));
}

/** Bun ignores a flag that it does not know, so one of ours that is misspelt or misplaced would go unnoticed. */
function checkBunFlags(words: readonly string[]): void {
  const help = Bun.spawnSync([bun(), "--help"], { env: { ...process.env, NO_COLOR: "1" } }).stdout.toString();
  const takesValue = new Map<string, boolean>();
  for (const [, short, long, value] of help.matchAll(/^ +(-\w)?,? *(--[\w.-]+)?(=<val>)? /gm))
    for (const name of [short, long]) if (name) takesValue.set(name, value !== undefined);
  for (let i = 0; words[i]?.startsWith("-"); i++) {
    const [name = "", value] = words[i]!.split("=");
    if (!takesValue.has(name))
      throw usageError(`${show(name)} is not a flag of Bun's. Those of bunccl run come first, and --help lists them.`);
    if (takesValue.get(name) && value === undefined && !words[i + 1]?.startsWith("-")) i++;
  }
  if (words.every((word) => word.startsWith("-") && !/^--(eval|print)=/.test(word)))
    throw usageError("A script must follow Bun's flags.");
}
