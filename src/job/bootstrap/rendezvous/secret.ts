import { existsSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { explaining } from "../../../core/error";
import { KiB } from "../../../core/size";
import { homeFolder, writeWhole } from "../../../core/store";
import { newNonce } from "./protocol";

const MAX_BYTES = 64 * KiB;

/** What a job's processes prove that they hold: `BUNCCL_SECRET`, or a private file that is made on first use. */
export function jobSecret(): string {
  const given = process.env.BUNCCL_SECRET?.trim();
  if (given) return given;

  const path = join(homeFolder(), ".bunccl", "secret");
  const explain = (why: string): string =>
    `Cannot use the job's secret in ${path}: ${why}. Or set BUNCCL_SECRET for every rank.`;
  return explaining("unavailable", explain, () => {
    if (!existsSync(path)) create(path);
    const { mode, size } = statSync(path);
    if (mode & 0o077) throw new Error(`other users have access to it. Run: chmod 600 ${path}`);
    if (size > MAX_BYTES) throw new Error("it is over 64 KiB");
    const secret = readFileSync(path, "utf8").trim();
    if (!secret) throw new Error("it is empty. Delete it to get a new one");
    return secret;
  });
}

/** Many ranks get here at once, on several machines. */
function create(path: string): void {
  try {
    writeWhole(path, `${newNonce()}\n`, false);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EEXIST") throw error;
  }
}
