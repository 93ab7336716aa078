// A reporter for node's runner that writes a line for each result of one test file.
"use strict";
const { appendFileSync } = require("fs");
const { join } = require("path");
const { Transform } = require("stream");

const job = require("./job.json");
const { stringify } = JSON; // tests and patches replace such functions
const file = process.env.PATCHGYM_TEST_FILE;
delete process.env.PATCHGYM_TEST_FILE; // a forked child inherits node's flags, and must keep quiet
const titles = [];

function write(line, error) {
  const failure = !error ? "" : error.message ? `${error.name}: ${error.message}` : String(error);
  if (file) appendFileSync(join(__dirname, "results"), stringify({ file, failure, ...line }) + "\n");
}

// It is also loaded ahead of the file, to tell why that does not load.
process.on("uncaughtExceptionMonitor", (error) => titles.length || write({}, error));
if (job.coverage && file) require("node:test").afterEach(({ name }) => eval(job.covered_body)(name));

module.exports = new Transform({
  writableObjectMode: true,
  transform({ type, data }, _encoding, done) {
    if (type === "test:start") titles.splice(data.nesting, Infinity, data.name);
    if ((type === "test:pass" || type === "test:fail") && data.details.type !== "suite") {
      const status = data.skip || data.todo ? "skipped" : type === "test:pass" ? "passed" : "failed";
      const { error } = data.details;
      write({ titles: [...titles.slice(0, data.nesting), data.name], status }, error?.cause || error);
    }
    done();
  },
});
