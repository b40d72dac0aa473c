// What a rank of torchrun, or of a launcher that sets the same variables, looks out for while it waits for the others.
import { existsSync } from "node:fs";
import { BuncclError, note } from "../../core/error";
import type { Placement } from "./placement";
import { isLoopback } from "./rendezvous/interfaces";
import { REFUSAL } from "./rendezvous/protocol";

const LOOK_MS = 50;
const NOTE_MS = 5000;

/** Whether `MASTER_ADDR` gave the address, in a job that may have other machines. */
function usesMasterAddress({ launcher, isLocal }: Placement): boolean {
  return launcher === "torchrun" && !isLocal && !process.env.BUNCCL_RENDEZVOUS;
}

/** Kubernetes operators give rank 0 `localhost`, and the others its real name. PyTorch's store listens everywhere. */
export function mayMeanAllAddresses(placement: Placement): boolean {
  return usesMasterAddress(placement) && placement.rendezvous!.host === "localhost";
}

/** Returns a function to call during the wait. It throws once this rank's agent has gone on to another attempt. */
export function torchrunCheck(placement: Placement): () => void {
  const { rank, attempt, rendezvous } = placement;
  const { host } = rendezvous!;
  // An agent makes a folder for each attempt, before it starts that attempt's ranks.
  const [, logs] = /^(.*\/attempt_)\d+\/\d+\/[^/]+$/.exec(process.env.TORCHELASTIC_ERROR_FILE ?? "") ?? [];
  const isConfined = usesMasterAddress(placement) && (isLoopback(host) || (host === "localhost" && rank > 0));
  let noteAt = isConfined && !Number(process.env.LOCAL_RANK) ? performance.now() + NOTE_MS : Number.POSITIVE_INFINITY;
  let lookAt = 0;
  return () => {
    const now = performance.now();
    if (now < lookAt) return;
    if (attempt && logs && existsSync(`${logs}${attempt.count + 1}`))
      throw new BuncclError("unavailable", `Rank ${rank} cannot join: ${REFUSAL.stale}.`);
    lookAt = now + LOOK_MS;
    if (now < noteAt) return;
    noteAt = Number.POSITIVE_INFINITY;
    note(
      `Rank ${rank} is waiting for the other ranks at MASTER_ADDR=${host}, which only this machine can reach. ` +
        "If the job has several machines, set it on each to the address of rank 0's.",
    );
  };
}
