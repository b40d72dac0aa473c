// Every relative link in a Markdown file leads to a file, and to a heading if it names one.
import { expect, test } from "bun:test";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { ROOT, writeFile } from "./support/processes";

const pagesIn = (folder) =>
  readdirSync(folder, { withFileTypes: true }).flatMap((entry) => {
    const path = join(folder, entry.name);
    if (entry.isDirectory()) return ["node_modules", ".git"].includes(entry.name) ? [] : pagesIn(path);
    return entry.isFile() && path.endsWith(".md") ? [path] : [];
  });

/** Anchors are made as GitHub makes them. */
function read(page) {
  const [links, anchors] = [[], new Set()];
  const keep = (text, { href, src }) => {
    links.push(href ?? src);
    return text;
  };
  const heading = (text) => {
    const slug = text
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, "")
      .replaceAll(" ", "-");
    let anchor = slug;
    for (let copy = 1; anchors.has(anchor); copy++) anchor = `${slug}-${copy}`;
    anchors.add(anchor);
    return text;
  };
  Bun.markdown.render(readFileSync(page, "utf8"), { link: keep, image: keep, heading });
  return { links, anchors };
}

const brokenLinks = (page) =>
  read(page).links.filter((link) => {
    if (/^[a-z]+:/.test(link)) return false;
    const [file, anchor] = link.split("#").map(decodeURIComponent);
    const target = file ? join(dirname(page), file) : page;
    return !existsSync(target) || (anchor && target.endsWith(".md") && !read(target).anchors.has(anchor));
  });

test("no page has a broken link", () => {
  const pages = pagesIn(ROOT);
  expect(pages).toContain(join(ROOT, "docs/api.md"));
  expect(pages.flatMap((page) => brokenLinks(page).map((link) => `${relative(ROOT, page)}: ${link}`))).toEqual([]);
});

test("a missing file, picture or heading is found", () => {
  const text = "# `A`, b\n[x](#a-b) [x](a.md#a-b) [x](b.md) ![x](c.svg) [x](a.md#d)\n```\n# d\n[x](e.md)\n```\n";
  expect(brokenLinks(writeFile("a.md", text))).toEqual(["b.md", "c.svg", "a.md#d"]);
});
