// An export as bytes that a caller can send anywhere. They mean something only on this machine, while the exporter lives.
import { ELEMENT_TYPES, type ElementType } from "../../core/element";
import { show, usageError } from "../../core/error";
import { type Reference, SLOTS } from "./table";

const MAGIC = { array: 0x62756e_01, event: 0x62756e_02 } as const;
const FIELDS = 10;

/** Which elements of an export an array is. */
interface View {
  readonly type: ElementType;
  readonly offset: number;
  readonly length: number;
}

function checksum(fields: Float64Array): number {
  return Bun.hash.crc32(fields.subarray(0, FIELDS - 1));
}

export function writeToken(
  kind: keyof typeof MAGIC,
  { pid, fd, nonce, slot, generation }: Reference,
  view?: View,
): Uint8Array {
  const { type, offset = 0, length = 0 } = view ?? {};
  const fields = Float64Array.of(MAGIC[kind], pid, fd, nonce, slot, generation, type?.id ?? 0, offset, length, 0);
  fields[FIELDS - 1] = checksum(fields);
  return new Uint8Array(fields.buffer);
}

export function readToken(kind: keyof typeof MAGIC, token: Uint8Array): View & { readonly reference: Reference } {
  const wanted = `the ${8 * FIELDS} bytes from an ${kind}'s export()`;
  if (!(token instanceof Uint8Array) || token.length !== 8 * FIELDS) {
    throw usageError(
      `Expected ${wanted}, but got ${token instanceof Uint8Array ? `${token.length} bytes` : show(token)}.`,
    );
  }
  const fields = new Float64Array(Uint8Array.from(token).buffer);
  const [magic, pid = 0, fd = 0, nonce = 0, slot = 0, generation = 0, id = 0, offset = 0, length = 0, sum] = fields;
  const type = ELEMENT_TYPES[id];
  const isWhole = fields.every((field) => Number.isSafeInteger(field) && field >= 0);
  if (sum !== checksum(fields) || !isWhole || !type || slot >= SLOTS)
    throw usageError(`Expected ${wanted}, but these are damaged.`);
  if (magic !== MAGIC[kind]) throw usageError(`Expected ${wanted}, but these are from something else.`);
  return { reference: { pid, fd, nonce, slot, generation }, type, offset, length };
}
