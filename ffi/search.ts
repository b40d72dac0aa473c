// Where a library may be, in the order that the places are tried.
import { existsSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";

export interface LibraryPlaces {
  /** The environment variable that names the file outright. */
  readonly override: string;
  /** File names, best first. They are versioned: the bare `.so` comes only with development packages. */
  readonly names: readonly string[];
  /** Environment variables that name an installation's root. */
  readonly homes?: readonly string[];
  /** Folders under `site-packages/nvidia` that hold it. Such a library may also sit in nvcc's installation. */
  readonly wheels?: readonly string[];
  /** A folder of its own in a CUDA toolkit. The loader is seldom told of it, so the usual toolkit is tried last. */
  readonly extras?: string;
  /** A program whose installation may hold it, and the installation that is tried last. */
  readonly program?: string;
  readonly usualRoot?: string;
  /** Why a file that the search comes to cannot be used here, if it cannot. The override is not asked about. */
  readonly objection?: (file: string) => string | undefined;
  /** Takes the place of the usual search, for a library with rules of its own. The override still comes first. */
  readonly search?: () => Iterable<string>;
}

const USUAL_TOOLKIT = "/usr/local/cuda";
const TARGET = process.arch === "arm64" ? "sbsa-linux" : "x86_64-linux";

/** The files to try: a path, or a bare name for the loader to find. Later places are looked at only if reached. */
export function* candidates(places: LibraryPlaces): Generator<string> {
  const { override, names, homes = [], wheels, extras, search } = places;
  const { program = wheels && "nvcc", usualRoot = extras && USUAL_TOOLKIT } = places;
  const chosen = process.env[override];
  if (chosen) return yield chosen;
  if (search) return yield* search();

  const inFolders = (folders: string[]): string[] => folders.flatMap((at) => names.map((name) => join(at, name)));
  const under = (root: string): string[] =>
    inFolders(["lib64", "lib", `targets/${TARGET}/lib`].concat(extras ?? []).map((folder) => join(root, folder)));
  const roots = [...homes.map((home) => process.env[home]), program && rootOf(program, realpathSync)];
  for (const root of new Set(roots)) if (root) yield* under(root);
  yield* names;
  if (wheels) yield* inFolders(nvidiaPackages().flatMap((at) => wheels.map((wheel) => join(at, wheel, "lib"))));
  if (usualRoot && !roots.includes(usualRoot)) yield* under(usualRoot);
}

/** The folder above the `bin` that holds a program. */
export function rootOf(program: string, resolve: (path: string) => string = (path) => path): string | undefined {
  const path = Bun.which(program, { PATH: process.env.PATH ?? "" });
  return path ? dirname(dirname(resolve(path))) : undefined;
}

function nvidiaPackages(): string[] {
  // A virtual environment's python is a link to the system's, so the link is not followed.
  const root = process.env.VIRTUAL_ENV || process.env.CONDA_PREFIX || rootOf("python3");
  if (!root || !existsSync(root)) return [];
  const packages = new Bun.Glob("lib/python3*/{site,dist}-packages/nvidia");
  return [...packages.scanSync({ cwd: root, absolute: true, onlyFiles: false })].sort();
}
