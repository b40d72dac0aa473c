import { createServer, type Server, type Socket } from "node:net";
import { MAX_JOB_RANKS } from "../../../core/call";
import { BuncclError } from "../../../core/error";
import { isLoopback, plainAddress } from "./interfaces";
import { Newcomers } from "./newcomers";
import {
  CLIENT_FRAME_BYTES,
  type Claim,
  FrameReader,
  type FromServer,
  frame,
  isSameProof,
  jobDigest,
  newNonce,
  type PeerInfo,
  PROTOCOL,
  proofOf,
  REFUSAL,
  type ToServer,
  toServerSchema,
} from "./protocol";

/** How long a connection may take to prove itself. It is counted in ticks, of which a suspension takes only one. */
const HANDSHAKE_SECONDS = 10;
const BACKLOG = 4096;

/** How long ranks that are all on this machine have to meet, before a server that `widens` listens for others. */
const WIDEN_MS = 2000;

export interface ServerOptions {
  /** The address to listen on, or undefined for all of them. */
  readonly address: string | undefined;
  /** It takes the first that is free. */
  readonly ports: readonly number[];
  readonly job: string;
  readonly secret: string;
  /** Whether it goes on to listen on all addresses if clients are missing. */
  readonly widens?: boolean;
  /** Whether clients can get a secret elsewhere. If one comes with another secret, all are then sent away to do so. */
  readonly canShareSecret?: boolean;
}

type Client = Claim & { readonly room: "rank" | "node" };

class Room {
  size: number | undefined;
  readonly peers = new Map<number, PeerInfo>();
  readonly sockets = new Map<number, Socket>();
  readonly exitReasons = new Map<number, string>();
  /** The agent of each client that has one, and the latest count that each agent's ranks have brought. */
  readonly agents = new Map<number, string>();
  readonly counts = new Map<string, number>();

  get hasStarted(): boolean {
    return this.peers.size === this.size;
  }

  broadcast(head: FromServer): void {
    const data = frame(head);
    for (const socket of this.sockets.values()) socket.write(data);
  }

  /** Before the start, frees a client's place as if it had never come. */
  evict(rank: number, reason: string): void {
    this.sockets.get(rank)?.end(frame({ type: "refused", reason }));
    for (const map of [this.peers, this.sockets, this.agents]) map.delete(rank);
  }

  lose(rank: number, exitReason: string): void {
    if (this.exitReasons.has(rank)) return;
    this.exitReasons.set(rank, exitReason);
    this.sockets.delete(rank);
    this.broadcast({ type: "gone", rank, exitReason });
  }
}

/**
 * The rendezvous server. It admits those that prove they hold the job's secret, introduces them once all have come,
 * passes their messages on, and tells them who has gone. Whatever else connects is dropped, and changes nothing.
 */
export class RendezvousServer implements Disposable {
  /** Called when all clients have come, and the last has left. */
  onEmpty = (): void => {};
  readonly #options: ServerOptions;
  readonly port: number;
  #listener: Server;
  #secretsDiffer = false;
  readonly #rooms = { rank: new Room(), node: new Room() };
  readonly #newcomers = new Newcomers();
  readonly #sockets = new Set<Socket>();
  /** By its nonce, how to make a connection that has not joined the keepalive connection of one that has. */
  readonly #spares = new Map<string, (main: Socket) => void>();
  /** The address at which another machine reached this one. */
  #calledAt: string | undefined;

  static async open(options: ServerOptions): Promise<RendezvousServer> {
    const { address, ports } = options;
    let problem = "";
    for (const port of ports) {
      const listener = newServer();
      const error = await new Promise<NodeJS.ErrnoException | undefined>((done) => {
        listener.on("error", done).listen({ host: address, port, backlog: BACKLOG }, () => done(undefined));
      });
      if (!error) return new RendezvousServer(options, listener);
      problem = error.code === "EADDRINUSE" ? "another program or job holds it" : error.message;
    }
    throw new BuncclError(
      "unavailable",
      `The rendezvous cannot listen on ${address ?? "this machine"}, port ${ports.join(" or ")}: ${problem}. ` +
        "Give every machine another port, with --rendezvous or BUNCCL_RENDEZVOUS.",
    );
  }

  private constructor(options: ServerOptions, listener: Server) {
    this.#options = options;
    this.#listener = listener.on("connection", (socket) => this.#greet(socket));
    this.port = (listener.address() as { port: number }).port;
    if (options.widens) setTimeout(() => this.#widen(), WIDEN_MS).unref();
  }

  [Symbol.dispose](): void {
    this.#listener.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  #widen(): void {
    if (this.#rooms.rank.hasStarted || !this.#listener.listening) return;
    this.#listener.close();
    const listen = (host: string | undefined): Server =>
      newServer()
        .on("connection", (socket) => this.#greet(socket))
        .on("error", () => {
          // Another program has this port on another address.
          if (!host) this.#listener = listen(this.#options.address);
        })
        .listen({ host, port: this.port, backlog: BACKLOG });
    this.#listener = listen(undefined);
  }

  #greet(socket: Socket): void {
    const [reader, nonce] = [new FrameReader(toServerSchema), newNonce()];
    let seconds = 0;
    const deadline = setInterval(() => ++seconds >= HANDSHAKE_SECONDS && socket.destroy(), 1000);
    let client: Client | undefined;
    let isRefused = false;
    let exitReason = "died or exited";
    this.#sockets.add(socket);
    this.#spares.set(nonce, (main) => {
      clearInterval(deadline);
      // If it merely closes, the other may still have the client's last message to deliver.
      socket.on("error", (error) => isSilence(error) && main.destroy(error));
      main.on("close", () => socket.destroy());
    });

    socket.on("data", (chunk: Buffer) => {
      if (isRefused) return;
      try {
        reader.push(chunk);
        for (let next = reader.next(); next && !isRefused; next = reader.next()) {
          if (client) {
            this.#serve(client, socket, next.head, next.body);
            continue;
          }
          client = this.#admit(socket, next.head, nonce);
          isRefused = !client;
          if (client) clearInterval(deadline);
          if (client) reader.limit = CLIENT_FRAME_BYTES;
        }
      } catch {
        socket.destroy();
      }
    });
    socket.on("error", (error) => {
      if (isSilence(error)) exitReason = "went silent with its machine";
      socket.destroy();
    });
    socket.on("close", () => {
      this.#spares.delete(nonce);
      clearInterval(deadline);
      this.#sockets.delete(socket);
      if (!client || this.#rooms[client.room].sockets.get(client.rank) !== socket) return;
      this.#rooms[client.room].lose(client.rank, exitReason);
      if (client.room === "rank") this.#newcomers.waiting.delete(client.rank);
      this.#dismissIfEnded();
      const rooms = Object.values(this.#rooms);
      if (rooms.some((room) => room.hasStarted) && rooms.every((room) => room.sockets.size === 0)) this.onEmpty();
    });
    socket.write(frame({ type: "bunccl", protocol: PROTOCOL, job: jobDigest(this.#options.job), nonce }));
  }

  #admit(socket: Socket, head: ToServer, serverNonce: string): Client | undefined {
    if (head.type !== "join") throw new Error("it has not joined");
    const { claim, nonce, proof, keepalive = "" } = head;
    const { secret } = this.#options;
    const name = claim.room === "node" ? "node" : "rank";
    const room = this.#rooms[name];
    const isProven = !this.#secretsDiffer && isSameProof(proof, proofOf(secret, "client", serverNonce, nonce, claim));
    if (!isProven && this.#options.canShareSecret && !room.hasStarted) {
      this.#secretsDiffer = true;
      for (const rank of room.sockets.keys()) room.evict(rank, REFUSAL.secret);
    }
    const reason = isProven ? (this.#weighAttempt(room, claim) ?? this.#objectionTo(claim)) : REFUSAL.secret;
    if (reason) return void socket.end(frame({ type: "refused", reason }));

    this.#spares.delete(serverNonce);
    this.#spares.get(keepalive)?.(socket);
    this.#spares.delete(keepalive);
    const [here, there] = [plainAddress(socket.localAddress ?? ""), plainAddress(socket.remoteAddress ?? "")];
    if (here !== there && !isLoopback(there) && !this.#calledAt) {
      this.#calledAt = here;
      if (room.hasStarted) room.broadcast({ type: "called", at: here });
    }
    const isNewcomer = claim.room === "newcomer";
    const client = {
      ...claim,
      room: name,
      rank: isNewcomer ? this.#newcomers.nextRank(room.size!) : claim.rank,
    } as const;
    room.sockets.set(client.rank, socket);
    if (!isNewcomer) {
      if (claim.attempt) room.agents.set(claim.rank, claim.attempt.agent);
      room.size = claim.size;
      room.peers.set(claim.rank, claim.info);
    }

    socket.write(frame({ type: "welcome", proof: proofOf(secret, "server", serverNonce, nonce, claim) }));
    if (isNewcomer) socket.write(frame({ type: "admitted", rank: client.rank, calledAt: this.#calledAt }));
    for (const [rank, exitReason] of room.exitReasons) socket.write(frame({ type: "gone", rank, exitReason }));
    if (room.hasStarted && !isNewcomer) {
      const peers = Array.from({ length: claim.size }, (_, rank) => room.peers.get(rank)!);
      room.broadcast({ type: "start", peers, calledAt: this.#calledAt });
    }
    return client;
  }

  /** Once only newcomers that wait are left, nobody can let them in. */
  #dismissIfEnded(): void {
    const { sockets } = this.#rooms.rank;
    if (sockets.size > this.#newcomers.waiting.size) return;
    for (const socket of sockets.values()) socket.write(frame({ type: "refused", reason: REFUSAL.ended }));
  }

  /** Keeps the attempts of a job apart. Returns why the claim is refused, if it is. */
  #weighAttempt(room: Room, { attempt }: Claim): string | undefined {
    if (!attempt) return undefined;
    const { agent, count } = attempt;
    const latest = room.counts.get(agent) ?? count;
    if (count < latest) return REFUSAL.stale;
    room.counts.set(agent, count);
    const stale = count > latest ? [...room.agents.keys()].filter((rank) => room.agents.get(rank) === agent) : [];
    // Rank 0 runs this server. The next attempt's rank 0 will start another, which clients must be able to find.
    if (room.exitReasons.size > 0 || (stale.length > 0 && room.hasStarted) || stale.includes(0)) {
      this.#listener.close();
      return REFUSAL.over;
    }
    for (const rank of stale) room.evict(rank, REFUSAL.stale);
    return undefined;
  }

  #objectionTo({ room: name, rank, size }: Claim): string | undefined {
    if (name === "newcomer") {
      const { hasStarted, exitReasons, size: founders = 0 } = this.#rooms.rank;
      if (!hasStarted) return exitReasons.size > 0 ? REFUSAL.ended : REFUSAL.early;
      return founders + this.#newcomers.count < MAX_JOB_RANKS ? undefined : `the job has had ${MAX_JOB_RANKS} ranks`;
    }
    const room = this.#rooms[name];
    if (rank >= size || size !== (room.size ?? size))
      return `it counts ${size} ${name}s, but the job has ${room.size ?? "more"}`;
    const holder = room.peers.get(rank);
    return holder && `process ${holder.pid} on ${holder.host} has already joined as ${name} ${rank}`;
  }

  #serve(client: Client, socket: Socket, head: ToServer, body: Uint8Array): void {
    const room = this.#rooms[client.room];
    if (head.type === "message") {
      const data = frame({ type: "message", from: client.rank, more: head.more }, body);
      for (const rank of head.to) room.sockets.get(rank)?.write(data);
    } else if (head.type === "ask-missing") {
      const ranks = Array.from({ length: client.size }, (_, rank) => rank).filter((rank) => !room.peers.has(rank));
      socket.write(frame({ type: "missing", ranks }));
    } else if (head.type === "enlist" && client.room === "rank" && !room.peers.has(client.rank)) {
      this.#newcomers.waiting.add(client.rank);
      this.#dismissIfEnded();
    } else if (head.type === "claim" && client.room === "rank") {
      const ranks = this.#newcomers.claim(head.count);
      for (const rank of ranks) room.sockets.get(rank)?.write(frame({ type: "claimed-by", rank: client.rank }));
      socket.write(frame({ type: "claimed", ranks }));
    } else if (head.type === "ended" && client.room === "node") {
      // One that joined is lost through its own socket, after its last message.
      if (!this.#rooms.rank.peers.has(head.rank)) this.#rooms.rank.lose(head.rank, head.exitReason);
    } else {
      throw new Error("it may not send that");
    }
  }
}

/** Whether the kernel has given up a connection, as the other machine has not answered its keepalives for 20 s. */
function isSilence({ code }: NodeJS.ErrnoException): boolean {
  return /^E(TIMEDOUT|(HOST|NET)(UNREACH|DOWN))$/.test(code ?? "");
}

function newServer(): Server {
  return createServer({ noDelay: true, keepAlive: true, keepAliveInitialDelay: 10_000 });
}
