"""Small rows in the schemas of HumanEvalPack and MBPP, made up for tests."""

_PYTHON = {
    "prompt": '\n\ndef gap(a, b):\n    """How far apart they are."""\n',
    "declaration": "def gap(a, b):\n",
    "canonical_solution": "    return abs(a - b)\n",
    "buggy_solution": "    return a - b\n",
    "test": "\n\ndef check(gap):\n    assert abs(gap(1, 78) - 77) < 0.1\n\ncheck(gap)",
}
_JAVASCRIPT = {
    "prompt": "/* How far apart they are. */\nconst gap = (a, b) => {\n",
    "declaration": "\nconst gap = (a, b) => {\n",
    "canonical_solution": "  return Math.abs(a - b)\n}\n\n",
    "buggy_solution": "  return a - b\n}\n\n",
    "test": "const testGap = () => {\n  console.assert(gap(1, 78) === 77)\n}\n\ntestGap()\n",
}
_GO_TEST = "func TestGap(t *testing.T) {\n    assert := assert.New(t)\n    assert.Equal(%s)\n}\n"
_GO = {
    "prompt": 'import (\n    "math"\n    "sort"\n)\n\n// How far apart they are.\n'
    "func Gap(a, b float64) float64 {\n",
    "declaration": "\nfunc Gap(a, b float64) float64 {\n",
    "canonical_solution": "    return math.Abs(a - b)\n}\n",
    "buggy_solution": "    return a - b // like fmt.Sprint, no import\n}\n",
    "test_setup": 'package main\n\nimport "github.com/stretchr/testify/assert"\n',
    "test": _GO_TEST % "true, math.Abs(Gap(1, 78)-77) < 0.1",
}


def pack_row(language="Python", number=0, **changes):
    fields = {"JavaScript": _JAVASCRIPT, "Go": _GO}.get(language, _PYTHON)
    return {"task_id": f"{language}/{number}", "bug_type": "missing logic", **fields, **changes}


def mbpp_row(number=1, **changes):
    return {
        "text": "Write a function to test whether a price is within the budget.",
        "code": "import math\r\ndef test_price(price, budget): \r\n\treturn price + 1 < budget",
        "task_id": number,
        "test_setup_code": "budget = math.floor(5.5)\r\n",
        "test_list": ["assert test_price(3, budget)", "assert not test_price(4, budget)"],
        "challenge_test_list": ["assert not test_price(9, budget)"],
        **changes,
    }
