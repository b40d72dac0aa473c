// A client of PyTorch's TCPStore. Its libuv server and its older one speak the same protocol, since PyTorch 2.2.
import { BuncclError } from "../../core/error";
import { KiB } from "../../core/size";
import { WaitClock } from "../../core/wait-clock";
import { showAddress } from "../../job/bootstrap/rendezvous/address";
import { PolledSocket, resolveHost } from "../../job/bootstrap/rendezvous/socket";

/** From c10d's `QueryType`. */
const QUERY = { validate: 0, set: 1, get: 3, add: 4, check: 5 };
const MAGIC = 0x3c85f7ce;
const READY = 0;
/** Nothing that is read here is long, so a greater length is some other protocol's bytes. */
const LONGEST_VALUE = 64 * KiB;

/** How long one try waits for its first answer. After a silence, the next waits twice as long. */
const GREETING_MS = 3000;
/** A store that is crowded, or is ending, hangs up too. One that does so this often has not understood. */
const MOST_HANG_UPS = 20;
const RETRY_MS = 100;
/** The resolver blocks for up to this long if its name servers are silent. */
const LOOKUP_MS = 30_000;

/** Numbers go in the machine's own byte order. */
const int64 = (value: number): Uint8Array => new Uint8Array(BigInt64Array.of(BigInt(value)).buffer);

function sized(data: string | Uint8Array): Uint8Array {
  const bytes = Buffer.from(data);
  return Buffer.concat([int64(bytes.length), bytes]);
}

/** Keys are as on the wire, with every prefix. It takes one request at a time, and all share one deadline. */
export class TcpStore implements Disposable {
  /** As it should appear in a message. */
  readonly name: string;
  readonly #timeout: number;
  readonly #clock = new WaitClock();
  #socket!: PolledSocket;
  #unread: Buffer = Buffer.alloc(0);

  /** The store may start later than its client. `ownKey` is one that no other client uses. */
  static async connect(host: string, port: number, ownKey: string, timeout: number): Promise<TcpStore> {
    const store = new TcpStore(`PyTorch's store at ${showAddress(host, [port])}`, timeout);
    let [problem, patience, hangUps] = ["no answer", GREETING_MS, 0];
    do {
      let endpoints: ReturnType<typeof resolveHost> = [];
      try {
        endpoints = resolveHost(host, port);
      } catch (error) {
        problem = (error as Error).message;
      }
      store.#clock.read(LOOKUP_MS);
      for (const endpoint of endpoints) {
        const socket = new PolledSocket(endpoint);
        const outcome = await store.#greet(socket, ownKey, patience);
        if (outcome === "understood") return store;
        // A try that the deadline cuts short says less than the one before it.
        if (socket.problem || !store.#isLate()) problem = socket.problem ?? "no answer";
        if (outcome === "silent") patience *= 2;
        socket[Symbol.dispose]();
        if (outcome === "wrong") throw store.#unknown("it gave a wrong answer");
        if (outcome === "hung up" && ++hangUps === MOST_HANG_UPS) throw store.#unknown("it hangs up when greeted");
      }
    } while (await store.pause());
    throw new BuncclError(
      "timeout",
      `Tried for ${timeout} ms to reach ${store.name} (${problem}). Check that MASTER_ADDR and MASTER_PORT are ` +
        "those of a job that runs PyTorch 2.2 or later, and that no firewall is in the way.",
    );
  }

  private constructor(name: string, timeout: number) {
    this.name = name;
    this.#timeout = timeout;
  }

  /** The store does not answer this request, so a second one makes sure that it has arrived. */
  async set(key: string, value: string | Uint8Array): Promise<void> {
    this.#send(QUERY.set, sized(key), sized(value));
    await this.#has(key);
  }

  /** A key's value, if it has one yet. */
  async get(key: string): Promise<Uint8Array | undefined> {
    // The older server hangs up on a client that asks for a missing key.
    if (!(await this.#has(key))) return undefined;
    this.#send(QUERY.get, sized(key));
    const length = await this.#readNumber();
    if (length < 0 || length > LONGEST_VALUE) throw this.#unknown(`it announced a value of ${length} bytes`);
    return this.#read(length);
  }

  /** Returns the new count. A key starts at 0. */
  add(key: string, amount: number): Promise<number> {
    this.#send(QUERY.add, sized(key), int64(amount));
    return this.#readNumber();
  }

  /** Rests between two looks, and tells whether there is time for another. */
  async pause(): Promise<boolean> {
    await Bun.sleep(RETRY_MS);
    return this.#clock.read(RETRY_MS) < this.#timeout;
  }

  [Symbol.dispose](): void {
    this.#socket[Symbol.dispose]();
  }

  /** The store tells no version, and has had PING only since 2.5. So a value is stored, and must come back. */
  async #greet(
    socket: PolledSocket,
    key: string,
    patience: number,
  ): Promise<"understood" | "wrong" | "hung up" | "silent" | "absent"> {
    [this.#socket, this.#unread] = [socket, Buffer.alloc(0)];
    const [value, end] = [sized(crypto.randomUUID()), this.#clock.read() + patience];
    const givesUp = (): boolean => this.#isLate() || this.#clock.read() > end;
    // A socket takes its first bytes once it has connected.
    const validation = Buffer.concat([Uint8Array.of(QUERY.validate), new Uint8Array(Uint32Array.of(MAGIC).buffer)]);
    socket.write(validation, Math.min(patience, this.#timeout));
    this.#clock.read(patience);
    if (socket.problem) return "absent";
    this.#send(QUERY.set, sized(key), value);
    this.#send(QUERY.get, sized(key));
    await this.#receive(value.length, givesUp);
    const answer = this.#take(value.length);
    if (!answer.equals(value.subarray(0, answer.length))) return "wrong";
    return answer.length === value.length ? "understood" : socket.problem ? "hung up" : "silent";
  }

  async #has(key: string): Promise<boolean> {
    this.#send(QUERY.check, int64(1), sized(key));
    return (await this.#read(1))[0] === READY;
  }

  #send(query: number, ...parts: Uint8Array[]): void {
    this.#socket.write(Buffer.concat([Uint8Array.of(query), ...parts]), this.#timeout);
  }

  async #readNumber(): Promise<number> {
    return Number(new BigInt64Array(Uint8Array.from(await this.#read(8)).buffer)[0]);
  }

  async #read(bytes: number): Promise<Buffer> {
    // The last look before the deadline still gets its answer, so that the error can say what is missing.
    await this.#receive(bytes, () => this.#clock.read() > this.#timeout + GREETING_MS);
    if (this.#unread.length >= bytes) return this.#take(bytes);
    const { problem } = this.#socket;
    if (!problem) throw new BuncclError("timeout", `Waited ${this.#timeout} ms at ${this.name}, which is silent.`);
    throw new BuncclError("peer-lost", `Lost ${this.name} (${problem}). Look at the job's output for the cause.`);
  }

  async #receive(bytes: number, givesUp: () => boolean): Promise<void> {
    while (this.#unread.length < bytes) {
      const chunk = this.#socket.read();
      if (chunk) this.#unread = Buffer.concat([this.#unread, chunk]);
      else if (this.#socket.problem || givesUp()) return;
      else await Bun.sleep(1);
    }
  }

  #take(bytes: number): Buffer {
    const taken = this.#unread.subarray(0, bytes);
    this.#unread = this.#unread.subarray(bytes);
    return taken;
  }

  #isLate(): boolean {
    return this.#clock.read() >= this.#timeout;
  }

  #unknown(sign: string): BuncclError {
    return new BuncclError(
      "unavailable",
      `${this.name} is of an unknown version, or is no store: ${sign}. bunccl knows the stores of PyTorch 2.2 ` +
        "to 2.14. Check MASTER_ADDR and MASTER_PORT.",
    );
  }
}
