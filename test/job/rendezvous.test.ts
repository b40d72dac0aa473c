// The rendezvous, on loopback.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { once } from "node:events";
import { chmodSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { portsFor } from "../../src/job/bootstrap/rendezvous/address";
import { RendezvousClient } from "../../src/job/bootstrap/rendezvous/client";
import { filterForNccl, filterInterfaces } from "../../src/job/bootstrap/rendezvous/interfaces";
import { frame, jobDigest, newNonce, PROTOCOL } from "../../src/job/bootstrap/rendezvous/protocol";
import { RendezvousServer } from "../../src/job/bootstrap/rendezvous/server";
import { full, needs } from "../support/needs";
import {
  CLI,
  expectSuccess,
  freePort,
  newFolder,
  passAlone,
  run,
  runAlone,
  scriptOf,
  sortedLines,
  torchrun,
} from "../support/processes";
import { assertFails, assertRejects, randomSource } from "../support/reference";

setDefaultTimeout(120_000);

const SECRET = "a test's own secret";
const openServer = () => RendezvousServer.open({ address: "127.0.0.1", ports: [0], job: "job", secret: SECRET });
const claimOf = (rank, size) => ({
  room: "rank",
  rank,
  size,
  info: { host: "here", pid: 100 + rank, fd: 3, ranks: 1 },
});

function joinServer({ port }, rank, { size = 2, secret = SECRET, job = "job", timeout = 20_000 } = {}) {
  return RendezvousClient.join({ host: "127.0.0.1", ports: [port], job }, secret, claimOf(rank, size), timeout);
}

async function expectMessage(from, to, rank) {
  const message = Uint8Array.from({ length: 5000 }, (_, i) => i);
  from.send([rank], message);
  let got = to.receive();
  for (; !got; got = to.receive()) await Bun.sleep(1);
  expect(new Uint8Array(got.message)).toEqual(message);
}

describe("the rendezvous server", () => {
  test("admits only those that hold the secret, belong to the job, and claim a free place", async () => {
    using server = await openServer();
    const first = joinServer(server, 0);
    await assertRejects(
      joinServer(server, 1, { secret: "another" }),
      "unavailable",
      /Rank 1 cannot join .*127.0.0.1:\d+: its secret differs/,
    );
    await assertRejects(
      joinServer(server, 1, { job: "other", timeout: 300 }),
      "timeout",
      /127.0.0.1:\d+ through lo: it belongs to another job/,
    );
    await assertRejects(joinServer(server, 1, { size: 3 }), "unavailable", /counts 3 ranks, but the job has 2/);
    await assertRejects(joinServer(server, 0), "unavailable", /process 100 on here has already joined as rank 0/);
    const clients = await Promise.all([first, joinServer(server, 1)]);
    expect(clients[0].peers.map(({ pid }) => pid)).toEqual([100, 101]);
    await expectMessage(...clients, 1);
  });

  test("names those that have not come", async () => {
    using server = await openServer();
    const tries = [0, 2].map((rank) => joinServer(server, rank, { size: 4, timeout: 300 * (1 + 5 * rank) }));
    tries[1].catch(() => {});
    expect((await assertRejects(tries[0], "timeout", /300 ms for ranks 1, 3 at the rendezvous/)).ranks).toEqual([1, 3]);
  });

  test("drops what is malformed or too long, and the job goes on", async () => {
    using server = await openServer();
    const first = joinServer(server, 0);
    const random = randomSource(1);
    const inputs = [
      Buffer.from("GET / HTTP/1.1\r\n\r\n"),
      Buffer.alloc(8, 0xff),
      Buffer.alloc(8),
      Buffer.from(Array.from({ length: 100_000 }, () => random() * 256)),
      frame({ type: "message", to: [0], more: false }, Buffer.from("before joining")),
      frame({ type: "join", claim: claimOf(-1, 2), nonce: newNonce(), proof: newNonce() }),
      frame({ type: "join", claim: claimOf(1, 2), nonce: newNonce(), proof: newNonce() }),
      frame({ type: "join", claim: claimOf(1, 2) }, Buffer.alloc(5000)),
    ];
    for (const input of inputs) {
      const socket = connect(server.port, "127.0.0.1").on("error", () => {});
      socket.resume().write(input);
      await new Promise((closed) => socket.on("close", closed));
    }
    await expectMessage(...(await Promise.all([first, joinServer(server, 1)])), 1);
  });
});

describe("a rendezvous client", () => {
  async function withServer(onConnection, body) {
    const server = createServer((socket) => onConnection(socket.on("error", () => {}))).listen(0, "127.0.0.1");
    await once(server, "listening");
    try {
      await body(server.address());
    } finally {
      server.close();
    }
  }

  test("sends nothing to another service that holds the port", async () => {
    let received = 0;
    const greet = (socket) => socket.on("data", ({ length }) => (received += length)).write("SSH-2.0-a test's own\r\n");
    await withServer(greet, (server) =>
      assertRejects(joinServer(server, 1, { timeout: 300 }), "timeout", /does not speak bunccl's protocol/),
    );
    expect(received).toBe(0);
  });

  test("refuses a server that does not hold the secret", async () => {
    const pretend = (socket) => {
      socket.write(frame({ type: "bunccl", protocol: PROTOCOL, job: jobDigest("job"), nonce: newNonce() }));
      socket.on("data", () => socket.write(frame({ type: "welcome", proof: newNonce() })));
    };
    await withServer(pretend, (server) =>
      assertRejects(joinServer(server, 1), "unavailable", /does not hold the job's secret/),
    );
  });
});

test("the secret's file is made private, read however it was saved, and refused if others can read it", async () => {
  const HOME = newFolder();
  const path = join(HOME, ".bunccl/secret");
  const show = async () => console.log((await import("../../src/job/bootstrap/rendezvous/secret")).jobSecret());
  const options = { env: { HOME, BUNCCL_SECRET: "" } };
  const secrets = await Promise.all([1, 2, 3, 4].map(() => passAlone(show, options)));
  expect([new Set(secrets).size, statSync(path).mode & 0o777, readFileSync(path, "utf8")]).toEqual([
    1,
    0o600,
    secrets[0],
  ]);
  writeFileSync(path, `\ufeff${secrets[0].trim()} \r\n\r\n`);
  expect(await passAlone(show, options)).toBe(secrets[0]);
  chmodSync(path, 0o644);
  expect((await runAlone(show, options)).stderr).toContain(`Run: chmod 600 ${path}`);
});

async function sum() {
  using comm = await init({ timeout: 30_000 });
  const x = Int32Array.of(comm.rank + 1);
  comm.allReduce(x);
  console.log(`${comm.rank} ${comm.localRank} ${x[0]}`);
}

describe("bunccl run --nodes, with every launcher on one machine,", () => {
  const node = (rank, ranks, port, script) =>
    run([...CLI, ...`run -n ${ranks} --nodes 2 --node-rank ${rank} --rendezvous 127.0.0.1:${port}`.split(" "), script]);

  full.test("joins them in shared memory, whichever starts first, and again at once on the same port", async () => {
    const [port, script] = [freePort(), scriptOf(sum)];
    for (const delay of [300, 0]) {
      const results = await Promise.all([
        Bun.sleep(delay).then(() => node(0, 1, port, script)),
        node(1, 2, port, script),
      ]);
      expect(results.map(expectSuccess).map(sortedLines)).toEqual([["0 0 6"], ["1 1 6", "2 2 6"]]);
    }
  });

  test("names a port that is taken", async () => {
    using holder = Bun.listen({ hostname: "127.0.0.1", port: 0, socket: { data() {} } });
    const { status, stderr } = await node(0, 1, holder.port, scriptOf(sum));
    expect([status, stderr]).toEqual([
      1,
      expect.stringContaining(`127.0.0.1, port ${holder.port}: another program or job holds it`),
    ]);
  });
});

describe("ranks that torchrun or srun started on one machine", () => {
  const launch = (size, variables) =>
    Promise.all(Array.from({ length: size }, (_, rank) => passAlone(sum, { env: variables(String(rank)) })));
  const asTorchrun = (size, MASTER_PORT) =>
    launch(size, (RANK) => ({
      RANK,
      WORLD_SIZE: `${size}`,
      LOCAL_WORLD_SIZE: `${size}`,
      MASTER_ADDR: "127.0.0.1",
      MASTER_PORT,
    }));

  test("keep apart from another job that starts at the same moment", async () => {
    const results = await Promise.all([asTorchrun(2, `${process.pid}1`), asTorchrun(3, `${process.pid}2`)]);
    expect(results).toEqual([
      ["0 0 3\n", "1 1 3\n"],
      ["0 0 6\n", "1 1 6\n", "2 2 6\n"],
    ]);
  });

  test("listen only on loopback when the address is localhost", async () => {
    const script = async () => {
      const { startServerThread } = await import("../../src/job/bootstrap/rendezvous/server-thread");
      const { rendezvous } = await startServerThread({ host: "localhost", ports: [0], job: "job" }, "secret");
      const port = rendezvous.ports[0].toString(16).toUpperCase().padStart(4, "0");
      console.log((await Bun.file("/proc/net/tcp").text()).includes(` 0100007F:${port} `));
    };
    expect(await passAlone(script)).toBe("true\n");
  });

  test("move on from a port that is taken", async () => {
    const BUNCCL_JOB_ID = crypto.randomUUID();
    using _holder = Bun.listen({ hostname: "127.0.0.1", port: portsFor(BUNCCL_JOB_ID)[0], socket: { data() {} } });
    const step = { SLURM_STEP_NUM_TASKS: "2", SLURM_STEP_ID: "0", SLURM_STEP_NUM_NODES: "1", BUNCCL_JOB_ID };
    expect(await launch(2, (SLURM_PROCID) => ({ ...step, SLURM_PROCID }))).toEqual(["0 0 3\n", "1 1 3\n"]);
  });
});

needs("torchrun", "torchrun itself", () => {
  test("starts a job", async () => {
    const output = expectSuccess(await torchrun(3, [process.execPath, scriptOf(sum)]));
    expect(sortedLines(output)).toEqual(["0 0 6", "1 1 6", "2 2 6"]);
  });
});

describe("interfaces", () => {
  const interfaces = {
    lo: ["127.0.0.1", "::1"],
    docker0: ["172.17.0.1"],
    "br-x": ["172.18.0.1"],
    cali123: ["fe80::1"],
    eth0: ["10.0.0.5"],
    "eth0.5": ["10.5.0.5"],
  };

  test.each([
    ["^docker0", "br-x cali123 eth0 eth0.5"],
    ["^=docker0,br-x,cali123,eth0.5", "eth0"],
    ["=eth0", "eth0"],
    ["eno1,eth0", "eth0 eth0.5"],
    [" eno1, eth0.5 ", "eth0.5"],
    ["lo", "lo"],
  ])("are filtered by %j as NCCL would, but never to loopback by accident", (filter, expected) => {
    expect(filterInterfaces(filter, interfaces).join(" ")).toBe(expected);
  });

  test("are listed if none matches", () => {
    assertFails(
      () => filterInterfaces("ib", interfaces),
      "unavailable",
      /"ib".*lo \(127.0.0.1\), docker0 \(172.17.0.1\).*eth0.5/,
    );
  });

  test.each([
    [undefined, "10.0.0.5", "=eth0"],
    [undefined, "::ffff:10.5.0.5", "=eth0.5"],
    [undefined, "127.0.0.1", undefined],
    ["^docker0", "10.0.0.5", "=eth0"],
    ["^docker0,eth0", "10.0.0.5", "=br-x,cali123"],
    ["eth0.5", "10.0.0.5", undefined],
  ])("with the filter %j and the working address %s, NCCL is given %s", (filter, address, expected) => {
    expect(filterForNccl(filter, address, interfaces)).toBe(expected);
  });
});

full.test("launchers that miss each other say so before their deadline", async () => {
  const launch = (node) => {
    const place = ["--nodes", "2", "--node-rank", `${node}`, "--rendezvous", `127.0.0.1:${freePort()}`];
    return run([...CLI, "run", "-n", "1", ...place, "true"], { env: { BUNCCL_TIMEOUT: "2000" } });
  };
  const [first, second] = await Promise.all([0, 1].map(launch));
  expect(first.stderr).toMatch(/Node 0 has been waiting \d+ s for node 1 at .*\n.*Waited 2000 ms for node 1/);
  expect(second.stderr).toMatch(/Node 1 has been trying for \d+ s to reach .*refused.*\n.*tried for 2000 ms/i);
});
