// An export as bytes that a caller can send anywhere. They mean something only on this machine, while the exporter lives.
import { ELEMENT_TYPES, type ElementType } from "../../core/element";
import { show, usageError } from "../../core/error";
import { ID_BYTES } from "../../host/shared-file";
import { type Reference, SLOTS } from "./table";

const MAGIC = { array: 0x62756e_01, event: 0x62756e_02 } as const;
/** A token is these numbers, of which the first is a checksum, and then the id of the exporter's table. */
const FIELDS = 9;
const TOKEN_BYTES = 8 * FIELDS + ID_BYTES;

/** Which elements of an export an array is. */
interface View {
  readonly type: ElementType;
  readonly offset: number;
  readonly length: number;
}

function checksum(token: Uint8Array): number {
  return Bun.hash.crc32(token.subarray(8));
}

export function writeToken(
  kind: keyof typeof MAGIC,
  { pid, fd, id, slot, generation }: Reference,
  view?: View,
): Uint8Array {
  const { type, offset = 0, length = 0 } = view ?? {};
  const token = new Uint8Array(TOKEN_BYTES);
  const fields = new Float64Array(token.buffer, 0, FIELDS);
  fields.set([0, MAGIC[kind], pid, fd, slot, generation, type?.id ?? 0, offset, length]);
  token.set(Uint8Array.fromHex(id), fields.byteLength);
  fields[0] = checksum(token);
  return token;
}

export function readToken(kind: keyof typeof MAGIC, token: Uint8Array): View & { readonly reference: Reference } {
  const wanted = `the ${TOKEN_BYTES} bytes from an ${kind}'s export()`;
  if (!(token instanceof Uint8Array) || token.length !== TOKEN_BYTES) {
    throw usageError(
      `Expected ${wanted}, but got ${token instanceof Uint8Array ? `${token.length} bytes` : show(token)}.`,
    );
  }
  const fields = new Float64Array(Uint8Array.from(token).buffer, 0, FIELDS);
  const [sum, magic, pid = 0, fd = 0, slot = 0, generation = 0, typeId = 0, offset = 0, length = 0] = fields;
  const [type, id] = [ELEMENT_TYPES[typeId], token.subarray(fields.byteLength).toHex()];
  const isWhole = fields.every((field) => Number.isSafeInteger(field) && field >= 0);
  if (sum !== checksum(token) || !isWhole || !type || slot >= SLOTS)
    throw usageError(`Expected ${wanted}, but these are damaged.`);
  if (magic !== MAGIC[kind]) throw usageError(`Expected ${wanted}, but these are from something else.`);
  return { reference: { pid, fd, id, slot, generation }, type, offset, length };
}
