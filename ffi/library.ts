import { existsSync } from "node:fs";
import { BuncclError } from "../src/core/error";
import { bind } from "./bind";
import { closeLibrary, findSymbol, openLibrary, pathOf } from "./loader";
import { candidates, type LibraryPlaces } from "./search";
import type { Functions, Signatures } from "./signature";

/** What a `Library` declares, and how its file is found. */
export interface LibraryDefinition<S extends Signatures> {
  readonly name: string;
  /** The first function tells this library from any other, so every version must have it. */
  readonly functions: S;
  /** Left out for the libraries that Bun itself is linked with. */
  readonly places?: LibraryPlaces;
  /** What to do when it cannot be found. */
  readonly advice?: string;
  /** Whether libraries loaded later may use its symbols. */
  readonly global?: boolean;
  readonly beforeLoad?: () => void;
  readonly afterLoad?: ((path: string) => void) | undefined;
  /** The symbol that tells this library from any other, if that is not its first function. */
  readonly probe?: string;
  /** The symbol that is bound for a function, if that is not its name. With none, the library lacks it. */
  readonly symbolOf?: (name: string) => string | undefined;
  /** Another library that takes its place in this process, if one does. It is asked once, on first use. */
  readonly standIn?: () => StandIn | undefined;
}

/** A library that takes another's calls. What it leaves out stays as it is for that one. */
export type StandIn = Omit<LibraryDefinition<Signatures>, "functions" | "standIn">;

/** A C library. Nothing is loaded until it is used, and each function is bound on its first use. */
export class Library<S extends Signatures> {
  /** The functions, as C declares them. One that this version lacks throws `unavailable` when it is used. */
  readonly raw: Functions<S>;
  readonly #own: LibraryDefinition<S>;
  #inForce: LibraryDefinition<S> | undefined;
  #handle: number | undefined;

  /** It opens no file, so a missing library shows only on first use. */
  constructor(definition: LibraryDefinition<S>) {
    this.#own = definition;
    this.raw = this.#lazily((name) => bind(this.addressOf(name), definition.functions[name]!));
  }

  /** What it was made from, or what stands in for that. It can be read without loading the library. */
  get definition(): LibraryDefinition<S> {
    this.#inForce ??= { ...this.#own, ...this.#own.standIn?.() };
    return this.#inForce;
  }

  /** The real file that was loaded. */
  get path(): string {
    return this.definition.places ? pathOf(this.load()) : this.definition.name;
  }

  /** Loads the library, or throws `unavailable` with every path tried. Returns the loader's handle. */
  load(): number {
    this.#handle ??= this.definition.places ? this.#search(this.definition.places) : 0;
    return this.#handle;
  }

  /** False if it is not installed. A bad override throws instead: the user asked for that file and no other. */
  isInstalled(): boolean {
    try {
      this.load();
      return true;
    } catch (error) {
      if (process.env[this.definition.places?.override ?? ""]) throw error;
      return false;
    }
  }

  /** Whether the installed version has a symbol, declared here or not. It throws if the library cannot be loaded. */
  has(name: string): boolean {
    return this.#find(name) !== null;
  }

  /** The address of a function, or of data. It throws `unavailable` if this version lacks it. */
  addressOf(name: string): number {
    const address = this.#find(name);
    if (address !== null) return address;
    const symbol = this.#symbolOf(name);
    if (!symbol) throw new BuncclError("unavailable", `There is no ${name} in ${this.definition.name}.`);
    const override = this.definition.places?.override;
    const advice = override ? `, or name one in ${override}` : "";
    throw new BuncclError("unavailable", `${this.path} has no ${symbol}. Install a newer version${advice}.`);
  }

  /** The same functions, each of which throws `errorFor(...)` unless it returns 0. */
  checked(errorFor: (name: string, status: number) => Error): Functions<S> {
    return this.#lazily((name) => {
      const native = this.raw[name] as (...args: unknown[]) => number;
      return (...args: unknown[]): number => {
        const status = native(...args);
        if (status !== 0) throw errorFor(name, status);
        return status;
      };
    });
  }

  #symbolOf(name: string): string | undefined {
    const { symbolOf } = this.definition;
    return symbolOf ? symbolOf(name) : name;
  }

  #find(name: string): number | null {
    const [handle, symbol] = [this.load(), this.#symbolOf(name)];
    return symbol ? findSymbol(handle, symbol) : null;
  }

  /** An object whose properties are made on first use, and are plain data from then on. */
  #lazily(make: (name: string) => unknown): Functions<S> {
    const getters = {};
    const functions = Object.create(getters);
    for (const name of Object.keys(this.#own.functions)) {
      const get = (): unknown => Object.defineProperty(functions, name, { value: make(name) })[name];
      Object.defineProperty(getters, name, { get });
    }
    return functions;
  }

  #search(places: LibraryPlaces): number {
    const { name, functions, advice, global, beforeLoad, afterLoad } = this.definition;
    const probe = this.definition.probe ?? this.#symbolOf(Object.keys(functions)[0]!)!;
    const tried: string[] = [];
    const objection = process.env[places.override] ? undefined : places.objection;
    beforeLoad?.();
    for (const file of candidates(places)) {
      const isMissing = file.includes("/") && !existsSync(file);
      const handle = isMissing ? "no such file" : (objection?.(file) ?? openLibrary(file, global));
      if (typeof handle === "string") {
        tried.push(`${file}: ${handle.replace(`${file}: `, "")}`);
      } else if (findSymbol(handle, probe) === null) {
        closeLibrary(handle);
        tried.push(`${file}: it has no ${probe}, so it is another library`);
      } else {
        afterLoad?.(pathOf(handle));
        return handle;
      }
    }
    const next = process.env[places.override]
      ? `${places.override} is set, so nothing else was tried. Correct it or unset it.`
      : `${advice}, or name the file in ${places.override}.`;
    throw new BuncclError("unavailable", `Cannot load ${name}. ${next} Tried:\n  ${tried.join("\n  ")}`);
  }
}
