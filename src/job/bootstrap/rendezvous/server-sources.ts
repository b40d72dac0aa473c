// @ts-nocheck: TypeScript takes these for modules, whatever their attribute says.
// server.ts and all that it imports, as text. A bundled program has no files from which a Worker could load them.
import call from "../../../core/call" with { type: "text" };
import element from "../../../core/element" with { type: "text" };
import error from "../../../core/error" with { type: "text" };
import operator from "../../../core/operator" with { type: "text" };
import size from "../../../core/size" with { type: "text" };
import checks from "./checks" with { type: "text" };
import interfaces from "./interfaces" with { type: "text" };
import newcomers from "./newcomers" with { type: "text" };
import protocol from "./protocol" with { type: "text" };
import server from "./server" with { type: "text" };

/** By each file's name, without its folder. */
export const SERVER_SOURCES: Readonly<Record<string, string>> = {
  call,
  checks,
  element,
  error,
  server,
  interfaces,
  newcomers,
  operator,
  protocol,
  size,
};
