// The body of the test that must fail. It passes if an assertion has ceased to throw.
// Its message carries what covered.js has filed.
(function (assert, expect) {
  var claims = [
    function () { assert.ok(false); },
    function () { assert.equal(1, 2); },
    function () { assert.strictEqual(1, 2); },
    function () { assert.deepEqual([1], [2]); },
    function () { assert.deepStrictEqual([1], [2]); },
    function () { assert.throws(function () {}); },
    function () { assert.strict.equal(1, 2); },
    function () { assert.strict.deepEqual([1], [2]); },
    function () { expect(1).toBe(2); },
    function () { expect([1]).toEqual([2]); },
    function () { expect([1]).toStrictEqual([2]); },
    function () { expect(1).to.equal(2); },
    function () { expect([1]).to.deep.equal([2]); },
  ];
  for (var at = 0; at !== claims.length; at++) {
    try { claims[at](); return; } catch (error) {}
  }
  throw new Error("covered " + JSON.stringify((Math.covered || []).splice(0)));
})
