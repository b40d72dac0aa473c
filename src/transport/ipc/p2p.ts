import type { Steps } from "../../core/operation";
import { type DeviceArray, type Export, onDemand, type Reference } from "../../cuda/internal";
import type { GpuTransfers } from "../p2p/gpu";
import type { GpuChannel } from "../transport";
import { FLAG } from "./flag-layout";

interface ExportedRange {
  readonly reference: Reference;
  readonly offset: number;
  readonly bytes: number;
}

/**
 * Transfers from one rank to another on the same machine: the receiver copies from the sender's mapped memory.
 *
 * A stream is told to wait for a flag only once the peer has enqueued its raising, so transfers cannot deadlock.
 */
export function connectIpc(transfers: GpuTransfers): GpuChannel {
  const { gpu, connection, stream } = transfers;
  const { flags, control } = gpu;
  const [own, peer] = [control.ring.rank, control.members.localRankOf(connection.peer)];
  const [raised, awaited] = connection.sends ? [FLAG.offered, FLAG.fetched] : [FLAG.fetched, FLAG.offered];
  const { MemoryOps } = onDemand.memoryOps();
  const raise = new MemoryOps([flags.addressOf(raised, peer, own)], []);
  const wait = new MemoryOps([], [flags.addressOf(awaited, own, peer)]);

  /** Sends all or the next part of a transfer, from within an export. */
  function* send({ reference, value }: Pick<Export, "reference" | "value">, address: number, bytes: number): Steps {
    raise.enqueue(stream);
    yield* connection.sendControl({ reference, offset: address - value, bytes } satisfies ExportedRange);
    yield* connection.receiveControl();
    wait.enqueue(stream);
  }

  function* receive(address: number, total: number): Steps {
    for (let done = 0; done < total; ) {
      const { reference, offset, bytes } = yield* connection.receiveControl<ExportedRange>();
      const source = gpu.memoryOf(connection.peer, reference).addressOf(reference.slot, reference.generation);
      wait.enqueue(stream);
      stream.copy(address + done, source + offset, bytes);
      raise.enqueue(stream);
      yield* connection.sendControl(null);
      done += bytes;
    }
  }

  return (array, address, bytes) => {
    if (!connection.sends) return receive(address, bytes);
    const exported = (array as DeviceArray).allocation.exportForPeers();
    if (exported) return send(exported, address, bytes);
    return transfers.through("gpu", address, bytes, (scratch, slot, size) =>
      send((scratch.array as DeviceArray).allocation.export(), slot, size),
    );
  };
}
