// What the rendezvous and its members say to each other. A frame is two 32-bit lengths, a JSON head and a body.
import { createHmac, timingSafeEqual } from "node:crypto";
import * as z from "zod/mini";
import { MAX_JOB_RANKS } from "../../core/call";
import { KiB, MiB } from "../../core/size";

export const PROTOCOL = 1;

/** The largest frame before the other side has proved itself, and after. */
const STRANGER_FRAME_BYTES = 4 * KiB;
export const MEMBER_FRAME_BYTES = 16 * MiB;
/** Longer mail goes in several frames. */
export const BODY_BYTES = MiB;

const PREFIX_BYTES = 8;

const rank = z.int().check(z.gte(0), z.lt(MAX_JOB_RANKS));
const ranks = z.array(rank).check(z.maxLength(MAX_JOB_RANKS));
const text = z.string().check(z.maxLength(1024));
const digest = z.string().check(z.regex(/^[0-9a-f]{64}$/));

/** What a member tells the rest about itself. A rank names its machine and its memory, and a launcher its ranks. */
const cardSchema = z.strictObject({
  host: z.string().check(z.maxLength(64)),
  pid: z.int().check(z.gte(0)),
  fd: z.int().check(z.gte(0)),
  ranks: rank,
});
export type Card = z.infer<typeof cardSchema>;

/** A job's ranks meet in one room, and the launchers of `bunccl run --nodes` in another. */
const claimSchema = z.strictObject({
  room: z.enum(["rank", "node"]),
  rank,
  size: z.int().check(z.gte(1), z.lte(MAX_JOB_RANKS)),
  card: cardSchema,
});
export type Claim = z.infer<typeof claimSchema>;

export const toHubSchema = z.discriminatedUnion("type", [
  z.strictObject({ type: z.literal("join"), claim: claimSchema, nonce: digest, proof: digest }),
  z.strictObject({ type: z.literal("mail"), to: ranks, more: z.boolean() }),
  z.strictObject({ type: z.literal("ask-missing") }),
  // From a launcher, which alone knows of a rank that ended before it joined.
  z.strictObject({ type: z.literal("ended"), rank, fate: text }),
]);
export type ToHub = z.infer<typeof toHubSchema>;

export const fromHubSchema = z.discriminatedUnion("type", [
  // The hub speaks first, so that nothing is ever sent to another service that happens to hold the port.
  z.strictObject({ type: z.literal("bunccl"), protocol: z.int(), job: digest, nonce: digest }),
  z.strictObject({ type: z.literal("refused"), reason: text }),
  z.strictObject({ type: z.literal("welcome"), proof: digest }),
  z.strictObject({ type: z.literal("start"), cards: z.array(cardSchema), calledAt: z.optional(text) }),
  z.strictObject({ type: z.literal("missing"), ranks }),
  z.strictObject({ type: z.literal("mail"), from: rank, more: z.boolean() }),
  z.strictObject({ type: z.literal("gone"), rank, fate: text }),
]);
export type FromHub = z.infer<typeof fromHubSchema>;

export function frame(head: ToHub | FromHub, body: Uint8Array = new Uint8Array()): Buffer {
  const json = Buffer.from(JSON.stringify(head));
  const prefix = Buffer.alloc(PREFIX_BYTES);
  prefix.writeUInt32LE(json.length, 0);
  prefix.writeUInt32LE(body.length, 4);
  return Buffer.concat([prefix, json, body]);
}

/** Cuts a stream into frames. */
export class FrameReader<Head> {
  limit = STRANGER_FRAME_BYTES;
  readonly #schema: z.ZodMiniType<Head>;
  #chunks: Buffer[] = [];
  #bytes = 0;

  constructor(schema: z.ZodMiniType<Head>) {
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
    return {
      head: this.#schema.parse(JSON.parse(data.toString("utf8", PREFIX_BYTES, headEnd))),
      body: data.subarray(headEnd, end),
    };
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
export function proofOf(secret: string, side: "hub" | "member", hubNonce: string, nonce: string, claim: Claim): string {
  const { room, rank, size, card } = claim;
  const signed = [side, hubNonce, nonce, room, rank, size, card.host, card.pid, card.fd, card.ranks];
  return createHmac("sha256", secret).update(JSON.stringify(signed)).digest("hex");
}

export function isSameProof(a: string, b: string): boolean {
  return timingSafeEqual(Buffer.from(a), Buffer.from(b));
}
