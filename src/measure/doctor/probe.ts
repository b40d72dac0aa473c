// The process that probes.ts starts. It answers over Bun's channel, since libraries write to standard output.
import { LIBC, libc } from "../../../ffi/libc";
import { isGpuAware, startMpi } from "../../mpi/runtime";
import { copyPairs } from "./copy-pairs";

/** The message must have left before the next step, which may never return. */
const tell = (answer: unknown): Promise<unknown> =>
  new Promise((resolve) => process.send!(answer, undefined, undefined, resolve));

libc.raw.prctl(LIBC.PR_SET_PDEATHSIG, LIBC.SIGKILL);
const [question, argument] = process.argv.slice(2);
try {
  if (question === "mpi") {
    startMpi();
    await tell(isGpuAware());
  }
  for (const answer of copyPairs(JSON.parse(argument ?? "[]"))) await tell(answer);
} catch (error) {
  await tell({ error: (error as Error).message });
}
process.disconnect!();
