// `scripts/test-tools.sh` installs the two packages beside the other tools.
import { createRequire } from "node:module";

const require = createRequire(`${process.env.TARGET}/integration/node/`);
const globals = require("globals");

export default [
  require("@eslint/js").configs.recommended,
  { files: ["exporter/**"], languageOptions: { globals: globals.browser } },
  { ignores: ["exporter/**"], languageOptions: { globals: globals.node } },
];
