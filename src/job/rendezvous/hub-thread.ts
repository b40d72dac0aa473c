// The rendezvous runs in a Worker, so that it answers while the rank that hosts it computes.
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";
import { BuncclError } from "../../core/error";
import { Hub, type HubOptions } from "./hub";

export interface HubThread {
  readonly port: number;
  /** Blocks until every member has left, or for this long. */
  outlastMembers(milliseconds?: number): void;
}

export async function startHubThread(options: HubOptions): Promise<HubThread> {
  const isEmpty = new Int32Array(new SharedArrayBuffer(4));
  const worker = new Worker(new URL(import.meta.url), { workerData: { bunccl: { options, isEmpty } } });
  const answer = await new Promise<number | string>((resolve, reject) =>
    worker.on("message", resolve).on("error", reject),
  );
  worker.unref();
  if (typeof answer === "string") throw new BuncclError("unavailable", answer);
  return { port: answer, outlastMembers: (milliseconds) => void Atomics.wait(isEmpty, 0, 0, milliseconds) };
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
