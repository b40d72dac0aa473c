// What the rendezvous server and its clients say to each other. A frame is two 32-bit lengths, a JSON head and a body.
import { createHmac, timingSafeEqual } from "node:crypto";
import { MAX_JOB_RANKS } from "../../../core/call";
import { KiB, MiB } from "../../../core/size";
import * as is from "./checks";

export const PROTOCOL = 3;

/** The largest frame before the other side has proved itself, and after. */
const STRANGER_FRAME_BYTES = 4 * KiB;
export const CLIENT_FRAME_BYTES = 16 * MiB;
/** A longer message goes in several frames. */
export const BODY_BYTES = MiB;

const PREFIX_BYTES = 8;

const rank = is.int(0, MAX_JOB_RANKS - 1);
const ranks = is.array(rank, MAX_JOB_RANKS);
const text = is.string(1024);
const digest = is.string(64, /^[0-9a-f]{64}$/);

/** What a client tells the rest about itself. A rank names its machine and its memory, and a launcher its ranks. */
const infoSchema = is.object({
  host: is.string(64),
  pid: is.int(),
  fd: is.int(),
  ranks: rank,
  /** The name of the file at `pid` and `fd`, and what tells which ranks may be able to open it. */
  memory: is.optional(is.object({ id: is.string(32, /^[0-9a-f]{32}$/), kernel: text, network: text })),
  /** Stands for the CPUs that it may use. */
  cpus: is.optional(text),
});
export type PeerInfo = is.Checked<typeof infoSchema>;

/** A launcher's agent on one machine, and how often it has restarted its ranks. Other agents count differently. */
const attemptSchema = is.object({ agent: text, count: is.int() });
export type Attempt = is.Checked<typeof attemptSchema>;

/** Reasons for a refusal that a client acts on. */
export const REFUSAL = {
  secret: "its secret differs from the rendezvous's. Set BUNCCL_SECRET, or copy ~/.bunccl/secret, on every machine",
  stale: "it is left over from an attempt that torchrun has since restarted",
  over: "that rendezvous is left over from an earlier attempt",
  early: "the job has not started",
  ended: "the job has ended",
} as const;

/** A job's ranks meet in one room, and the launchers of `bunccl run --nodes` in another. Newcomers are let into the first. */
const claimSchema = is.object({
  room: is.literal("rank", "node", "newcomer"),
  rank,
  size: is.int(1, MAX_JOB_RANKS),
  info: infoSchema,
  attempt: is.optional(attemptSchema),
});
export type Claim = is.Checked<typeof claimSchema>;

export const toServerSchema = is.union(
  // `keepalive` is the nonce with which the server greeted the client's second connection.
  is.object({
    type: is.literal("join"),
    claim: claimSchema,
    nonce: digest,
    proof: digest,
    keepalive: is.optional(digest),
  }),
  is.object({ type: is.literal("message"), to: ranks, more: is.boolean }),
  is.object({ type: is.literal("ask-missing") }),
  // A newcomer is free to be claimed, and a rank takes some.
  is.object({ type: is.literal("enlist") }),
  is.object({ type: is.literal("claim"), count: is.optional(rank) }),
  // From a launcher, which alone knows of a rank that ended before it joined.
  is.object({ type: is.literal("ended"), rank, exitReason: text }),
);
export type ToServer = is.Checked<typeof toServerSchema>;

export const fromServerSchema = is.union(
  // The server speaks first, so that nothing is ever sent to another service that happens to hold the port.
  is.object({ type: is.literal("bunccl"), protocol: is.int(), job: digest, nonce: digest }),
  is.object({ type: is.literal("refused"), reason: text }),
  is.object({ type: is.literal("welcome"), proof: digest }),
  is.object({ type: is.literal("start"), peers: is.array(infoSchema, MAX_JOB_RANKS), calledAt: is.optional(text) }),
  is.object({ type: is.literal("admitted"), rank, calledAt: is.optional(text) }),
  is.object({ type: is.literal("called"), at: text }),
  is.object({ type: is.literal("claimed"), ranks }),
  is.object({ type: is.literal("claimed-by"), rank }),
  is.object({ type: is.literal("missing"), ranks }),
  is.object({ type: is.literal("message"), from: rank, more: is.boolean }),
  is.object({ type: is.literal("gone"), rank, exitReason: text }),
);
export type FromServer = is.Checked<typeof fromServerSchema>;

export function frame(head: ToServer | FromServer, body: Uint8Array = new Uint8Array()): Buffer {
  const json = Buffer.from(JSON.stringify(head));
  const prefix = Buffer.alloc(PREFIX_BYTES);
  prefix.writeUInt32LE(json.length, 0);
  prefix.writeUInt32LE(body.length, 4);
  return Buffer.concat([prefix, json, body]);
}

/** Cuts a stream into frames. */
export class FrameReader<Head> {
  limit = STRANGER_FRAME_BYTES;
  readonly #schema: is.Check<Head>;
  #chunks: Buffer[] = [];
  #bytes = 0;

  constructor(schema: is.Check<Head>) {
    this.#schema = schema;
  }

  /** Keeps the chunk. */
  push(chunk: Buffer): void {
    this.#chunks.push(chunk);
    this.#bytes += chunk.length;
  }

  /** The next whole frame. It throws if that is too long or malformed, and the stream is then of no more use. */
  next(): { head: Head; body: Uint8Array } | undefined {
    if (this.#bytes < PREFIX_BYTES) return undefined;
    const prefix = this.#joined(PREFIX_BYTES);
    const headEnd = PREFIX_BYTES + prefix.readUInt32LE(0);
    const end = headEnd + prefix.readUInt32LE(4);
    if (end > this.limit) throw new Error("a message is too long");
    if (this.#bytes < end) return undefined;
    const data = this.#joined(end);
    this.#chunks[0] = data.subarray(end);
    this.#bytes -= end;
    const head: unknown = JSON.parse(data.toString("utf8", PREFIX_BYTES, headEnd));
    if (!this.#schema(head)) throw new Error("a message is malformed");
    return { head, body: data.subarray(headEnd, end) };
  }

  #joined(bytes: number): Buffer {
    if (this.#chunks[0]!.length < bytes) this.#chunks = [Buffer.concat(this.#chunks)];
    return this.#chunks[0]!;
  }
}

export function newNonce(): string {
  return crypto.getRandomValues(new Uint8Array(32)).toHex();
}

/** A job's name is not secret, but strangers are shown only this. */
export function jobDigest(job: string): string {
  return Bun.SHA256.hash(job, "hex");
}

/** Shows that one side holds the secret. It is bound to both nonces, so it cannot be replayed or reflected. */
export function proofOf(
  secret: string,
  side: "server" | "client",
  serverNonce: string,
  nonce: string,
  claim: Claim,
): string {
  const { room, rank, size, info } = claim;
  const signed = [
    side,
    serverNonce,
    nonce,
    room,
    rank,
    size,
    info.host,
    info.pid,
    info.fd,
    info.memory?.id,
    info.ranks,
    claim.attempt,
  ];
  return createHmac("sha256", secret).update(JSON.stringify(signed)).digest("hex");
}

export function isSameProof(a: string, b: string): boolean {
  return timingSafeEqual(Buffer.from(a), Buffer.from(b));
}
