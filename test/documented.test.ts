// Every public name has a doc comment. The source is read as Biome lays it out, with a declaration to a line.
import { expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { exports } from "../package.json";
import { ROOT } from "./support/processes";

const DECLARATION = /^export (?:abstract |async )?(?:class|const|function\*?|interface|type) (\w+)/;
const MEMBER = /^ {2}(?:(?:static|override|abstract|readonly|async|[gs]et) )*\*?(\w+|\[[\w.]+\])(?:[<(:?!;]| =)/;

/** The names that a file takes from others with `import` or `export`, each with its declaration. */
function takenBy(file, keyword) {
  const statements = new RegExp(`^${keyword} (?:type )?(?:\\*|\\{([^}]*)\\}) from "(\\.[^"]*)"`, "gm");
  return [...readFileSync(file, "utf8").matchAll(statements)].flatMap(([, list, path]) => {
    const offered = exportsOf(Bun.resolveSync(path, dirname(file)));
    if (list === undefined) return offered;
    return [...list.matchAll(/(?:type )?(\w+)(?: as (\w+))?/g)].map(([, name, alias = name]) => {
      const found = offered.find((each) => each.name === name);
      if (!found) throw new Error(`${file} takes ${name} from ${path}, but its declaration was not found.`);
      return { ...found, name: alias };
    });
  });
}

function exportsOf(file) {
  const lines = readFileSync(file, "utf8").split("\n");
  const own = lines.flatMap((line, at) => {
    const [, name] = DECLARATION.exec(line) ?? [];
    return name ? { name, file, lines, at } : [];
  });
  return [...own, ...takenBy(file, "export")];
}

/** The public members of a class, with those that it inherits from one of ours. */
function membersOf({ name, file, lines, at }) {
  if (!/^export (abstract )?class /.test(lines[at])) return [];
  const own = lines.slice(at, lines.indexOf("}", at)).flatMap((line, i) => {
    const [, member] = MEMBER.exec(line) ?? [];
    return member ? { name: `${name}.${member}`, file, lines, at: at + i } : [];
  });
  const [, parent] = / extends (\w+)/.exec(lines[at].replace(/<.*?>+/, "")) ?? [];
  const base = parent && [...exportsOf(file), ...takenBy(file, "import")].find((each) => each.name === parent);
  return base ? [...own, ...membersOf(base)] : own;
}

test.each(Object.values(exports).filter((path) => path.endsWith(".ts")))("all of %s is documented", async (path) => {
  const declared = exportsOf(join(ROOT, path));
  expect(declared.map(({ name }) => name)).toContainValues(Object.keys(await import(join(ROOT, path))));
  // Overloads share the comment of the first, and a setter that of its getter.
  const named = Map.groupBy([...declared, ...declared.flatMap(membersOf)], ({ file, name }) => `${file} ${name}`);
  const bare = [...named.values()].filter(([{ lines, at }]) => !lines[at - 1]?.endsWith("*/"));
  expect(bare.map(([{ name, file, at }]) => `${relative(ROOT, file)}:${at + 1} ${name}`)).toEqual([]);
});
