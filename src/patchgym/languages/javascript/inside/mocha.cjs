// A mocha reporter that picks the tests, adds the canary, and writes a line for each result.
"use strict";
const { appendFileSync, readFileSync } = require("fs");
const { join, relative } = require("path");

const job = JSON.parse(readFileSync(join(__dirname, "job.json"), "utf8"));
const [canary, covered] = [eval(job.canary_body), eval(job.covered_body)];
const { stringify } = JSON; // tests and patches replace such functions
const root = process.cwd();
const exit = process.exit.bind(process);

function write(line) {
  appendFileSync(join(__dirname, "results"), stringify(line) + "\n");
}

function titles(test) {
  return test.parent ? [...titles(test.parent), test.title] : [];
}

function fileOf(test) {
  return test.file ? relative(root, test.file) : test.parent ? fileOf(test.parent) : "";
}

function idOf(test) {
  return `${fileOf(test)}::${titles(test).join(" > ")}`;
}

function pick(suite, isWanted) {
  suite.bail(false);
  suite.tests = suite.tests.filter(isWanted);
  suite.suites.forEach((inner) => pick(inner, isWanted));
}

module.exports = function (runner) {
  const only = job.only && new Set(job.only);
  const report = (status) => (test, error) => {
    // A hook that fails stands for the test that it was run for.
    const subject = (test.type === "hook" && test.ctx && test.ctx.currentTest) || test;
    const failure = error ? `${error.name}: ${error.message}` : "";
    write({ file: fileOf(subject), titles: titles(subject), status, failure });
    if (job.coverage) covered(idOf(subject));
  };

  runner.on("start", () => {
    pick(runner.suite, (test) =>
      only ? only.has(idOf(test)) : !job.files.length || job.files.includes(fileOf(test)),
    );
    const Mocha = require(require.resolve("mocha", { paths: [root] }));
    const chai = Object.keys(require.cache).find((path) => /\/chai\/(index|chai)\.c?js$/.test(path));
    const expect = global.expect || (chai && require(chai).expect);
    const last = Mocha.Suite.create(runner.suite, job.canary);
    last.addTest(new Mocha.Test(job.canary, () => canary(require("assert"), expect)));
    runner.suite.file = last.file = undefined; // the canary speaks for every file
  });
  runner.on("pass", report("passed"));
  runner.on("fail", report("failed"));
  runner.on("pending", report("skipped"));
  runner.on("end", () => {
    write({ end: true });
    exit(0); // tests may leave servers open
  });
};
