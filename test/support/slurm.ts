import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { newFolder, ROOT, run, scriptOf } from "./processes";

/** Runs a command on a Slurm of its own, whose nodes are n1 and n2. */
export function onSlurm(command, { env, ...options } = {}) {
  return run([join(ROOT, "test/support/slurm.sh"), ...command], { ...options, env: { NO_COLOR: "1", ...env } });
}

/**
 * Runs a function as a step. `launch` gives the command, from the words that start one rank. srun can drop the output of
 * a step that fails, so each rank writes to a file, and `outputs` has those in rank order.
 */
export async function runStep(launch, body, { data, ...options } = {}) {
  const folder = newFolder();
  const script = scriptOf(`(data) => (${body})({ ...data, rank: Number(process.env.SLURM_PROCID) })`, data);
  const rank = ["sh", "-c", 'exec "$@" >"$0/$SLURM_PROCID" 2>&1', folder, process.execPath, script];
  const result = await onSlurm(launch(rank), { cwd: folder, ...options });
  const outputs = [];
  while (existsSync(join(folder, `${outputs.length}`)))
    outputs.push(readFileSync(join(folder, `${outputs.length}`), "utf8"));
  return { ...result, stdout: result.stdout + outputs.join(""), outputs };
}
