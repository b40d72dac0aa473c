import { readFileSync } from "node:fs";

/** Whether one of this user's processes has that number. */
export function isAlive(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

/** Whether this process's group is the one that its terminal sends Ctrl-C to. */
export function isInForeground(): boolean {
  const [, , group, , , foreground] = readFileSync("/proc/self/stat", "utf8").replace(/.*\) /s, "").split(" ");
  return group === foreground;
}
