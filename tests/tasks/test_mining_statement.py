import pytest

from patchgym.patches import make_patch
from patchgym.records import Task, TestPlan
from patchgym.tasks.mining import names, statement


def adding(text, path="shop.py"):
    return make_patch(path, b"old\n", f"old\n{text}\n".encode())


FIX = adding("    return max(price - rebate, 0)  # never negative\n    free_shipping,")


@pytest.mark.parametrize(
    ("messages", "told"),
    [
        (["Fix rebates (#12)\n\nSigned-off-by: A <a@example.invalid>"], "Fix rebates"),
        (["fix(prices): large rebates, closes #1, #2"], "large rebates"),
        (["Fix #12: large rebates"], "large rebates"),
        (
            ["Rebates\r\n\r\nFixes https://example.invalid/1.\r\n\r\nToo low."],
            "Rebates\n\nToo low.",
        ),
        (["Rebates\n\nToo low.\n\nSo clamp them."], "Rebates\n\nToo low."),
        (["Merge pull request #3 from a/b\n\nRebates", "Rebates\n\nLow."], "Rebates\n\nLow."),
        (["Merge branch 'b'", "Rebates", "Review"], "Rebates\n\nReview"),
        (["Rebates\n\nToo low. Use max(price\n-rebate,0) there."], "Rebates\n\nToo low."),
        (["Rebates\n\nClamp `price - rebate`. Too low."], "Rebates\n\nToo low."),
        (["Rebates (#3)\n\n* Rebates\n\n* Clamp them"], "Rebates"),
        (["Rebates\n\nThey go wrong here:\n\n    net(1, 5)"], "Rebates\n\nThey go wrong here."),
        (["Export `free_shipping`"], "Export `free_shipping`"),
        (["Decode &#39; in names"], "Decode &#39; in names"),
    ],
)
def test_a_message_loses_its_bookkeeping_and_the_fix(messages, told):
    assert statement.write(messages, "It fails.", FIX) == f"{told}\n\nIt fails."


def test_a_short_line_of_the_fix_is_kept_out_too():
    told = statement.write(
        ["Sum\n\nNow it does return sum(xs)."], "It fails.", adding("return sum(xs)")
    )
    assert told == "Sum\n\nIt fails."


def test_no_line_of_the_fix_forms_where_another_is_taken_out():
    text = "Kept\nmax(price -\nmax(price - rebate, 0)\nrebate, 0)"
    assert statement.without_fix(text, FIX) == "Kept"


@pytest.mark.parametrize(
    ("source", "test", "failure", "needed"),
    [
        ("def refund(price):", "assert refund(1)", "", {"refund"}),
        ("def total(strict=False):", "total(strict=True)", "", {"strict"}),
        ("self.rebate = 0", "assert cart.rebate == 0", "", {"rebate"}),
        ("func (c *Cart) Refund() {", "cart.Refund()", "", {"Refund"}),
        ("if (options.round) {", "total({ round: true })", "", {"round"}),
        ("def total(price):", "total(price=1)", "unexpected keyword argument 'price'", {"price"}),
        ("exports.price = f", "shop.price()", "TypeError: shop.price is not a function", {"price"}),
        ("def _helper():", "assert total()", "", set()),
        ("def total(self):", "assert cart.total()", "", set()),
        ("def __len__(self):", "cart.__len__()", "", set()),
        ("def _clamp(low: int):", "def test_it(low):\n    assert total(low)", "", set()),
        ("amount = 1", "amount = total()", "", set()),
        ("from decimal import Decimal", "total(Decimal(1))", "", set()),
        ("def refund():", "total()  # as a refund", "", set()),
        (
            "price.strip()",
            "total(None).strip()",
            "'NoneType' object has no attribute 'strip'",
            set(),
        ),
    ],
)
def test_the_new_names_that_tests_need(source, test, failure, needed):
    task = Task(id="a", fix=adding(source), tests=TestPlan(test_patch=adding(test, "test.py")))
    assert names.new_names(task, [failure], "def total(cart): price") == needed


def test_a_name_is_given_only_as_a_whole_word():
    assert names.unstated({"refund", "fund"}, "Add `Cart.refund`") == ["fund"]
