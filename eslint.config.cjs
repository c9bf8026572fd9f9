// `cargo xtask lint` runs this, with NODE_PATH set to the packages that ci/eslint.sh installs.

const fs = require("node:fs");
const js = require("@eslint/js");
const globals = require("globals");

const PAGE = "crates/devheap-cli/src/page";

const read = (file) => fs.readFileSync(`${__dirname}/${PAGE}/${file}`, "utf8");
const captures = (text, pattern) => Array.from(text.matchAll(pattern), (match) => match[1]);

// A report's script is several files joined into one scope. mod.rs lists those of every page, and then each page's own.
const [common, ...pages] = read("mod.rs")
  .split("script!(")
  .map((part) => captures(part, /"(web\/\w+\.js)"/g));

/** Lets a file use what the other files of its page declare, and nothing of another page's. */
function scopeOf(file, page) {
  const others = [...common, ...page].filter((other) => other !== file);
  const names = others.flatMap((other) =>
    captures(read(other), /^(?:async )?(?:class|const|function) (\w+)/gm),
  );
  return {
    files: [`${PAGE}/${file}`],
    languageOptions: { globals: Object.fromEntries(names.map((name) => [name, "readonly"])) },
  };
}

module.exports = [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["*.cjs"], languageOptions: { globals: globals.node } },
  {
    files: [`${PAGE}/web/*.js`],
    languageOptions: {
      sourceType: "script",
      parserOptions: { ecmaFeatures: { impliedStrict: true } },
      globals: globals.browser,
    },
    // What a file declares at its top level is there for the others.
    rules: { "no-unused-vars": ["error", { vars: "local" }] },
  },
  ...common.map((file) => scopeOf(file, [])),
  ...pages.flatMap((page) => page.map((file) => scopeOf(file, page))),
];
