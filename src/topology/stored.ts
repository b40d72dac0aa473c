// What the files that users keep have in common: a size limit, JSON, and a version.
import { BuncclError, reasonOf, show, usageError } from "../core/error";
import { formatBytes } from "../core/size";

/** Reads a file, or standard input for "-", and names it in whatever goes wrong. A pipe has no size to ask for. */
export async function readStored<T>(path: string, limit: number, parse: (text: string) => Promise<T>): Promise<T> {
  const name = path === "-" ? "Standard input" : path;
  const parts: Uint8Array<ArrayBuffer>[] = [];
  let bytes = 0;
  try {
    for await (const part of (path === "-" ? Bun.stdin : Bun.file(path)).stream()) {
      bytes += part.length;
      if (bytes > limit) break;
      parts.push(part);
    }
  } catch (cause) {
    throw new BuncclError("usage", `${name} cannot be read: ${(cause as Error).message}.`, { cause });
  }
  if (bytes > limit)
    throw usageError(`${name} is over the limit of ${formatBytes(limit)}. Check that it is the right file.`);
  try {
    return await parse(await new Blob(parts).text());
  } catch (error) {
    throw error instanceof BuncclError ? new BuncclError(error.code, `${name}: ${error.message}`) : error;
  }
}

/** People edit and paste these files, so comments, trailing commas and a code fence are let through. */
export function parseJson(text: string): unknown {
  try {
    return Bun.JSONC.parse(text.trim().replace(/^```.*$/gm, ""));
  } catch (error) {
    throw usageError(`This JSON is malformed or cut off (${reasonOf(error)}).`);
  }
}

/** The version comes first: a newer file may break any other rule. */
export function checkVersion(data: unknown, what: string, newest: number): void {
  const version = (data as { version?: unknown } | null)?.version;
  if (version === newest) return;
  throw usageError(
    typeof version === "number" && version > newest
      ? `This ${what} has version ${version}, and this bunccl reads version ${newest}. Upgrade bunccl.`
      : `A ${what} must have "version": ${newest}, but got ${show(version)}.`,
  );
}
