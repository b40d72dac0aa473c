// What the commands share: notes, JSON, and the files that they write.
import { mkdirSync, statSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { onFile, show, usageError } from "../core/error";
import { printable } from "../topology/describe";

export function printNotes(notes: readonly string[] = []): void {
  for (const note of notes) process.stderr.write(`note: ${printable(note)}\n`);
}

/** JSON with a line for each key, and for each object in a list. */
export function formatJson(data: object): string {
  const entries = Object.entries(data).map(([key, value]) => {
    const isList = Array.isArray(value) && value.length > 0 && typeof value[0] !== "number";
    const text = isList
      ? `[\n${value.map((item) => `    ${JSON.stringify(item)}`).join(",\n")}\n  ]`
      : JSON.stringify(value);
    return value === undefined ? [] : [`  ${JSON.stringify(key)}: ${text}`];
  });
  return `{\n${entries.flat().join(",\n")}\n}`;
}

/** A file that an option writes, and how the text of such a file begins. */
interface Output {
  readonly flag: string;
  readonly path: string | undefined;
  readonly begins: RegExp;
}

export const svgOutput = (path: string | undefined): Output => ({
  flag: "--svg",
  path,
  begins: /^\s*(<\?xml[^>]*>\s*)?<svg\b/,
});

/** An option may replace an earlier result of its own kind, but never a topology or anything else. */
export async function checkOutputs(outputs: readonly Output[]): Promise<void> {
  const taken = new Set<string>();
  for (const { flag, path, begins } of outputs) {
    if (path === undefined) continue;
    if (taken.has(resolve(path))) throw usageError(`Two options would write ${show(path)}. Give each its own file.`);
    taken.add(resolve(path));
    const file = Bun.file(path);
    if (
      !(await file.exists()) ||
      !statSync(path).isFile() ||
      file.size === 0 ||
      begins.test(await file.slice(0, 256).text())
    )
      continue;
    throw usageError(
      `${flag} would overwrite ${show(path)}, which holds something else. Name another file, or delete it first.`,
    );
  }
}

export function writeOutput(path: string, text: string): void {
  onFile(`Cannot write ${show(path)}`, () => writeFileSync(path, text));
}

/** `flag` is named in the error. */
export function makeFolder(path: string, flag?: string): void {
  const cannot = flag ? `${flag} cannot` : "Cannot";
  onFile(`${cannot} make the folder ${show(path)}`, () => mkdirSync(path, { recursive: true }));
}
