// Called after each test where coverage is wanted. Files the marks that its statements have left.
(function (name) {
  var marks = Object.keys(Math).filter(function (key) { return /^ran\d+$/.test(key); });
  marks.forEach(function (key) { delete Math[key]; });
  (Math.covered = Math.covered || []).push([name, marks.join(" ")]);
})
