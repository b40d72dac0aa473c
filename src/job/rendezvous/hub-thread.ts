// The rendezvous runs in a Worker, so that it answers while the rank that hosts it computes.
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";
import { BuncclError } from "../../core/error";
import type { Rendezvous } from "./address";
import { Hub, type HubOptions } from "./hub";
import { isLoopback } from "./interfaces";

export interface HubThread {
  /** Where this machine reaches it. */
  readonly rendezvous: Rendezvous;
  /** Blocks until every member has left, or for this long. */
  outlastMembers(milliseconds?: number): void;
}

export async function startHubThread({ host, ports, job }: Rendezvous, secret: string): Promise<HubThread> {
  // A machine's own name often stands for a loopback address there, so for any real name the hub listens everywhere.
  const address = host === "localhost" ? "127.0.0.1" : isLoopback(host) ? host : undefined;
  const options: HubOptions = { address, ports, job, secret };
  const isEmpty = new Int32Array(new SharedArrayBuffer(4));
  const worker = new Worker(new URL(import.meta.url), { workerData: { bunccl: { options, isEmpty } } });
  const answer = await new Promise<number | string>((resolve, reject) =>
    worker.on("message", resolve).on("error", reject),
  );
  worker.unref();
  if (typeof answer === "string") throw new BuncclError("unavailable", answer);
  return {
    rendezvous: { host: address ?? "127.0.0.1", ports: [answer], job },
    outlastMembers: (milliseconds) => void Atomics.wait(isEmpty, 0, 0, milliseconds),
  };
}

if (!isMainThread && workerData?.bunccl) {
  const { options, isEmpty } = workerData.bunccl as { options: HubOptions; isEmpty: Int32Array };
  Hub.open(options).then(
    (hub) => {
      hub.onEmpty = () => {
        hub[Symbol.dispose]();
        Atomics.store(isEmpty, 0, 1);
        Atomics.notify(isEmpty, 0);
      };
      parentPort!.postMessage(hub.port);
    },
    (error: Error) => parentPort!.postMessage(error.message),
  );
}
