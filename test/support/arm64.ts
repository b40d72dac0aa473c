// Bun's arm64 build under qemu. Each process is started through qemu by name, so the machine's binfmt_misc is not needed.
import { existsSync } from "node:fs";

/** Where Debian's qemu-user-static and libc6-arm64-cross, and npm's @oven/bun-linux-aarch64, were all unpacked. */
const root = process.env.BUNCCL_TEST_ARM64;
const [qemu, libraries, bun] = ["usr/bin/qemu-aarch64-static", "usr/aarch64-linux-gnu", "package/bin/bun"].map(
  (path) => `${root}/${path}`,
);

export const hasArmBun = () => Boolean(root) && [qemu, libraries, bun].every(existsSync);

/** The Cortex-A72 has nothing beyond Armv8.0-A, so a later instruction is illegal there. */
export const ARM_BUN = [qemu, "-cpu", "cortex-a72", "-L", libraries, bun];
