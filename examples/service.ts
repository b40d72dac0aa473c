// A web service that shards a table of counters over ranks. Rank 0 takes the requests, and the others own the keys.
//
//   bun examples/service.ts [port]
//   curl localhost:3000/apples        counts one more, and says which rank has them
//   curl -X DELETE localhost:3000     ends it
import { type Communicator, spawn } from "bunccl";

const FOREVER = { timeout: Number.POSITIVE_INFINITY };

export default (comm: Communicator, port: number) => (comm.rank === 0 ? front(comm, port) : shard(comm));

function shard(comm: Communicator): void {
  const counts = new Map<string, number>();
  for (;;) {
    // An idle rank sleeps here, for as long as rank 0 lives.
    const { value: key, tag } = comm.recvValue<string | null>({ from: 0, ...FOREVER });
    if (key === null) return;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    comm.sendValue({ key, count: counts.get(key), rank: comm.rank }, 0, { tag });
  }
}

async function front(comm: Communicator, port: number): Promise<void> {
  const { promise: ended, resolve: end } = Promise.withResolvers<void>();
  let requests = 0;
  const server = Bun.serve({
    hostname: "localhost",
    port,
    async fetch({ method, url }) {
      if (method === "DELETE") return new Response(void end());
      const key = new URL(url).pathname.slice(1);
      const owner = 1 + (Bun.hash.crc32(key) % (comm.size - 1));
      // Each request has a tag of its own, so answers may come in any order.
      const tag = requests++;
      await comm.async.sendValue(key, owner, { tag });
      return Response.json((await comm.async.recvValue({ from: owner, tag })).value);
    },
  });
  console.log(`Listening on ${server.url}`);
  await ended;
  await server.stop();
  for (let rank = 1; rank < comm.size; rank++) comm.sendValue(null, rank);
}

if (import.meta.main) await spawn(import.meta.path, { ranks: 4, data: Number(process.argv[2] ?? 3000) });
