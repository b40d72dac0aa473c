// The rendezvous runs in a Worker, so that it answers while the rank that hosts it computes.
import { basename } from "node:path";
import { Worker } from "node:worker_threads";
import { BuncclError } from "../../../core/error";
import type { Rendezvous } from "./address";
import { isLoopback } from "./interfaces";
import type { ServerOptions } from "./server";
import { SERVER_SOURCES } from "./server-sources";

const SERVE = `
  const { parentPort, workerData: { url, options, isEmpty } } = require("node:worker_threads");
  import(url).then(({ RendezvousServer }) => RendezvousServer.open(options)).then(
    (server) => {
      server.onEmpty = () => {
        server[Symbol.dispose]();
        Atomics.store(isEmpty, 0, 1);
        Atomics.notify(isEmpty, 0);
      };
      parentPort.postMessage(server.port);
    },
    (error) => parentPort.postMessage(error.message),
  );`;

export interface ServerThread {
  /** Where this machine reaches it. */
  readonly rendezvous: Rendezvous;
  /** Blocks until every client has left, or for this long. */
  outlastClients(milliseconds?: number): void;
  /** Resolves once its port is free. */
  close(): Promise<unknown>;
}

export async function startServerThread(
  { host, ports, job }: Rendezvous,
  secret: string,
  choices?: Pick<ServerOptions, "widens" | "canShareSecret">,
): Promise<ServerThread> {
  // A machine's own name often stands for a loopback address there, so for any real name the server listens everywhere.
  const address = host === "localhost" ? "127.0.0.1" : isLoopback(host) ? host : undefined;
  const options: ServerOptions = { address, ports, job, secret, ...choices };
  const isEmpty = new Int32Array(new SharedArrayBuffer(4));
  const worker = new Worker(SERVE, {
    eval: true,
    execArgv: [],
    workerData: { url: urlOf("server"), options, isEmpty },
  });
  const answer = await new Promise<number | string>((resolve, reject) =>
    worker.on("message", resolve).on("error", reject),
  );
  worker.unref();
  if (typeof answer === "string") throw new BuncclError("unavailable", answer);
  return {
    rendezvous: { host: address ?? "127.0.0.1", ports: [answer], job },
    outlastClients: (milliseconds) => void Atomics.wait(isEmpty, 0, 0, milliseconds),
    close: () => worker.terminate(),
  };
}

const urls = new Map<string, string>();

/** Where any thread can import one of `SERVER_SOURCES` from. */
function urlOf(name: string): string {
  return urls.getOrInsertComputed(name, () => {
    const source = SERVER_SOURCES[name];
    if (source === undefined) throw new Error(`The rendezvous imports ${name}.ts, which server-sources.ts must list.`);
    // Transpiling drops the imports of types.
    const code = new Bun.Transpiler({ loader: "ts", target: "bun" })
      .transformSync(source)
      .replace(/(?<=from ")\.[^"]*/g, (path) => urlOf(basename(path)));
    return URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  });
}
