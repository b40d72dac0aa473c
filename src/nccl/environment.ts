import { readFileSync } from "node:fs";
import { join } from "node:path";
import { exportEnvironment } from "../../ffi/libc";
import { attempt, BuncclError, showRanks } from "../core/error";
import { homeFolder } from "../core/store";

/** What NCCL saw when it started. */
let seen: Map<string, string | undefined> | undefined;

/** Passes `NCCL_` variables from `process.env` on to NCCL. It reads most of them once, so a later change gets a note. */
export function exportNcclSettings(): void {
  exportEnvironment("NCCL_");
  const settings = new Map(Object.entries(process.env).filter(([name]) => name.startsWith("NCCL_")));
  const late = [...settings].filter(([name, value]) => seen && seen.get(name) !== value).map(([name]) => name);
  if (late.length > 0)
    console.error(`bunccl: ${late.join(", ")} changed after NCCL had started, which may be too late to take effect.`);
  seen = settings;
}

/** A setting as NCCL finds it: in the environment, or else in the user's or the machine's file. */
export function ncclSetting(name: string): string | undefined {
  if (process.env[name] !== undefined) return process.env[name];
  for (const file of [process.env.NCCL_CONF_FILE || join(homeFolder(), ".nccl.conf"), "/etc/nccl.conf"]) {
    const lines = attempt(() => readFileSync(file, "utf8").split("\n"));
    const line = lines?.find((each) => each.startsWith(`${name}=`));
    if (line) return line.slice(name.length + 1);
  }
  return undefined;
}

/** Sets a variable that bunccl has chosen, which is no news to the caller. */
export function setForNccl(name: string, value: string): void {
  process.env[name] = value;
  seen?.set(name, value);
}

/** NCCL believes what the driver advertises, and would hang on a broken link. It reads this when it first starts. */
export function avoidPeerAccess(): void {
  cameTooLate ||= seen !== undefined && seen.get("NCCL_P2P_DISABLE") !== "1";
  setForNccl("NCCL_P2P_DISABLE", "1");
}

let cameTooLate = false;

/** Whether a link was found broken after NCCL had started in this process. */
export const ncclUsesBrokenLinks = (): boolean => cameTooLate;

export function objectionToLateness(ranks: readonly number[]): BuncclError {
  return new BuncclError(
    "unavailable",
    `NCCL had started for ${showRanks(ranks)} before peer access was found broken. Start the job with NCCL_P2P_DISABLE=1.`,
    { ranks },
  );
}
